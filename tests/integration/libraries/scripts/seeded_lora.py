"""LoRA with accelerate and dropout. It writes each rank's losses, exactly, to a folder."""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from tests import gloo_threads

gloo_threads.wait_before_ending()
accelerator = Accelerator(cpu=not torch.cuda.is_available())
torch.manual_seed(accelerator.process_index)
model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
model = get_peft_model(model, LoraConfig(target_modules=["q_proj", "v_proj"], lora_dropout=0.3))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
model, optimizer = accelerator.prepare(model, optimizer)
model.train()

losses = []
for _ in range(8):
    tokens = torch.randint(3, 13, (4, 6), device=accelerator.device)
    loss = model(input_ids=tokens, labels=tokens).loss
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item().hex())
Path(sys.argv[2], f"rank{accelerator.process_index}").write_text(" ".join(losses))
accelerator.end_training()
