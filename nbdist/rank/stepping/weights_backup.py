"""Saves the weights from the work that runs when a collective is aborted.

An abort ends NCCL's kernel early. All that is queued behind it then runs on unreduced data, an
optimizer step included.
"""

import contextlib
import sys
import threading
from collections.abc import Iterable
from typing import Any

from nbdist.common.units import size
from nbdist.errors import NbdistError
from nbdist.rank.core.side_stream import on_side_stream
from nbdist.rank.introspect.cuda import synchronize
from nbdist.rank.introspect.device import Device
from nbdist.rank.introspect.tensors import plain

COPY_DEADLINE = 25.0
HOST_SHARE = 0.5  # of the free host memory, for all of a machine's ranks together


class WeightsBackup:
    """A copy on the host. Whole storages are copied, since that allocates nothing on the GPU."""

    def __init__(self, device: Device, tensors: Iterable[Any], local_ranks: int) -> None:
        """Raises `NbdistError` with the reason, if no copy can be made."""
        from nbdist.machine.host import host_memory  # it imports psutil

        self._device, self._originals = device, _storages_as_bytes(tensors)
        self._copies: list[Any] = []
        if not self._originals:
            raise NbdistError("no model or optimizer has been seen")
        needed = sum(original.numel() for original in self._originals)
        if needed * local_ranks > host_memory().free * HOST_SHARE:
            raise NbdistError(f"the host has no room for a copy of {size(needed)} from each rank")
        copying = threading.Thread(target=self._copy, name="nbdist-backup", daemon=True)
        copying.start()
        copying.join(COPY_DEADLINE)
        if len(self._copies) < len(self._originals):
            raise NbdistError("they could not be copied from the GPU")

    def _copy(self) -> None:
        with contextlib.ExitStack() as stack, contextlib.suppress(RuntimeError, NbdistError):
            for gpu in self._device.queue.gpus:
                stack.enter_context(on_side_stream(self._device, gpu))
            for original in self._originals:
                self._copies.append(original.cpu())

    def restore(self) -> None:
        for original, copy in zip(self._originals, self._copies, strict=True):
            synchronize(original.device)
            if original.untyped_storage().nbytes() == copy.numel():  # FSDP may have freed it since
                original.copy_(copy)


def _storages_as_bytes(tensors: Iterable[Any]) -> list[Any]:
    torch = sys.modules["torch"]
    on_gpu = [tensor for tensor in map(plain, tensors) if tensor is not None and tensor.is_cuda]
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in on_gpu}
    return [
        torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        for storage in storages.values()
    ]
