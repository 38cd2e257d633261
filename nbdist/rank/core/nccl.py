"""Keeps a rank on NCCL alive and answering: in a save, and in its own clean-up."""

import sys
import threading
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

from nbdist.protocol.events import GroupsDestroyed
from nbdist.rank.core.observer import Observer
from nbdist.rank.core.patching import wrap
from nbdist.rank.introspect.backends import C10D, nccl_backends
from nbdist.rank.introspect.cuda import cuda_is_started, current_stream
from nbdist.rank.introspect.frames import failure_in_hand, users_line
from nbdist.rank.introspect.gpu_queue import POLL

PEERS_DESTROY_WITHIN = 2.0  # seconds; after that, the rest of a shutdown runs beside the script


class NcclWaits(Observer):
    """For every rank, attached ones too. It adds no wait that the script would not have had."""

    def install(self) -> None:
        runtime = self.runtime
        queue = runtime.device.queue
        feature = "Diagnosis of hangs on NCCL"
        runtime.patch(C10D, "destroy_process_group", self._destroy, feature)
        runtime.patch("torch.storage", "_StorageBase.cpu", self._copy_to_host, feature)
        runtime.patch("torch.cuda.graphs", "CUDAGraph.capture_begin", queue.begin_capture, feature)
        runtime.patch("torch.cuda.graphs", "CUDAGraph.capture_end", queue.end_capture, feature)

    def _copy_to_host(self, call: Callable[..., Any], /, storage: Any) -> Any:
        """`torch.save` copies with the GIL held, so the stream is awaited first, without it."""
        queue = self.runtime.device.queue
        if self.runtime.connected and storage.is_cuda and storage.device.index in queue.gpus:
            self._wait(lambda: current_stream(storage.device).query())
        return call(storage)

    def _destroy(self, call: Callable[..., Any], /, group: Any = None) -> Any:
        """A rank that is in here will join nothing more, however long the call takes."""
        runtime, c10d = self.runtime, sys.modules[C10D]
        # Its peers may be in the group's very first call.
        if runtime.connected and cuda_is_started():
            if failure_in_hand() is None:
                self._wait(lambda: not runtime.device.queue.busy())
            everything = group is None or group is c10d.GroupMember.WORLD
            live = runtime.groups.live()
            keys = tuple(member.group.key for member, own in live if everything or own is group)
            runtime.emit(GroupsDestroyed(keys, users_line()))
        return call(group)

    def _wait(self, done: Callable[[], bool]) -> None:
        while not done():
            time.sleep(POLL)
        if self.runtime.in_script:
            self.runtime.pauses.stop_if_broken_off()


class NcclEnding(Observer):
    """For launched ranks, which outlive their scripts.

    Destroying a communicator may wait until each peer has done the same, or has exited. A peer
    that has finished or failed does neither, and the wait would hide this rank's own error.
    """

    def install(self) -> None:
        self._shutdown: threading.Thread | None = None
        self.runtime.imports.when_imported(C10D, self._hook, "Ending a process group on NCCL")

    def _hook(self, c10d: ModuleType) -> None:
        if hasattr(c10d, "_shutdown_backend"):  # torch 2.6
            wrap(c10d, "_shutdown_backend", self._shut_down)
        else:
            wrap(c10d, "ProcessGroup.shutdown", self._shut_down)

    def _shut_down(self, call: Callable[..., Any], /, group: Any) -> None:
        if not (self.runtime.connected and self.runtime.device.queue.gpus and nccl_backends(group)):
            call(group)
            return
        earlier, errors = self._shutdown, []
        peers_are_late = earlier is not None and earlier.is_alive()

        def shut_down() -> None:
            if earlier is not None:
                earlier.join()  # every rank has to keep the same order
            try:
                call(group)
            except RuntimeError as error:
                errors.append(error)

        self._shutdown = threading.Thread(target=shut_down, name="nbdist-destroy", daemon=True)
        self._shutdown.start()
        if failure_in_hand() is None and not peers_are_late:
            self._shutdown.join(PEERS_DESTROY_WITHIN)
        if errors:
            raise errors[0]

    def finished(self) -> None:
        """The script is not over while its stream is in a collective."""
        while self.runtime.device.queue.holds_up_script():
            time.sleep(POLL)
        self.runtime.pauses.stop_if_broken_off()
