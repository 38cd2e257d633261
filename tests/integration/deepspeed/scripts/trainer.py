"""Trainer under ZeRO, with an evaluation and a checkpoint."""

import argparse
import os

import deepspeed
import torch
from accelerate import DistributedType, PartialState
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

parser = argparse.ArgumentParser()
parser.add_argument("--local_rank", type=int)
parser.add_argument("--zero", type=int, default=3)
parser.add_argument("--lora", action="store_true")
parser.add_argument("--fault", default="none")
args = parser.parse_args()

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled
if not torch.cuda.is_available():  # where accelerate would not use DeepSpeed
    os.environ.pop("ACCELERATE_USE_CPU", None)
    PartialState._prepare_backend = lambda *_, **__: ("gloo", DistributedType.MULTI_CPU)
    deepspeed.init_distributed("gloo")
config = {
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "zero_optimization": {
        "stage": args.zero,
        "reduce_bucket_size": 100_000,
        "allgather_bucket_size": 100_000,
        "stage3_gather_16bit_weights_on_model_save": True,
    },
}
settings = TrainingArguments(
    "out",
    deepspeed=config,
    max_steps=4,
    warmup_steps=1,
    per_device_train_batch_size=2,
    optim="adamw_torch",
    learning_rate=0.01,
    eval_strategy="steps",
    eval_steps=3,
    save_steps=3,
    report_to="none",
    disable_tqdm=True,
    dataloader_pin_memory=False,
)
sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=100, num_hidden_layers=1, **sizes))
if args.lora:
    model = get_peft_model(model, LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))
tokens = torch.randint(3, 100, (64, 8), generator=torch.Generator().manual_seed(0))
rows = [{"input_ids": row, "labels": row} for row in tokens]
trainer = Trainer(model, settings, train_dataset=rows, eval_dataset=rows[:4])
trainer.train()
assert isinstance(trainer.model_wrapped, deepspeed.DeepSpeedEngine)
if args.fault != "save" or trainer.is_world_process_zero():
    trainer.save_model()
torch.distributed.barrier()
