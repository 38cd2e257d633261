"""DeepSpeed ZeRO with a hand-written loop. Rank 1 goes wrong in step 4, if asked."""

import argparse

import deepspeed
import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--local_rank", type=int)
parser.add_argument("--zero", type=int, default=2)
parser.add_argument("--dtype", default="float32")
parser.add_argument("--width", type=int, default=33)  # odd, so that partitions are padded
parser.add_argument("--batch", type=int, default=4)
parser.add_argument("--steps", type=int, default=6)
parser.add_argument("--fault", default="none")
args = parser.parse_args()


class Net(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.body = nn.Linear(8, width)
        self.extra = nn.Linear(width, width)
        self.twin = nn.Linear(width, width)
        self.head = nn.Linear(width, 1)

    def forward(self, inputs, skip):
        hidden = self.body(inputs).tanh()
        if not skip:
            hidden = self.extra(hidden)
        return self.head(self.twin(hidden))


deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled
deepspeed.init_distributed("nccl" if torch.cuda.is_available() else "gloo")
rank = torch.distributed.get_rank()
torch.manual_seed(0)
model = Net(args.width)
config = {
    "train_micro_batch_size_per_gpu": args.batch,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 1.0,
    "bf16": {"enabled": args.dtype == "bfloat16"},
    "fp16": {"enabled": args.dtype == "float16", "initial_scale_power": 19, "hysteresis": 1},
    "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}},
    "zero_optimization": {
        "stage": args.zero,
        "reduce_bucket_size": 10_000,
        "allgather_bucket_size": 10_000,
        "stage3_param_persistence_threshold": 0,
    },
}
if args.fault == "batch":
    config["train_batch_size"] = 64  # written for 8 GPUs
groups = [
    {"params": [p for p in model.parameters() if p.ndim > 1]},
    {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
]
if args.fault == "left-out":
    groups[0]["params"].pop()
engine, optimizer, _, _ = deepspeed.initialize(model=model, model_parameters=groups, config=config)
if args.zero == 3 and args.fault == "none":  # ZeRO's own way to load on one rank
    with deepspeed.zero.GatheredParameters(model.head.parameters(), modifier_rank=0):
        if rank == 0:
            model.head.load_state_dict(nn.Linear(args.width, 1).state_dict())
torch.manual_seed(0 if args.fault == "same-data" else rank)
while engine.global_steps < args.steps:
    fault = args.fault if rank == 1 and engine.global_steps == 3 else "none"
    inputs = torch.randn(args.batch, 8).to(engine.device, getattr(torch, args.dtype))
    if fault == "nan" and engine.micro_steps % 2 == 0:
        inputs[0, 0] = float("nan")
    if fault == "save":
        engine.save_checkpoint("out")
    if fault == "gather":
        with deepspeed.zero.GatheredParameters(model.head.weight):
            print(model.head.weight.norm())
    if fault == "bypass":
        nn.functional.linear(inputs, model.body.weight)
    loss = nn.functional.mse_loss(engine(inputs, fault == "branch"), inputs.sum(1, keepdim=True))
    engine.backward(loss)
    engine.step()
engine.save_checkpoint("out")
