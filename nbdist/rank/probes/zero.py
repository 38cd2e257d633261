"""Notes where a forward leaves the order of modules by which ZeRO-3 gathers weights ahead."""

from collections.abc import Callable
from typing import Any

from nbdist.protocol.zero import LeftOrder
from nbdist.rank.core.observer import Observer
from nbdist.rank.introspect.zero import name_of

MOST_NOTES = 256

_COORDINATOR = "PartitionedParameterCoordinator"


class ZeroOrderProbe(Observer):
    def install(self) -> None:
        self._noted: set[LeftOrder] = set()
        self.runtime.patch(
            "deepspeed.runtime.zero.partitioned_param_coordinator",
            f"{_COORDINATOR}.trace_prologue",
            self._before_module,
            "Naming the module that a rank skips under ZeRO-3",
        )

    def _before_module(self, call: Callable[..., Any], /, coordinator: Any, module: Any) -> Any:
        order = getattr(coordinator, f"_{_COORDINATOR}__submodule_order", ())
        place = getattr(coordinator, f"_{_COORDINATOR}__step_id", 0)
        departs = place < len(order) and order[place] is not module
        if departs and coordinator.is_complete_trace() and self.runtime.observing:
            note = _departure(list(order[place:]), module)
            if note not in self._noted and len(self._noted) < MOST_NOTES:
                self._noted.add(note)
                self.runtime.emit(note)
        return call(coordinator, module)


def _departure(due: list[Any], module: Any) -> LeftOrder:
    if module not in due:
        return LeftOrder((name_of(module),), skipped=False)
    passed = due[: due.index(module)]
    inner = {part for outer in passed for part in outer.modules() if part is not outer}
    names = {name_of(outer) for outer in passed if outer not in inner}
    return LeftOrder(tuple(sorted(names)), skipped=True)
