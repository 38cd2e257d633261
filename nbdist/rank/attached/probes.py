"""The probes, as far as they leave a process's signals and exit alone."""

import os
import threading
from typing import Any

from nbdist.protocol.nodes import Caller
from nbdist.protocol.records import Collective
from nbdist.rank.core.observer import Observer
from nbdist.rank.introspect.backends import C10D
from nbdist.rank.introspect.cuda import current_gpu, uuid_of
from nbdist.rank.probes.failure import FailureProbe
from nbdist.rank.probes.settings import SettingsProbe

MOST_CALLERS = 16


class AttachedFailureProbe(FailureProbe):
    def install(self) -> None:
        """On NCCL the call may never return, and so hide the error that led to it."""
        self.runtime.patch(C10D, "destroy_process_group", self._destroy, "Reporting failures")

    def failed(self, error: BaseException) -> None:
        """An observer hears only the hooks that its own class defines."""
        super().failed(error)


class GroupSettings(SettingsProbe):
    """A job may make its groups without init_process_group, and use them for barriers alone."""

    def start(self) -> None:
        self.install()

    def group_joined(self) -> None:
        self._note()

    def before_collective(self, call: Collective, tensors: list[Any]) -> None:
        if call.group not in self._groups:
            self._groups.add(call.group)
            self._note()


class Callers(Observer):
    """Which threads issue collectives, and with which GPU current: that is per thread."""

    def start(self) -> None:
        self._seen: set[tuple[str, bool]] = set()

    def before_collective(self, call: Collective, tensors: list[Any]) -> None:
        thread = threading.current_thread()
        kind = (thread.name, call.op == "barrier")
        if kind in self._seen or len(self._seen) >= MOST_CALLERS or call.origin == "backward":
            return
        if call.op == "init_process_group" or self.runtime.stages.in_backward:
            return
        self._seen.add(kind)
        gpu = None
        if (index := current_gpu()) is not None:
            gpu = f"cuda:{index} ({uuid_of(index)})"
        if thread is threading.main_thread():
            worker = None
        else:
            worker = thread.name
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        self.runtime.emit(Caller(worker, call.op, call.where, visible, gpu))
