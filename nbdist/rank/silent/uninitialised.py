"""Finds weights and buffers that the model runs with, though nothing has ever written them.

Fresh memory holds anything, so its first few elements may as well hold a mark. Every way of
initialising overwrites the mark, and copies, casts, broadcasts and shards all carry it along.
"""

import ast
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

from nbdist.common.weight_names import unwrapped
from nbdist.protocol.files import NeverInitialised
from nbdist.protocol.records import Frame
from nbdist.protocol.user_code import is_users
from nbdist.rank.core.hooks import StageObjects
from nbdist.rank.core.observer import Observer
from nbdist.rank.introspect.frames import outwards, users_line
from nbdist.rank.introspect.shards import flat_parameter_of
from nbdist.rank.introspect.syntax import around
from nbdist.rank.introspect.tensors import plain, unobserved
from nbdist.rank.silent.async_reader import AsyncReader

FEATURE = "Finding memory that was never initialised"
MARK = 173 * 2.0**-24  # next to 0, and exact in float16 and bfloat16
MARKED = 4  # elements
NAMES_SHOWN = 4

_MATERIALISES = "_move_missing_keys_from_meta_to_device"  # in transformers 5


class Allocation(NamedTuple):
    allocator: str
    where: Frame | None


class Start(NamedTuple):
    """The first elements of one of a model's tensors."""

    name: str
    elements: Any
    is_buffer: bool
    allocation: Allocation


class UninitialisedWatch(Observer):
    def install(self) -> None:
        self._allocations: weakref.WeakKeyDictionary[Any, Allocation] = weakref.WeakKeyDictionary()
        self._last: Allocation | None = None
        self._due = False
        self._models: weakref.WeakSet[Any] = weakref.WeakSet()
        self._reported: set[Allocation] = set()
        self._reader = AsyncReader()
        self._registration: Any = None
        to_empty = functools.partial(self._allocate, "to_empty()")
        self.runtime.patch("torch.nn.modules.module", "Module.to_empty", to_empty, FEATURE)
        self.runtime.imports.when_imported("torch", self._watch_parameters, FEATURE)
        self.runtime.imports.when_imported("transformers.modeling_utils", self._watch_hub, FEATURE)

    def _watch_parameters(self, torch: ModuleType) -> None:
        register = torch.nn.modules.module.register_module_parameter_registration_hook
        self._registration = register(self._parameter_made)

    def _watch_hub(self, modeling: ModuleType) -> None:
        if hasattr(modeling.PreTrainedModel, _MATERIALISES):
            allocate = functools.partial(self._allocate, "from_pretrained()")
            self.runtime.patch(
                modeling.__name__, f"PreTrainedModel.{_MATERIALISES}", allocate, FEATURE
            )

    def _allocate(
        self, allocator: str, call: Callable[..., Any], /, module: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not self.runtime.observing:
            return call(module, *args, **kwargs)
        with _marking_mode()():
            result = call(module, *args, **kwargs)
        self._note(module.modules(), allocator)
        return result

    def _parameter_made(self, module: Any, _name: str, parameter: Any) -> None:
        frames = outwards(sys._getframe())
        frame = next((f for f in frames if not f.f_code.co_filename.endswith("/module.py")), None)
        if frame is None or not is_users(frame.f_code.co_filename) or not self.runtime.observing:
            return
        allocator = _empty_parameter_at(frame.f_code.co_filename, frame.f_lineno)
        if allocator in frame.f_code.co_names:  # or the file has been edited since
            _mark(parameter)
            self._note([module], f"torch.{allocator}()")

    def _note(self, modules: Any, allocator: str) -> None:
        self._last = Allocation(allocator, users_line())
        self._allocations.update(dict.fromkeys(modules, self._last))
        self._due = True

    def stage_ended(self, stage: str, objects: StageObjects) -> None:
        if stage == "distribute" and self._last is not None:
            self._due = True

    def before_forward(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._models.add(module)
        if self._registration is not None:
            self._registration.remove()

    def before_backward(self, tensors: Any) -> None:
        """Not before the forward, in which some layers initialise themselves."""
        if self._due:
            self._look()
        if self._reader.behind:
            self._reader.poll()

    def failed(self, error: BaseException) -> None:
        if self._due and self._models and self.runtime.plan.device == "cpu":
            self._look()

    def finished(self) -> None:
        if self._due and self._models:
            self._look()
        self._reader.drain()

    def _look(self) -> None:
        self._due = False
        with unobserved():
            found = (s for m in (*self._models, *self.runtime.wrappers) for s in self._starts(m))
            starts = list({start.elements.data_ptr(): start for start in found}.values())
            flags = [(start.elements == MARK).all() for start in starts]
            described = [start._replace(elements=None) for start in starts]
            position = self.runtime.stages.position()
            self._reader.take(flags, functools.partial(self._report, described, position))

    def _starts(self, model: Any) -> Iterator[Start]:
        assert self._last is not None
        for path, module in model.named_modules():
            allocation = self._allocations.get(module, self._last)
            for name, tensor, is_buffer in _own_tensors(module):
                if (elements := _first_elements(tensor)) is not None:
                    name = unwrapped(f"{path}.{name}".lstrip("."))
                    yield Start(name, elements, is_buffer, allocation)

    def _report(self, starts: list[Start], position: str, flags: list[bool]) -> None:
        marked = [start for start, flag in zip(starts, flags, strict=True) if flag]
        if not marked or marked[0].allocation in self._reported:
            return
        self._reported.add(marked[0].allocation)
        names = tuple(start.name for start in marked[:NAMES_SHOWN])
        only_buffers = all(start.is_buffer for start in marked)
        allocator, where = marked[0].allocation
        note = NeverInitialised(names, len(marked), only_buffers, allocator, where, position)
        self.runtime.emit(note)


def _own_tensors(module: Any) -> Iterator[tuple[str, Any, bool]]:
    if (flat := flat_parameter_of(module)) is not None:
        for name, place in zip(flat._fqns, flat._shard_param_infos, strict=True):
            if place.in_shard and place.intra_param_start_idx == 0:
                yield (
                    name,
                    flat._local_shard[place.offset_in_shard :][: place.numel_in_shard],
                    False,
                )
    for name, parameter in module.named_parameters(recurse=False):
        if not hasattr(parameter, "_fsdp_flattened"):
            yield name, parameter, False
    for name, buffer in module.named_buffers(recurse=False):
        yield name, buffer, True


def _first_elements(tensor: Any) -> Any:
    if sys.modules["torch"].nn.parameter.is_lazy(tensor):
        return None
    own = plain(tensor)
    if own is None or not own.is_floating_point() or own.element_size() < 2:
        return None
    if 0 in own.stride():
        return None
    return own.as_strided((min(MARKED, own.numel()),), (1,))


def _mark(tensor: Any) -> None:
    with unobserved():
        if (elements := _first_elements(tensor)) is not None:
            elements.data.fill_(MARK)


@functools.cache
def _marking_mode() -> Any:
    torch = sys.modules["torch"]

    class MarkEmpty(torch.overrides.TorchFunctionMode):  # type: ignore[name-defined]
        def __torch_function__(
            self, function: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            result = function(*args, **(kwargs or {}))
            if function in (torch.empty, torch.empty_like):
                _mark(result)
            return result

    return MarkEmpty


@functools.lru_cache(maxsize=1024)
def _empty_parameter_at(file: str, line: int) -> str | None:
    """The allocator, if the line's statement is no more than `x = Parameter(torch.empty(...))`."""
    match [statement for statement in around(file, line) if not hasattr(statement, "body")]:
        case [ast.Assign(value=value) | ast.AnnAssign(value=value)]:
            pass
        case [ast.Expr(ast.Call(ast.Attribute(attr="register_parameter"), [_, value]))]:
            pass
        case _:
            return None
    match value:
        case ast.Call(wrap, [ast.Call(ast.Attribute(ast.Name("torch"), allocator), sizes), *_]):
            takes_sizes = allocator in ("Tensor", "FloatTensor") and len(sizes) > 1
            empty = takes_sizes or allocator in ("empty", "empty_like")
            if empty and ast.unparse(wrap).endswith("Parameter"):
                return allocator
    return None
