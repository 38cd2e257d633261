"""Llama's layer names, on GPT-2."""

import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from placement import backend
from transformers import GPT2Config, GPT2LMHeadModel

dist.init_process_group(backend)
model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=2))
model = get_peft_model(model, LoraConfig(target_modules=["q_proj"]))  # <- here
