"""Where the scripts beside this one run. A launch on the CPU hides every GPU from them."""

import os

import torch

device, backend = torch.device("cpu"), "gloo"
if torch.cuda.is_available():
    device, backend = torch.device("cuda", int(os.environ["LOCAL_RANK"])), "nccl"
    torch.cuda.set_device(device)
