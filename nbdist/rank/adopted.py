"""The way in for a process that a job starts itself. It is a rank once it joins a group."""

import functools
import os
import signal
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlparse

import msgspec
from msgspec.structs import replace

from nbdist.protocol import framing
from nbdist.protocol.commands import Assignment
from nbdist.protocol.devices import DeviceKind
from nbdist.protocol.events import Failed
from nbdist.protocol.jobs import HOOK_VARIABLE, SOCKET_FILE, RankAppeared
from nbdist.protocol.records import Error
from nbdist.rank.attached.endings import Endings
from nbdist.rank.attached.groups import place_asked_for
from nbdist.rank.core.link import Link
from nbdist.rank.core.patching import arguments_of
from nbdist.rank.core.runtime import Runtime
from nbdist.rank.introspect.backends import C10D
from nbdist.rank.introspect.frames import user_frame
from nbdist.rank.introspect.paused_frame import PausedFrame
from nbdist.rank.probes.rendezvous import RendezvousProbe
from nbdist.rank.start.features import FEATURES
from nbdist.rank.start.preload import Preloader

_SPAWNED = "NBDIST_SPAWNED"  # how many processes mp.spawn has started


def prepare(folder: str) -> None:
    """Before torch is imported."""
    AdoptedRuntime(Path(folder))


class HeldEndings(Endings):
    """The rank stays where it has failed, and its parent goes on waiting for it."""

    def _fail(self, error: BaseException | Error, *, for_good: bool = False) -> None:
        runtime = self.runtime
        self._join_if_waiting(None)
        if not runtime.in_script:
            return
        runtime.pauses.stop_if_broken_off()
        if isinstance(error, Error):
            place = PausedFrame(user_frame(sys._getframe()))
            runtime.pauses.stop(place, Failed(error, runtime.stages.position()))
        runtime.fail(error)


class AdoptedRuntime(Runtime):
    def __init__(self, folder: Path) -> None:
        self._folder, self._pid = folder, os.getpid()
        # These assume that the node has started the rank and serves its store.
        features = [feature for feature in FEATURES if feature not in (Preloader, RendezvousProbe)]
        super().__init__(
            [*features, functools.partial(HeldEndings, join_if_waiting=self._join_failed)]
        )
        self.patch(C10D, "init_process_group", self._join_first, "Watching a job's ranks")
        self.patch("torch.multiprocessing.spawn", "start_processes", _count, "Watching mp.spawn")

    def _join_first(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        given = arguments_of(call, args, kwargs)
        address = urlparse(str(given.get("init_method") or ""))
        in_address = {
            name: int(v[0]) for name, v in parse_qs(address.query).items() if v[0].isdecimal()
        }
        rank, world_size = place_asked_for(in_address | given)
        if rank is not None and world_size is not None and str(given.get("backend")) != "fake":
            store = {}
            if address.scheme == "tcp":
                store = {"MASTER_ADDR": str(address.hostname), "MASTER_PORT": str(address.port)}
            if self._join(rank, world_size, _device_for(given.get("backend")), store):
                self.pauses.hold_at_start()
        return call(*args, **kwargs)

    def _join_failed(self, spawned_as: int | None) -> None:
        """It has failed before it got to its group, where its peers may be waiting."""
        if spawned_as is None and os.getpid() != self._pid:  # a worker that has inherited RANK
            return
        rank, world_size = place_asked_for({})
        if spawned_as is not None:
            rank, world_size = spawned_as, int(os.environ.get(_SPAWNED, 0))
        if rank is not None and world_size is not None:
            self._join(rank, world_size, _device_for(None), {})

    def _join(self, rank: int, world_size: int, device: DeviceKind, store: dict[str, str]) -> bool:
        """Once, and not in a rank's own children, which lack the variable."""
        if HOOK_VARIABLE not in os.environ or not 0 <= rank < world_size:
            return False
        if not (self._folder / SOCKET_FILE).exists():  # the node has gone on alone
            return False
        with socket.socket(socket.AF_UNIX) as node:
            node.connect(str(self._folder / SOCKET_FILE))
            socket.send_fds(node, [b"."], [1, 2])
            node.sendall(framing.frame(RankAppeared(rank, world_size, device)))
            _, fds, _, _ = socket.recv_fds(node, 1, 3)
        if not fds:  # it belongs to another group of processes than the one that is watched
            return False
        link, stdout, stderr = fds
        own_output = os.dup(1), os.dup(2)
        for fd, standard in ((stdout, 1), (stderr, 2)):
            os.dup2(fd, standard)
            os.close(fd)
        os.set_inheritable(link, False)
        del os.environ[HOOK_VARIABLE]
        stream = socket.socket(fileno=link)
        assignment = msgspec.msgpack.decode(framing.receive(stream), type=Assignment)
        os.environ.update(assignment.plan.env)
        names = ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
        own = {name: os.environ[name] for name in names if os.environ.get(name)}
        plan = replace(assignment.plan, env={"LOCAL_RANK": str(rank)} | own | store)
        leave = functools.partial(self._leave, *own_output)
        self.attach(Link(stream), replace(assignment, plan=plan), leave)
        return True

    def _leave(self, stdout: int, stderr: int) -> None:
        """If the job goes on, this process was no part of its training, but such as a server."""
        with socket.socket(socket.AF_UNIX) as node:
            if node.connect_ex(str(self._folder / SOCKET_FILE)) != 0:
                os.kill(os.getpid(), signal.SIGKILL)
        os.dup2(stdout, 1)
        os.dup2(stderr, 2)
        self._detach()
        self.pauses.resume_freely()


def _count(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    os.environ[_SPAWNED] = str(arguments_of(call, args, kwargs).get("nprocs", 1))
    try:
        return call(*args, **kwargs)
    finally:
        del os.environ[_SPAWNED]


def _device_for(backend: object) -> DeviceKind:
    """Counting the GPUs does not start CUDA."""
    if backend != "gloo" and sys.modules["torch"].cuda.device_count():
        return "cuda"
    return "cpu"
