"""trl's GRPO or DPO trainer with LoRA, for two steps."""

import sys

from datasets import Dataset
from peft import LoraConfig
from transformers import AutoTokenizer
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer

method, model, output = sys.argv[1:]
prompts = [
    f"the {animal} {verb}" for animal in ("cat", "dog") for verb in ("sat", "ran", "on", "a")
]
common = {"max_steps": 2, "per_device_train_batch_size": 2, "report_to": "none", "bf16": False}
lora = LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM")

if method == "grpo":
    trainer = GRPOTrainer(
        model,
        reward_funcs=lambda completions, **_: [float(len(text)) for text in completions],
        args=GRPOConfig(output, num_generations=2, max_completion_length=4, **common),
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        peft_config=lora,
    )
else:
    pairs = {"prompt": prompts, "chosen": [" on a mat"] * 8, "rejected": [" tree"] * 8}
    trainer = DPOTrainer(
        model,
        args=DPOConfig(output, **common),
        processing_class=AutoTokenizer.from_pretrained(model),
        train_dataset=Dataset.from_dict(pairs),
        peft_config=lora,
    )
trainer.train()
