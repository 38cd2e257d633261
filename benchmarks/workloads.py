"""The scripts that `speed.py` runs."""

LORA = """
import torch, torch.distributed as dist
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

dist.init_process_group("gloo")
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
model = get_peft_model(model, LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True))
model = torch.nn.parallel.DistributedDataParallel(model)
tokens = torch.randint(50_000, (1, 16))
loss = model(input_ids=tokens, labels=tokens).loss
print(loss)
"""

# The same imports and stages, with next to no work of its own.
TINY_LORA = LORA.replace(
    'from_pretrained("distilbert/distilgpt2")',
    "from_config(GPT2Config(n_layer=2, n_embd=16, n_head=2))",
).replace("import AutoModelForCausalLM", "import AutoModelForCausalLM, GPT2Config")

# Two copies take turns, so that both meet the same machine. Its speed drifts by 10% in a minute.
TRAINING = """
import contextlib, os, sys, time, torch, torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
layers = [layer for _ in range(4) for layer in (nn.Linear(512, 512), nn.GELU())]
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
optimizer = torch.optim.AdamW(model.parameters())
me, other, turns = sys.argv[1:4]
traced = contextlib.nullcontext
if "traceml" in sys.argv:  # it needs these lines in the script
    import traceml_ai
    traceml_ai.init(mode="auto")
    traced = traceml_ai.trace_step

def train(steps):
    began = time.perf_counter()
    for _ in range(steps):
        with traced(model):
            model(torch.randn(640, 512)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    return (time.perf_counter() - began) / steps

train(25)
for turn in range(int(turns)):
    while not os.path.exists(f"{me}.{turn}"):
        time.sleep(0.02)
    train(1)
    seconds = train(8)
    if dist.get_rank() == 0:
        with open(f"{me}.seconds", "a") as file:
            print(seconds, file=file)
        open(f"{other}.{turn + (me > other)}", "w").close()
dist.destroy_process_group()
"""

FLOOD = """
import os

if os.environ["RANK"] == "0":
    for number in range(200_000):
        print(f"step {number}: loss 0.123456, learning rate 0.0001")
"""
