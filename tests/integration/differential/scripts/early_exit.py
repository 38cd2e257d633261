import atexit
import sys

import torch.distributed as dist
from job import (
    record,
    replica,
    train,
)

atexit.register(record, "at exit")
try:
    train(*replica(), 3)
    dist.barrier()
    sys.exit(0)
finally:
    record("finally")
