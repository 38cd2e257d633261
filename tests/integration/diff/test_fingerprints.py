"""The fingerprint of a step's inputs."""

import pytest
import torch

from nbdist.rank.silent.async_reader import AsyncReader
from nbdist.rank.steps.inputs import StepInputs


def fingerprint(*micro_batches):
    inputs = StepInputs()
    for tensor in micro_batches:
        inputs.add((tensor,), {}, AsyncReader())
    return inputs.fingerprint


@pytest.mark.parametrize("dtype", ["int64", "uint8", "float64", "float32", "bfloat16"])
@pytest.mark.parametrize("shape", [(64,), (64, 37), (64, 3, 64, 64)])
def test_it_depends_on_the_samples_alone(shape, dtype):
    numbers = torch.randint(3, (2, *shape), generator=torch.Generator().manual_seed(1)) * 101
    batch, other = numbers.to(getattr(torch, dtype))
    scattered = torch.stack([batch, batch], -1)[..., 0]  # read by torch, as on a GPU
    assert fingerprint(batch) == fingerprint(batch[1::2], batch[::2]) == fingerprint(scattered)
    assert fingerprint(batch) == fingerprint(*batch.flip(0).split(24)) != fingerprint(other)


def test_inputs_that_cannot_be_read_have_none():
    odd = [torch.eye(3).to_sparse(), torch.ones(2, device="meta"), torch.ones(0, 2), "text"]
    assert fingerprint(*odd, torch.tensor(1), torch.ones(2, dtype=torch.cfloat)) is None
