"""Notes a save that holds only this rank's part of some tensors, or none of their data."""

import functools
import os
import re
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from nbdist.common.weight_names import series_of, unwrapped
from nbdist.protocol.files import ShardsSaved
from nbdist.rank.core.observer import Observer
from nbdist.rank.core.patching import arguments_of
from nbdist.rank.core.tensor_files import WRITERS
from nbdist.rank.files.callers import Caller, caller_of, is_guarded
from nbdist.rank.introspect import zero
from nbdist.rank.introspect.frames import describe, outwards
from nbdist.rank.introspect.shards import ShardedParameter, parts_of, sharded_parameters
from nbdist.rank.introspect.tensors import has_data

FEATURE = "Checking what is saved"
DEEPEST, LONGEST_LIST = 6, 10_000
MOST_CHECKS = 8  # of the saves that one line makes to one series of files

_NAMES_WEIGHTS = re.compile(r"model|adapter|weight|lora|ckpt|checkpoint|\.safetensors$")
_HOLD_WEIGHTS = ("model", "state_dict", "model_state_dict", "weights")
_ZERO_PARTITIONS = ("single_partition_of_fp32_groups", "fp32_flat_groups")


class Part(NamedTuple):
    """An entry of the file that is not whole."""

    example: str
    scheme: str = ""
    parts: int = 1
    of_optimizer: bool = False


class SaveWatch(Observer):
    def install(self) -> None:
        self._checks: dict[object, int] = defaultdict(int)
        self._stages: weakref.WeakSet[Any] = weakref.WeakSet()  # of a pipeline
        pipeline = "torch.distributed.pipelining.stage"
        self.runtime.patch(pipeline, "_PipelineStageBase.__init__", self._make_stage, FEATURE)
        for module, name, argument in WRITERS:
            self.runtime.patch(module, name, functools.partial(self._save, argument), FEATURE)

    def _make_stage(self, call: Callable[..., Any], /, stage: Any, *args: Any, **kw: Any) -> None:
        call(stage, *args, **kw)
        self._stages.add(stage)

    def _save(self, argument: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return call(*args, **kwargs)
        finally:  # safetensors refuses some shards, in words that do not say so
            if self.runtime.observing:
                self._check_safely(argument, call, args, kwargs)

    def _check_safely(self, argument: str, call: Any, args: Any, kwargs: Any) -> None:
        given = arguments_of(call, args, kwargs)
        file = given.get(argument)
        if not isinstance(file, str | os.PathLike):
            file = getattr(file, "name", None)
        caller = caller_of(sys._getframe())
        if caller is None or not isinstance(file, str | os.PathLike):
            return
        try:
            self._check(next(iter(given.values())), os.path.abspath(file), caller)  # noqa: PTH100
        except Exception as error:  # the objects are the user's, and may be anything
            self.runtime.switch_off(FEATURE, error)

    def _check(self, saved: Any, path: str, caller: Caller) -> None:
        where, file_name = describe(caller.frame), path.rpartition("/")[2]
        site = (where, series_of(file_name))
        if self._checks[site] >= MOST_CHECKS:
            return
        self._checks[site] += 1
        tensors = list(_tensors_in(saved, ""))
        shards = _LiveShards([*self.runtime.wrappers], self.runtime.stages.objects)
        found = [part for name, tensor in tensors if (part := shards.part_of(name, tensor))]
        found = found or _only_own_stages(list(self._stages), tensors)
        has_model = self.runtime.wrappers or self.runtime.stages.objects.model is not None
        if not found and has_model and _holds_no_weights(saved, file_name):
            found = [Part("Its state dict has no entries")]
        if not found:
            return
        self._checks[site] = MOST_CHECKS
        first, stages = min(found, key=lambda part: part.of_optimizer), self.runtime.stages
        note = ShardsSaved(
            path,
            where,
            stages.position(),
            stages.step,
            first.scheme,
            first.parts,
            first.example,
            len(found),
            len(tensors),
            first.of_optimizer,
            caller.direct,
            is_guarded(caller.frame),
        )
        self.runtime.emit(note)


class _LiveShards:
    """A copy of a shard is a plain tensor. It is known by its name and its shape."""

    def __init__(self, wrappers: list[Any], objects: Any) -> None:
        roots = {id(r): r for r in (*wrappers, objects.model) if hasattr(r, "named_modules")}
        inner = {id(part) for root in roots.values() for part in root.modules() if part is not root}
        weights = [w for key in roots.keys() - inner for w in sharded_parameters(roots[key])]
        self._by_ending: dict[str, list[ShardedParameter]] = defaultdict(list)
        for weight in weights:
            for shape in {weight.shape, weight.held}:
                self._by_ending[_ending(weight.name, shape)].append(weight)
        flattened = (w for w in weights if w.scheme == "FSDP" and w.held != w.shape)
        self._flat_shards = {weight.held: weight.parts for weight in flattened}
        state = getattr(objects.optimizer, "state", None)
        self._optimizer_state = {id(tensor) for _, tensor in _tensors_in(state, "")}

    def part_of(self, name: str, tensor: Any) -> Part | None:
        if (parts := parts_of(tensor)) > 1:
            example = f"`{name}` is a {type(tensor).__name__} with 1 of its {parts} shards"
            scheme = "DTensor" if hasattr(tensor, "placements") else "FSDP"
            return Part(example, scheme, parts, of_optimizer="state." in name)
        if type(tensor).__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__:
            return None
        if any(key in name for key in _ZERO_PARTITIONS):
            parts = sys.modules["torch"].distributed.get_world_size()
            return Part(f"`{name}` is this rank's partition", "ZeRO", min(parts, 2), True)
        shape = tuple(tensor.shape)
        if weight := self._shard_called(name, shape):
            example = f"`{name}` has the shape {list(shape)}, and {list(weight.shape)} in full"
            return Part(example, weight.scheme, weight.parts)
        if id(tensor) in self._optimizer_state and shape in self._flat_shards:
            example = f"`{name}` is the optimizer's state for this rank's shard"
            return Part(example, "FSDP", self._flat_shards[shape], of_optimizer=True)
        if not has_data(tensor):
            return Part(f"`{name}` has the shape {list(shape)}, and no data")
        return None

    def _shard_called(self, name: str, shape: tuple[int, ...]) -> ShardedParameter | None:
        """One layer's shard may have the shape of another layer's whole."""
        shard = None
        for weight in self._by_ending.get(_ending(name, shape), ()):
            if _may_be_one(name, weight.name):
                if weight.shape == shape:
                    return None
                shard = shard or weight
        return shard


def _only_own_stages(stages: list[Any], saved: list[tuple[str, Any]]) -> list[Part]:
    """The weights of a pipeline's other stages would make the file's list longer."""
    modules = [stage.submod for stage in stages if stage.group_size > 1]
    own = [named for m in modules for named in m.named_parameters(remove_duplicate=False)]
    buffers = sum(1 for module in modules for _ in module.buffers())
    weights = [(name, t) for name, t in saved if "state." not in name and t.is_floating_point()]
    endings = {_ending(name, tuple(tensor.shape)) for name, tensor in weights}
    all_there = all(_ending(name, tuple(tensor.shape)) in endings for name, tensor in own)
    if not own or not all_there or not len(own) <= len(weights) <= len(own) + buffers:
        return []
    part = Part("It has only this rank's stage", "The pipeline", stages[0].group_size)
    return [part] * len(weights)


def _ending(name: str, shape: tuple[int, ...]) -> str:
    return f"{name.rpartition('.')[2]}{shape}"


def _may_be_one(saved: str, live: str) -> bool:
    """A file may nest a name deeper, or hold only a part of the model."""
    pairs = zip(
        *(reversed(unwrapped(name).split(".")[-2:]) for name in (saved, live)), strict=False
    )
    return all(one == other for one, other in pairs)


def _tensors_in(value: Any, name: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    torch = sys.modules["torch"]
    if isinstance(value, torch.Tensor):
        yield name, value
        return
    entries: Any = ()
    if isinstance(value, torch.nn.Module):
        entries = value.named_parameters()
    elif isinstance(value, dict):
        entries = value.items()
    elif isinstance(value, list | tuple) and len(value) <= LONGEST_LIST:
        entries = enumerate(value)
    for key, entry in entries if depth < DEEPEST else ():
        label = key if isinstance(key, str | int) else ""
        yield from _tensors_in(entry, f"{name}.{label}".lstrip("."), depth + 1)


def _holds_no_weights(saved: Any, file_name: str) -> bool:
    if not isinstance(saved, Mapping):
        return False
    if saved:
        return any(isinstance(saved.get(k), Mapping) and not saved[k] for k in _HOLD_WEIGHTS)
    return bool(_NAMES_WEIGHTS.search(file_name)) and not _is_trainers_placeholder()


def _is_trainers_placeholder() -> bool:
    """Under ZeRO-3 it may save an empty file, delete that, and save DeepSpeed's checkpoint."""
    saves = (f for f in outwards(sys._getframe()) if f.f_code.co_name == "save_model")
    return any(zero.is_engine(getattr(f.f_locals.get("self"), "deepspeed", None)) for f in saves)
