"""A LoRA fine-tune with Trainer, of a model's folder or name."""

import argparse

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("--batch-size", type=int, default=1)
parser.add_argument("--length", type=int, default=64)
args = parser.parse_args()

settings = TrainingArguments(
    "out",
    per_device_train_batch_size=args.batch_size,
    max_steps=2,
    save_strategy="no",
    report_to=[],
    disable_tqdm=True,
    ddp_find_unused_parameters=False,
)
model = AutoModelForCausalLM.from_pretrained(args.model).to(settings.device)
lora = LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
model = get_peft_model(model, lora)

tokens = torch.randint(1000, (1024, args.length), generator=torch.Generator().manual_seed(0))
rows = [{"input_ids": row, "labels": row} for row in tokens]
Trainer(model, settings, train_dataset=rows).train()
