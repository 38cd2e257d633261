"""Notes where and as whom a rank looks for its peers, since a wrong guess only ever times out."""

import contextlib
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qsl, urlparse

from nbdist.protocol.evidence import AddressSource, RendezvousArgs
from nbdist.rank.core.groups import is_this_machine
from nbdist.rank.core.observer import Observer
from nbdist.rank.introspect.backends import C10D
from nbdist.rank.introspect.frames import users_line


class RendezvousProbe(Observer):
    def install(self) -> None:
        self.runtime.patch(C10D, "init_process_group", self._init, "Diagnosis of the rendezvous")

    def _init(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.runtime.in_script and not sys.modules[C10D].is_initialized():
            # torch refuses arguments that are missing or malformed in words of its own.
            with contextlib.suppress(KeyError, TypeError, ValueError, AttributeError):
                self.runtime.emit(
                    self._meeting(inspect.signature(call).bind(*args, **kwargs).arguments)
                )
        return call(*args, **kwargs)

    def _meeting(self, given: dict[str, Any]) -> RendezvousArgs:
        url = urlparse(given.get("init_method") or "env://")
        query, where = dict(parse_qsl(url.query)), users_line()
        rank, size = _number("rank", given, query), _number("world_size", given, query)
        if given.get("store") is not None or url.scheme not in ("env", "tcp"):
            return RendezvousArgs(rank, size, "a store of the script's own", where=where)
        if url.scheme == "env":
            source: AddressSource = "MASTER_ADDR and MASTER_PORT"
            host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        else:
            source, host, port = "init_method", url.hostname or "", int(url.port or "")
        launched = self.runtime.plan.env
        ours = int(launched["MASTER_PORT"])
        client_only = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        client_only = client_only and not self.runtime.groups.serves_own_store(port)
        local = host == launched["MASTER_ADDR"] or is_this_machine(host)
        listener = None
        if local and port != ours:
            listener = listener_on(port)
        return RendezvousArgs(
            rank, size, source, host, port, ours, client_only, local, listener, where
        )


def _number(name: str, given: dict[str, Any], query: dict[str, str]) -> int:
    """From the argument, the URL or the variable, as torch takes it."""
    if given.get(name, -1) != -1:
        return int(given[name])
    return int(query.get(name) or os.environ[name.upper()])


def listener_on(port: int) -> str | None:
    from nbdist.machine.network import port_holder  # it imports psutil

    holder = port_holder(port)
    if holder is None:
        return None
    if not holder.pid:
        return "another user's process"
    return f"pid {holder.pid} ({holder.command or 'ended'})"
