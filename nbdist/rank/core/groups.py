"""The rank's process groups: their members, their timeouts, and the store they meet in."""

import contextlib
import ctypes
import inspect
import os
import socket
import stat
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from types import ModuleType
from typing import Any

from msgspec.structs import replace

from nbdist.protocol.events import GroupJoined, TimeoutChanged
from nbdist.protocol.records import Group
from nbdist.rank.core.collectives import Collectives
from nbdist.rank.core.context import Context
from nbdist.rank.core.hooks import Hooks
from nbdist.rank.core.patching import wrap
from nbdist.rank.introspect.backends import (
    C10D,
    backends_of,
    harmless_watchdog,
    has_failed,
    nccl_backends,
    with_variables,
)

# What torch is told, so that a pause cannot time a peer out. It fits in 32 bits of milliseconds.
LONG_TIMEOUT = timedelta(days=24)


@dataclass
class Membership:
    group: Group
    sockets: dict[int, int] = field(default_factory=dict)  # gloo's: descriptor to inode
    gpu: int | None = None  # where its NCCL collectives have run
    replacement: Any = None  # the ProcessGroup that takes its calls since a recovery
    times_out: bool = False  # torch has the script's own timeout, for a call that catches it


class Groups(Hooks):
    def __init__(self, context: Context, collectives: Collectives) -> None:
        self._context, self._collectives = context, collectives

    def install(self) -> None:
        self.by_name: dict[str, Membership] = {}
        self._made: Counter[tuple[str, tuple[int, ...]]] = Counter()
        self._own_timeout: timedelta | None = None
        self._stores = 0
        context, feature = self._context, "Pausing for longer than the group's timeout"
        context.patch(C10D, "init_process_group", self._init, feature)
        context.patch(C10D, "_new_process_group_helper", self._create, feature)
        context.patch(C10D, "split_group", self._split, feature)
        context.imports.when_imported(C10D, self._hook_timeouts, feature)
        rendezvous = "torch.distributed.rendezvous"
        context.patch(
            rendezvous, "_create_c10d_store", self._connect, "A second init_process_group"
        )

    def _hook_timeouts(self, c10d: ModuleType) -> None:
        def set_on_group(call: Callable[..., Any], /, group: Any, timeout: timedelta) -> None:
            call(group, self._take_over_timeout(group, timeout))

        def set_by_function(
            call: Callable[..., Any], /, timeout: timedelta, group: Any = None
        ) -> None:
            call(self._take_over_timeout(group or c10d.GroupMember.WORLD, timeout), group)

        wrap(c10d, "_set_pg_timeout", set_by_function)
        if hasattr(c10d.ProcessGroup, "set_timeout"):  # `dist.set_timeout` calls it
            wrap(c10d, "ProcessGroup.set_timeout", set_on_group)

    def _take_over_timeout(self, group: Any, timeout: timedelta) -> timedelta:
        """Returns what torch is to be told."""
        valid = isinstance(timeout, timedelta) and hasattr(group, "group_name")
        member = None
        if self._context.connected and valid:
            member = self.membership(group)
        if member is None or timeout == LONG_TIMEOUT:
            return timeout
        member.group = replace(member.group, timeout=timeout.total_seconds())
        member.times_out = False
        self._context.emit(TimeoutChanged(member.group.key, member.group.timeout))
        return LONG_TIMEOUT

    def let_time_out(self, member: Membership, group: Any, times_out: bool) -> None:
        """Give torch the script's own timeout for the group's next calls, or take it back."""
        member.times_out, timeout = times_out, LONG_TIMEOUT
        if times_out:
            timeout = timedelta(seconds=member.group.timeout)
        for backend in backends_of(member.replacement or group).values():
            if hasattr(backend, "_set_default_timeout"):
                backend._set_default_timeout(timeout)

    def restore_timeouts(self) -> None:
        for group in list(sys.modules[C10D]._world.pg_map):
            if member := self.by_name.get(group.group_name):
                self.let_time_out(member, group, True)

    def start(self) -> None:
        if self._context.assignment.store_fd is not None:
            self._context.imports.when_imported("torch", self._serve_store, "The store")

    def _serve_store(self, torch: ModuleType) -> None:
        """Stand in for torchrun's agent. A process for it would have to import torch too."""
        env = self._context.plan.env
        server = torch.distributed.TCPStore(
            env["MASTER_ADDR"],
            int(env["MASTER_PORT"]),
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=self._context.assignment.store_fd,
            use_libuv=torch.__version__ >= "2.13",  # in 2.6, libuv's server takes no open socket
        )
        # Never freed: in a forked child, its destructor would stop the parent's server and hang.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(server))

    def _connect(
        self, call: Callable[..., Any], host: str, port: int, /, *args: Any, **kwargs: Any
    ) -> Any:
        """The store outlives `destroy_process_group`, so a later init must not see old keys."""
        if self._context.connected and self.serves_own_store(port):
            os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)
        address, variables = self._store_host(host, port), {}
        if os.environ.get("MASTER_ADDR") == host:
            variables["MASTER_ADDR"] = address  # or, from torch 2.14, rank 0 serves a second store
        with with_variables(variables):
            store = call(address, port, *args, **kwargs)
        if not self._stores:
            return store
        return sys.modules[C10D].PrefixStore(f"nbdist/init{self._stores}", store)

    def serves_own_store(self, port: int) -> bool:
        """deepspeed's launcher has no store, so a script that it starts may choose any port."""
        env = self._context.plan.env
        return "CROSS_RANK" in env and env.get("MASTER_PORT") != str(port)

    def _store_host(self, host: str, port: int) -> str:
        """torchrun's store answers to every name of its machine, and ours only on loopback."""
        if not self._context.connected:
            return host
        env = self._context.plan.env
        ours = env.get("MASTER_ADDR") == "127.0.0.1" and env.get("MASTER_PORT") == str(port)
        if ours and is_this_machine(host):
            return "127.0.0.1"
        return host

    def _init(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._context.connected:
            return call(*args, **kwargs)
        bound = inspect.signature(call).bind(*args, **kwargs)
        given, plan = bound.arguments, self._context.plan
        if not isinstance(given.get("timeout"), timedelta | None):
            return call(*args, **kwargs)  # for torch to refuse
        backend = str(given.get("backend") or "")
        self._own_timeout = given.get("timeout") or default_timeout(backend)
        given["timeout"] = LONG_TIMEOUT
        if given.get("world_size", -1) in (-1, plan.world_size):
            everyone = tuple(range(plan.world_size))
            meeting = self._announce("init", everyone, "", self._own_timeout)
            self._collectives.record_meeting(meeting, "init_process_group")
        try:
            result = call(*bound.args, **bound.kwargs)
        finally:
            self._own_timeout = None
        self._stores += 1
        return result

    def _create(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._context.connected:
            return call(*args, **kwargs)
        bound = inspect.signature(call).bind(*args, **kwargs)
        given = bound.arguments
        name, backend = given["group_name"], str(given["backend"])
        ranks = tuple(given["global_ranks_in_group"] or range(given["group_size"]))
        timeout = self._own_timeout or given.get("timeout")
        given["timeout"] = LONG_TIMEOUT
        lazy = getattr(given.get("backend_options"), "lazy_init", False) or "lazy" in backend
        on_nccl = "nccl" in backend or backend == "undefined"
        splits = on_nccl and not lazy and self._meet_in_split(None, "new_group")
        if self._context.plan.rank not in ranks or backend == "fake" or not timeout:
            return call(*bound.args, **bound.kwargs)
        member = self.by_name[name] = Membership(self._announce(name, ranks, backend, timeout))
        if self._own_timeout is None and not splits:
            self._collectives.record_meeting(member.group, "new_group")
        if (options := given.get("backend_options")) is not None:
            options._timeout = LONG_TIMEOUT  # or torch warns that the two differ
        with self.noting_sockets(member), harmless_watchdog():
            return call(*bound.args, **bound.kwargs)

    def _split(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """How a DeviceMesh makes its groups on NCCL, if the default group has a `device_id`."""
        if not self._context.connected:
            return call(*args, **kwargs)
        bound = inspect.signature(call).bind(*args, **kwargs)
        timeout, bound.arguments["timeout"] = bound.arguments.get("timeout"), LONG_TIMEOUT
        self._meet_in_split(bound.arguments.get("parent_pg"), "split_group")
        with harmless_watchdog():
            group = call(*bound.args, **bound.kwargs)
        if hasattr(group, "group_name"):  # on its members
            self._adopt(group, timeout)
        return group

    def _meet_in_split(self, parent: Any, op: str) -> bool:
        """With a `device_id`, NCCL splits the parent, and all of the parent's ranks take part."""
        parent = parent or sys.modules[C10D].GroupMember.WORLD
        if (
            not hasattr(parent, "bound_device_id")
            or not parent.bound_device_id
            or not nccl_backends(parent)
        ):
            return False
        if (member := self.membership(parent)) is None:
            return False
        # Splits pair up with each other, whatever collectives are queued between them.
        splits = replace(member.group, key=f"{member.group.key}/split")
        self._context.emit(GroupJoined(splits))
        self._collectives.record_meeting(splits, op)
        return True

    def _adopt(self, group: Any, timeout: timedelta | None) -> None:
        c10d, name = sys.modules[C10D], group.group_name
        ranks, backend = tuple(c10d.get_process_group_ranks(group)), str(c10d.get_backend(group))
        announced = self._announce(name, ranks, backend, timeout or default_timeout(backend))
        self.by_name[name] = Membership(announced)

    def _announce(self, name: str, ranks: tuple[int, ...], kind: str, timeout: timedelta) -> Group:
        self._made[name, ranks] += 1
        key = f"{name}/{hash(ranks):x}/{self._made[name, ranks]}"
        backend = "" if kind == "undefined" else kind
        group = Group(key, name, ranks, backend, timeout.total_seconds())
        self._context.emit(GroupJoined(group))
        return group

    def membership(self, group: Any) -> Membership | None:
        """Look a ProcessGroup up. One that was made in some other way is first met here."""
        try:
            name = group.group_name
            if name not in self.by_name:
                self._adopt(group, None)
        except (KeyError, ValueError, RuntimeError):  # made by hand, unknown to torch.distributed
            return None
        return self.by_name[name]

    def live(self) -> list[tuple[Membership, Any]]:
        """With each ProcessGroup, in the order of creation, which is the same on every member."""
        c10d = sys.modules.get(C10D)
        if c10d is None:
            return []
        names = dict(c10d._world.pg_names)
        return [(self.by_name[name], own) for own, name in names.items() if name in self.by_name]

    def any_has_failed(self) -> bool:
        return any(has_failed(member.replacement or group) for member, group in self.live())

    @contextlib.contextmanager
    def noting_sockets(self, member: Membership) -> Iterator[None]:
        """Gloo does not say which connections are its own; they are those that it opens now."""
        before = _open_sockets()
        yield
        port = int(self._context.plan.env.get("MASTER_PORT", 0))
        opened = _open_sockets().items() - before.items()
        member.sockets = {fd: inode for fd, inode in opened if _links_peers(fd, port)}


def is_this_machine(host: str) -> bool:
    if host in ("127.0.0.1", "localhost"):
        return True
    from nbdist.machine.network import look_up  # it imports psutil

    return look_up(host).here


def default_timeout(backend: str) -> timedelta:
    return timedelta(minutes=10 if backend == "nccl" else 30)


def _open_sockets() -> dict[int, int]:
    inodes = {}
    for name in os.listdir("/dev/fd"):  # noqa: PTH208
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK((status := os.fstat(int(name))).st_mode):
                inodes[int(name)] = status.st_ino
    return inodes


def _links_peers(fd: int, store_port: int) -> bool:
    try:
        with socket.socket(fileno=os.dup(fd)) as link:
            tcp = link.family in (socket.AF_INET, socket.AF_INET6)
            return tcp and store_port not in (link.getsockname()[1], link.getpeername()[1])
    except OSError:  # a listener has no peer
        return False
