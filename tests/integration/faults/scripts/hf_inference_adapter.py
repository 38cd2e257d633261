"""The adapter's config says that it is for inference."""

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from placement import backend, device
from transformers import GPT2Config, GPT2LMHeadModel

dist.init_process_group(backend)
model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=2))
model = get_peft_model(model, LoraConfig(target_modules=["c_attn"], inference_mode=True)).to(device)
ids = torch.ones(1, 4, dtype=torch.long, device=device)
model(ids, labels=ids).loss.backward()  # <- here
