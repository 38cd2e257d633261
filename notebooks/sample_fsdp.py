"""Sample completions from a sharded policy and train on them, as reinforcement learning does."""

import os

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from transformers import AutoModelForCausalLM, Qwen2Config

on_gpu = torch.cuda.is_available()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
if on_gpu:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpu else "gloo")

torch.manual_seed(0)
config = Qwen2Config(
    vocab_size=64,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=4,
    pad_token_id=0,
)
policy = AutoModelForCausalLM.from_config(config).to(device)
embedding = policy.get_input_embeddings().requires_grad_(False)
model = FSDP(policy, device_id=device, use_orig_params=True, ignored_modules=[embedding])
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)


def sample(prompts):
    return model.generate(prompts, max_new_tokens=4, do_sample=True)


torch.manual_seed(dist.get_rank())
dist.barrier()  # the ranks begin together, however long each took to build its model
for step in range(3):
    completions = sample(torch.randint(1, 64, (2, 6), device=device))
    loss = model(completions, labels=completions).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.3f}")

dist.destroy_process_group()
