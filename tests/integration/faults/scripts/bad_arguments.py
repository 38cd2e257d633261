"""A required option is not given."""

import argparse

import torch.distributed as dist
from placement import backend

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, required=True)
args = parser.parse_args()  # <- here
dist.init_process_group(backend)
