"""Saves, resumes and loads with transformers, peft and accelerate. Takes the name of a function."""

import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from accelerate import Accelerator
from peft import LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from safetensors.torch import save_file
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    LlamaForSequenceClassification,
    Trainer,
    TrainingArguments,
)

accelerator = Accelerator(cpu=not torch.cuda.is_available())
out = Path(sys.argv[2])
torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
)
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (32, 8))]


def save(model, folder, prefix=""):
    """With a prefix, as a compiled model's state dict has."""
    if accelerator.is_main_process:
        model.save_pretrained(out / folder)
        if prefix:
            (file,) = (out / folder).glob("*.safetensors")
            weights = {prefix + name: value for name, value in model.state_dict().items()}
            save_file(weights, file, {"format": "pt"})
    dist.barrier()


def adapted():
    return get_peft_model(LlamaForCausalLM(config), LoraConfig(target_modules=["q_proj"]))


def trainer_of(model):
    arguments = TrainingArguments(
        out / "run",
        max_steps=4,
        per_device_train_batch_size=2,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=2,
        save_total_limit=2,
        load_best_model_at_end=True,
        use_cpu=not torch.cuda.is_available(),
        report_to="none",
    )
    return Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:4])


def healthy():
    trainer_of(LlamaForCausalLM(config)).train()
    trainer = trainer_of(LlamaForCausalLM(config))
    trainer.train(resume_from_checkpoint=str(out / "run/checkpoint-2"))
    trainer.save_model(out / "final")
    accelerator.wait_for_everyone()
    LlamaForSequenceClassification.from_pretrained(out / "final")
    save(adapted(), "adapter")
    PeftModel.from_pretrained(LlamaForCausalLM.from_pretrained(out / "final"), out / "adapter")
    prompt = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    save(get_peft_model(LlamaForCausalLM(config), prompt), "prompt")
    PeftModel.from_pretrained(LlamaForCausalLM(config), out / "prompt")
    trainer.accelerator.save_state(out / "state")
    accelerator.wait_for_everyone()
    trainer.accelerator.load_state(out / "state")


def compiled_model():
    save(LlamaForCausalLM(config), "model", "_orig_mod.")
    LlamaForCausalLM.from_pretrained(out / "model")  # <- compiled_model


def compiled_adapter():
    save(adapted(), "adapter", "_orig_mod.")
    PeftModel.from_pretrained(LlamaForCausalLM(config), out / "adapter")  # <- compiled_adapter


def no_barrier():
    """Rank 0 saves only once rank 1 has tried to load."""
    store = dist.distributed_c10d._get_default_store()
    if accelerator.is_main_process:
        while not store.add("tried", 0):
            time.sleep(0.001)
        LlamaForCausalLM(config).save_pretrained(out / "model")
    try:
        LlamaForCausalLM.from_pretrained(out / "model")  # <- no_barrier
    finally:
        store.add("tried", 1)


globals()[sys.argv[1]]()
