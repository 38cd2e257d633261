"""The groups of an attached process. They keep their timeouts, and may be of its own making."""

import contextlib
import json
import os
import sys
import uuid
from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from msgspec.structs import replace

from nbdist.protocol.nodes import GroupPosition
from nbdist.protocol.records import Group
from nbdist.rank.core.groups import Groups, Membership, default_timeout
from nbdist.rank.core.patching import arguments_of
from nbdist.rank.introspect.backends import C10D

_TOKEN = "nbdist/group"


class AttachedGroups(Groups):
    def install(self) -> None:
        self.by_name = {}
        self._met: Counter[str] = Counter()
        self._context.patch(C10D, "init_process_group", self._init, "Diagnosis of the rendezvous")
        self._context.patch(C10D, "_new_process_group_helper", self._create, "Diagnosis of hangs")
        self._context.imports.when_imported(C10D, self._hook_timeouts, "Diagnosis of hangs")

    def _take_over_timeout(self, group: Any, timeout: timedelta) -> timedelta:
        """The new value is only noted."""
        super()._take_over_timeout(group, timeout)
        return timeout

    def let_time_out(self, member: Membership, group: Any, times_out: bool) -> None:
        """torch has had the script's timeout all along."""

    def start(self) -> None:
        self.by_name.clear()
        self._met.clear()

    def announce_existing(self) -> None:
        """So that a member which never calls again is still known to be one."""
        for group in list(sys.modules[C10D]._world.pg_map) if C10D in sys.modules else ():
            self.membership(group)

    def _init(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._context.connected:
            given = arguments_of(call, args, kwargs)
            position, size = place_asked_for(given)
            method = given.get("init_method") or "env://"
            if given.get("store") is None and position is not None and size is not None:
                where = "{MASTER_ADDR}:{MASTER_PORT}".format_map(Counter(os.environ))
                if method == "env://":
                    rendezvous = where
                else:
                    rendezvous = method.partition("?")[0]
                token = f"{rendezvous}/{size}"
                timeout = _seconds(given.get("timeout"), str(given.get("backend")))
                meeting = self._report_position("init", token, position, size, "", timeout)
                self._collectives.record_meeting(meeting, "init_process_group")
        return call(*args, **kwargs)

    def _create(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._context.connected:
            return call(*args, **kwargs)
        given = arguments_of(call, args, kwargs)
        position, backend = given.get("group_rank"), str(given.get("backend"))
        if position is not None and backend != "fake":
            name, timeout = given["group_name"], _seconds(given.get("timeout"), backend)
            store = sys.modules[C10D].PrefixStore(f"{name}/", given["store"])  # as torch will
            group = self._report_position(
                name, _token(store, name), position, given["group_size"], backend, timeout
            )
            self.by_name[name] = Membership(group)
        return call(*args, **kwargs)

    def membership(self, group: Any) -> Membership | None:
        """A group from before the process attached is first met here."""
        try:
            name = group.group_name
            if name not in self.by_name:
                backend, store = sys.modules[C10D]._world.pg_map[group]
                earlier, timeout = _calls_so_far(group), _seconds(_timeout_of(group), str(backend))
                token, place = _token(store, name), (group.rank(), group.size())
                known = self._report_position(name, token, *place, str(backend), timeout, earlier)
                self._collectives.count_from(known, earlier)
                self.by_name[name] = Membership(known)
        except (KeyError, ValueError, RuntimeError):  # made by hand, unknown to torch.distributed
            return None
        return self.by_name[name]

    def _report_position(
        self,
        name: str,
        token: str,
        position: int,
        size: int,
        backend: str,
        timeout: float,
        earlier_calls: int = 0,
    ) -> Group:
        self._met[token] += 1
        key = f"{name}/{token}/{self._met[token]}"
        group = Group(
            key, name, tuple(range(size)), "" if backend == "undefined" else backend, timeout
        )
        # Its members are counted by position here. The kernel finds out which ranks they are.
        self._context.emit(GroupPosition(replace(group, ranks=()), position, size, earlier_calls))
        self._context.notify("group_joined")
        return group


def place_asked_for(given: dict[str, Any]) -> tuple[int | None, int | None]:
    """The rank and the world's size, from the arguments of init_process_group or the variables."""

    def number(name: str) -> int | None:
        value, variable = given.get(name), os.environ.get(name.upper(), "")
        if isinstance(value, int) and value >= 0:
            return value
        if not variable.isdecimal():
            return None
        return int(variable)

    return number("rank"), number("world_size")


def _token(store: Any, name: str) -> str:
    """Two jobs may each have a group of one name. Only their stores tell them apart."""
    try:
        return str(store.compare_set(_TOKEN, "", uuid.uuid4().hex[:12]).decode())
    except Exception:  # a store of the job's own making
        return name


def _seconds(timeout: object, backend: str) -> float:
    if isinstance(timeout, timedelta):
        return timeout.total_seconds()
    return default_timeout(backend).total_seconds()


def _timeout_of(group: Any) -> object:
    with contextlib.suppress(AttributeError, IndexError, RuntimeError):
        return group._get_backend(group._device_types[0]).options._timeout
    return None


def _calls_so_far(group: Any) -> int:
    """Gloo's own count takes in sends and receives, which the flight recorder's leaves out."""
    count = int(group._get_sequence_number_for_group())
    dump = getattr(sys.modules["torch"]._C._distributed_c10d, "_dump_fr_trace_json", None)
    if count and dump is not None and group.name() == "gloo":
        entries = json.loads(dump()).get("entries", [])
        own = [e["collective_seq_id"] for e in entries if e["process_group"][0] == group.group_name]
        return int(max(own, default=0 if entries else count))
    return count
