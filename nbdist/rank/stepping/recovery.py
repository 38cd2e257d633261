"""Frees calls that are blocked on peers, and gives each group a fresh connection.

Wrappers, meshes and variables keep their old ProcessGroup objects. Their calls are sent on to
the replacement as they pass the dispatcher, so nothing that holds a group has to be rebuilt.
"""

import contextlib
import os
import socket
import sys
import threading
import time
from typing import Any

from nbdist.errors import NbdistError
from nbdist.protocol.events import CallAborted, Recovered, WeightsRestored
from nbdist.rank.core.groups import LONG_TIMEOUT, Membership
from nbdist.rank.core.hooks import order, question
from nbdist.rank.core.observer import Observer
from nbdist.rank.introspect.backends import (
    C10D,
    backends_of,
    harmless_watchdog,
    is_nccl,
    nccl_backends,
)
from nbdist.rank.introspect.cuda import current_stream
from nbdist.rank.stepping.weights_backup import WeightsBackup

ABORT_DEADLINE = 10.0


class Recovery(Observer):
    def install(self) -> None:
        self._backup: WeightsBackup | None = None

    @order
    def sever(self) -> None:
        """Make every pending call on this rank's groups return."""
        live = [
            (member, member.replacement or group) for member, group in self.runtime.groups.live()
        ]
        if (call := self.runtime.device.queue.unfinished()) is not None:
            self.runtime.emit(CallAborted(call, self._back_up_weights()))
        _abort([backend for _, group in live for backend in nccl_backends(group)])
        for member, group in live:
            if not all(map(is_nccl, backends_of(group))):  # a lost socket is fatal to NCCL
                _shut_down(member.sockets)

    def _back_up_weights(self) -> str | None:
        """Returns why not."""
        objects, env = self.runtime.stages.objects, self.runtime.plan.env
        models = [m for m in (objects.model, *self.runtime.wrappers) if hasattr(m, "parameters")]
        tensors = [p for model in models for p in model.parameters() if p.requires_grad]
        tensors += [buffer for model in models for buffer in model.buffers()]
        for group in getattr(objects.optimizer, "param_groups", ()):
            tensors += group["params"]
        local_ranks = int(env.get("LOCAL_WORLD_SIZE") or env.get("LOCAL_SIZE") or 1)
        try:
            self._backup = WeightsBackup(self.runtime.device, tensors, local_ranks)
        except (NbdistError, RuntimeError) as error:
            return str(error)
        return None

    @question
    def restore_weights(self) -> None:
        backup, self._backup = self._backup, None
        if backup is not None:
            backup.restore()
            self.runtime.emit(WeightsRestored())

    @question
    def reconnect(self, attempt: int, destroyed: list[str]) -> None:
        """Every rank calls this at once. A fresh prefix keeps stale calls from ever pairing."""
        c10d, env = sys.modules.get(C10D), self.runtime.plan.env
        groups = [
            (m, group) for m, group in self.runtime.groups.live() if m.group.key not in destroyed
        ]
        if c10d is not None and groups:
            store = sys.modules["torch.distributed"].TCPStore(
                env["MASTER_ADDR"], int(env["MASTER_PORT"]), timeout=LONG_TIMEOUT
            )
            for member, group in groups:
                prefixed = c10d.PrefixStore(f"nbdist/recovery{attempt}/{member.group.key}", store)
                with self.runtime.groups.noting_sockets(member):
                    member.replacement = _twin(group, prefixed)
                _connect(member, prefixed)
        for wrapper in self.runtime.wrappers:
            if hasattr(wrapper, "_update_process_group"):  # DDP, which may be mid-reduction
                wrapper._update_process_group(wrapper.process_group)
        self.runtime.status.flush()
        self.runtime.collectives.restart_counts()
        self.runtime.emit(Recovered())


def _shut_down(sockets: dict[int, int]) -> None:
    """Nothing in torch releases a blocked gloo call, but losing its connections does."""
    for fd, inode in sockets.items():
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(fd)) as link:
            if os.fstat(link.fileno()).st_ino == inode:
                link.shutdown(socket.SHUT_RDWR)


def _abort(backends: list[Any]) -> None:
    """All at once: an abort waits for the GPU, where another group's kernel may be stuck."""
    threads = [threading.Thread(target=b.abort, name="nbdist-abort", daemon=True) for b in backends]
    give_up = time.monotonic() + ABORT_DEADLINE
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(give_up - time.monotonic())
        if thread.is_alive():
            raise TimeoutError(f"NCCL's abort did not return within {ABORT_DEADLINE:.0f} s")


def _twin(group: Any, store: Any) -> Any:
    c10d = sys.modules[C10D]
    rank, size, kinds = group.rank(), group.size(), c10d.ProcessGroup.BackendType
    twin = c10d.ProcessGroup(store, rank, size)
    twin.bound_device_id = group.bound_device_id  # a backend takes it as it is registered
    backends = {
        name: _backend_like(original, c10d.PrefixStore(name, store), rank, size)
        for name, original in sorted(backends_of(group).items())
    }
    for device in group._device_types:
        name = group._get_backend(device).name()
        if is_nccl(name):
            kind = kinds.NCCL
        else:
            kind = kinds.GLOO
        twin._set_default_backend(kind)
        twin._register_backend(device, kind, backends[name])
    return twin


def _connect(member: Membership, store: Any) -> None:
    """Or NCCL would connect in the next call, and no abort frees a rank that waits for that."""
    twin, torch = member.replacement, sys.modules["torch"]
    device = twin.bound_device_id
    if device is None and member.gpu is not None:
        device = torch.device("cuda", member.gpu)
    for backend in nccl_backends(twin):
        store.set(f"knows-gpu/{twin.rank()}", str(device is not None))
        if all(store.get(f"knows-gpu/{rank}") == b"True" for rank in range(twin.size())):
            backend.allreduce([torch.zeros(1, device=device)]).wait()
            current_stream(device).synchronize()


def _backend_like(original: Any, store: Any, rank: int, size: int) -> Any:
    c10d, name = sys.modules[C10D], original.name()
    if is_nccl(name):
        options = c10d.ProcessGroupNCCL.Options()
        options._timeout = LONG_TIMEOUT
        with harmless_watchdog():
            return type(original)(store, rank, size, options)
    if name == "gloo":
        return c10d.ProcessGroupGloo(store, rank, size, timeout=LONG_TIMEOUT)
    raise RuntimeError(f"a group with the backend {name} cannot be rebuilt")
