"""Which GPUs a rank and its threads see and use. None of it reads a tensor."""

import os
import re
import sys
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from nbdist.protocol.evidence import CudaFacts, ThreadDevice
from nbdist.protocol.records import Collective, Frame, innermost_user_frame
from nbdist.rank.introspect.cuda import gpus_in_use, started_cuda
from nbdist.rank.introspect.frames import users_line
from nbdist.rank.probes.error_context import ErrorContext, Probe

MAX_THREADS = 32

_ABOUT_GPUS = re.compile(r"cuda|nccl|gpu|cublas|cudnn|device|bf16|tf32", re.IGNORECASE)


class CudaProbe(Probe):
    def install(self) -> None:
        self._forked_at: Frame | None = None
        self._threads: set[str] = set()

    def start(self) -> None:
        os.register_at_fork(before=self._forking)

    def _forking(self) -> None:
        if self._forked_at is None and started_cuda():
            self._forked_at = users_line()

    def _local(self, name: str, default: int) -> int:
        return int(self.runtime.plan.env.get(name, default))

    def before_collective(self, call: Collective, tensors: list[Any]) -> None:
        if not call.enqueued or not tensors or len(self._threads) >= MAX_THREADS:
            return
        thread, cuda = threading.current_thread().name, started_cuda()
        if thread not in self._threads and cuda and not self.runtime.stages.in_backward:
            self._threads.add(thread)
            current, own = cuda.current_device(), self._local("LOCAL_RANK", 0)
            if tensors[0].is_cuda:
                used = tensors[0].device.index
            else:
                used = current
            self.runtime.emit(
                ThreadDevice(thread, current, used, own, cuda.device_count(), call.where)
            )

    def examine(self, context: ErrorContext) -> Iterator[CudaFacts]:
        torch, cuda = sys.modules.get("torch"), started_cuda()
        line = innermost_user_frame(context.record.frames)
        if torch is None or not _ABOUT_GPUS.search(context.message + (line.code if line else "")):
            return
        sticky = cuda is not None and "CUDA" in context.message.upper() and _is_ruined(cuda)
        working = None if sticky else cuda
        yield CudaFacts(
            str(torch.__version__),
            torch.version.cuda or torch.version.hip,
            os.environ.get("CUDA_VISIBLE_DEVICES"),
            torch.cuda.device_count(),
            self._local("LOCAL_RANK", 0),
            self._local(
                "LOCAL_WORLD_SIZE", self._local("LOCAL_SIZE", self.runtime.plan.world_size)
            ),
            current=working.current_device() if working else None,
            sticky=sticky,
            blocking=os.environ.get("CUDA_LAUNCH_BLOCKING") == "1",
            capability="{}.{}".format(*working.get_device_capability()) if working else None,
            architectures=tuple(working.get_arch_list()) if working else (),
            forked_at=self._forked_at,
        )


def _is_ruined(cuda: ModuleType) -> bool:
    """An error is sticky if the very next call meets it again."""
    try:
        for index in gpus_in_use():  # elsewhere, asking would open a context
            cuda.current_stream(index).query()
    except RuntimeError:
        return True
    return False
