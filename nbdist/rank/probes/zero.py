"""Notes where a forward leaves the order of modules by which ZeRO-3 gathers weights ahead."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from nbdist.protocol.routes import ConditionalModules, Guard
from nbdist.protocol.user_code import is_users
from nbdist.protocol.zero import LeftOrder
from nbdist.rank.core.hooks import StageObjects
from nbdist.rank.core.observer import Observer
from nbdist.rank.introspect.guards import guard_of_child
from nbdist.rank.introspect.zero import is_engine, name_of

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

    def stage_ended(self, stage: str, objects: StageObjects) -> None:
        if stage == "distribute" and is_engine(objects.model):
            guards = dict(islice(_conditional_modules(objects.model.module), MOST_NOTES))
            self.runtime.emit(ConditionalModules(guards))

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


def _conditional_modules(model: Any) -> Iterator[tuple[str, Guard]]:
    for prefix, parent in model.named_modules():
        code = getattr(getattr(type(parent), "forward", None), "__code__", None)
        if code is not None and is_users(code.co_filename):
            for name, _ in parent.named_children():
                if guard := guard_of_child(code.co_filename, code.co_firstlineno, name):
                    yield f"{prefix}.{name}".lstrip("."), guard


def _departure(due: list[Any], module: Any) -> LeftOrder:
    if module not in due:
        return LeftOrder((name_of(module),), skipped=False)
    passed = due[: due.index(module)]
    inner = {part for outer in passed for part in outer.modules() if part is not outer}
    names = {name_of(outer) for outer in passed if outer not in inner}
    return LeftOrder(tuple(sorted(names)), skipped=True)
