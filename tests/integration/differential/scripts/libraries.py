"""The slow imports of all scripts, which both sides make once before they fork."""

import torch._dynamo.backends.debugging
import torch._functorch.aot_autograd
import torch.distributed.checkpoint
import torch.distributed.fsdp
import torch.distributed.optim
import torch.distributed.tensor.parallel
import torch.export._trace
import torch.utils.flop_counter  # noqa: F401
