"""What every part of a rank may use: its plan, its device, hooks into libraries, and the kernel."""

import abc
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from nbdist.common.log import describe_bug
from nbdist.protocol import events as ev
from nbdist.protocol.commands import Assignment
from nbdist.protocol.program import RankPlan
from nbdist.protocol.records import RankMemory
from nbdist.rank.core.dynamo import uncompiled
from nbdist.rank.core.hooks import Hooks
from nbdist.rank.core.link import Link
from nbdist.rank.core.patching import ImportWatcher, wrap
from nbdist.rank.introspect.device import Device, is_sticky
from nbdist.rank.introspect.frames import is_from_signal_handler
from nbdist.rank.introspect.tracing import is_tracing


class Context(abc.ABC):
    """The lower half of `Runtime`, which the runtime's own parts are given."""

    assignment: Assignment
    link: Link

    def __init__(self) -> None:
        self.connected = False  # hooks are inert before the fork, and in the script's children
        self.wrappers: weakref.WeakSet[Any] = weakref.WeakSet()  # what `distribute` returned
        self.imports = ImportWatcher(self.switch_off)
        self.device = Device()
        self.observers: list[Hooks] = []
        self.listeners: dict[str, list[Hooks]] = defaultdict(list)  # by the name of a hook
        self.undo_before_compiling: list[Callable[[], None]] = []  # patches that break a graph
        self._early_notices: list[str] = []

    @property
    def plan(self) -> RankPlan:
        return self.assignment.plan

    @property
    @abc.abstractmethod
    def in_script(self) -> bool:
        """Whether the calling code belongs to this rank's script, and not to a cell or a worker."""

    @property
    def observing(self) -> bool:
        """Whether the script is really computing. A hook on training does nothing otherwise."""
        return self.in_script and not is_tracing()

    @abc.abstractmethod
    def emit(self, event: ev.Event) -> None:
        """Send an event to the kernel."""

    def _install(self, observers: list[Hooks]) -> None:
        self.observers = observers
        for observer in observers:
            observer.install()
            for name in vars(type(observer)).keys() & vars(Hooks).keys():
                self.listeners[name].append(observer)

    def patch(
        self,
        module: str,
        path: str,
        around: Callable[..., Any],
        feature: str,
        *,
        compiled_too: bool = True,
    ) -> None:
        """Once `module` is imported, send calls of `path` to `around(original, *args, **kw)`."""

        def apply(imported: object) -> None:
            undo = wrap(imported, path, around, compiled_too=compiled_too)
            if not compiled_too and "." in path:
                self.undo_before_compiling.append(undo)

        self.imports.when_imported(module, apply, feature)

    @uncompiled
    def notify(self, hook: str, *args: Any) -> None:
        for observer in self.listeners[hook]:
            try:
                getattr(observer, hook)(*args)
            except Exception as error:
                self.switch_off(f"{type(observer).__name__}.{hook}", error)
                self.listeners[hook] = [o for o in self.listeners[hook] if o is not observer]

    def switch_off(self, feature: str, error: Exception) -> None:
        """Call it before turning the feature off: it raises an error that is the script's."""
        if is_from_signal_handler(error):  # as for a timeout, or a DataLoader worker's death
            raise error
        if is_sticky(error):  # the script's own error, which it is about to meet as well
            return
        notice = describe_bug(f"{feature} is switched off on this run", error)
        if self.connected:
            self.emit(ev.Notice(notice))
        else:
            self._early_notices.append(notice)

    def memory(self) -> RankMemory:
        memory = self.device.memory()
        for observer in self.listeners["amend_memory"]:
            memory = observer.amend_memory(memory)
        return memory
