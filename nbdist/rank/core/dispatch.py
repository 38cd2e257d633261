"""Sees every collective, whoever issues it.

All of them pass through torch's dispatcher as `c10d` operators, also those that DDP's reducer
issues from C++. A kernel on the key just above the backends sees each with its real arguments,
and leaves `torch.distributed` itself unpatched for torch.compile to recognise.
"""

import functools
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from types import ModuleType
from typing import Any

from nbdist.protocol.records import MESSAGES
from nbdist.rank.core.observer import Observer
from nbdist.rank.core.patching import wrap
from nbdist.rank.introspect.signatures import OPERATORS, Signature, signature_of
from nbdist.rank.introspect.waits import show_waits

MOST_LIMITED = 256


class CollectiveRefused(RuntimeError):
    """A cell's collective would have paired with one of the script's own."""


class CollectiveInterceptor(Observer):
    def install(self) -> None:
        self._blind = False
        self._limited: deque[tuple[Any, float]] | None = None  # messages, with their timeouts
        self.runtime.imports.when_imported("torch", self._intercept, "Diagnosis of hangs")
        self.runtime.imports.when_imported("torch", show_waits, "Diagnosis of asynchronous waits")

    def _intercept(self, torch: ModuleType) -> None:
        self._dist = torch.distributed
        self._unbox = torch.distributed.ProcessGroup.unbox
        self._below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
        self._library = torch.library.Library("c10d", "IMPL")
        for name in OPERATORS:
            if hasattr(torch.ops.c10d, name):
                operator = getattr(torch.ops.c10d, name).default
                names = [argument.name for argument in operator._schema.arguments]
                kernel = functools.partial(self._dispatch, name, operator, names)
                self._library.impl(name, kernel, "BackendSelect", with_keyset=True)

    def _dispatch(self, name: str, operator: Any, names: list[str], keys: Any, *args: Any) -> Any:
        given = dict(zip(names, args, strict=False))  # trailing defaults are left out
        group = self._unbox(given["process_group"])
        member = None
        if self.runtime.connected:
            member = self.runtime.groups.membership(group)
        if member is not None:
            self.runtime.pauses.stop_if_broken_off()
            if refusal := self.runtime.cells.refusal():
                raise CollectiveRefused(refusal)
            if self.runtime.collectives.admit is not None:
                self.runtime.collectives.admit(member.group, OPERATORS[name][0])
            signature = self._signature(name, given)
            call = self.runtime.collectives.record(member.group, signature)
            limited = call is not None and call.gives_up_after == member.group.timeout
            if limited != member.times_out:
                self.runtime.groups.let_time_out(member, group, limited)
            if member.replacement is not None:
                given["process_group"] = member.replacement.boxed()
            if call is not None and call.enqueued and signature.gpu is not None:
                if signature.tensors:  # a barrier may choose another GPU
                    member.gpu = signature.gpu
                with self.runtime.device.queue.issuing(call, signature.gpu):
                    self.runtime.device.refresh()
                    result = operator.redispatch(keys & self._below, *given.values())
                self.runtime.notify("collective_enqueued")
                return result
            if limited and signature.op in MESSAGES:
                work = operator.redispatch(keys & self._below, *given.values())
                self._limit_wait(work, member.group.timeout)
                return work
        return operator.redispatch(keys & self._below, *given.values())

    def _limit_wait(self, work: Any, seconds: float) -> None:
        """gloo's sends and recvs keep the timeout that their group was made with."""
        if self._limited is None:
            self._limited = deque(maxlen=MOST_LIMITED)
            wrap(self._dist, "Work.wait", functools.partial(_wait, self._limited))
        self._limited.append((self._dist.Work.unbox(work), seconds))

    def _signature(self, name: str, given: dict[str, Any]) -> Signature:
        try:
            return signature_of(name, given)
        except Exception as error:  # torch has changed; the call must still go out and be counted
            if not self._blind:
                self._blind = True
                self.runtime.switch_off("Comparing the arguments of collectives", error)
            return Signature(OPERATORS[name][0])


def _wait(
    limited: deque[tuple[Any, float]], call: Callable[..., Any], work: Any, timeout: Any = None
) -> Any:
    for entry in list(limited):
        if entry[0] is work:
            limited.remove(entry)
            timeout = timeout or timedelta(seconds=entry[1])
    return call(work, timeout or timedelta(0))  # 0 leaves it to the group
