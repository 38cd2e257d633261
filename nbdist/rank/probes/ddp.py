"""Notes what DDP's own errors leave out: the names of parameters, and how the models differ."""

import contextlib
import re
import sys
import weakref
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

from nbdist.common.weight_names import plain_name
from nbdist.protocol.evidence import (
    ErrorNote,
    Framework,
    GradientsMissing,
    MarkedTwice,
    WrappedModel,
)
from nbdist.protocol.files import BufferOverwritten
from nbdist.protocol.records import Collective, Frame
from nbdist.rank.core.hooks import StageObjects
from nbdist.rank.core.patching import arguments_of
from nbdist.rank.introspect.backends import C10D
from nbdist.rank.introspect.frames import describe, outwards, user_frame, users_line
from nbdist.rank.introspect.syntax import depends_on_rank
from nbdist.rank.introspect.tensors import unobserved
from nbdist.rank.probes.error_context import (
    ErrorContext,
    Probe,
    framework_of,
    tensor_facts,
)

_WRAPPERS = {
    "DDP": ("torch.nn.parallel.distributed", "DistributedDataParallel"),
    "FSDP": ("torch.distributed.fsdp.fully_sharded_data_parallel", "FullyShardedDataParallel"),
}
_UNREDUCED = re.compile(r"which did not receive grad for rank \d+: (.*)")
_TWICE = re.compile(r"Parameter at index (\d+)")
_MODIFIED = re.compile(r"inplace operation: \[\S+ \[([\d, ]*)\]\] is at version (\d+)")
_NONE_MISSING = GradientsMissing(())

Parts = list[tuple[str, Any]]  # parameters and buffers, with their names


class Replica(NamedTuple):
    names: list[str]  # in the order in which the reducer numbers them
    framework: Framework


class DdpProbe(Probe):
    def install(self) -> None:
        self._replicas: weakref.WeakKeyDictionary[Any, Replica] = weakref.WeakKeyDictionary()
        self._missing = self._noted = _NONE_MISSING
        self._branch: Frame | None = None
        self._wrapping = False
        self._broadcasts: Counter[object] = Counter()  # by DDP, in its forwards
        self._registration: Any = None
        feature = "Comparing the ranks' models"
        self.runtime.imports.when_imported("torch", self._watch_building, feature)
        for wrapper, (module, name) in _WRAPPERS.items():
            self.runtime.patch(module, f"{name}.__init__", self._around(wrapper), feature)

    def _watch_building(self, torch: ModuleType) -> None:
        register = torch.nn.modules.module.register_module_parameter_registration_hook
        self._registration = register(self._parameter_made)

    def _parameter_made(self, *_: Any) -> None:
        """Of two ranks whose models differ, the one that took a branch of its own is at fault."""
        frame = None
        if self._branch is None:
            frame = user_frame(sys._getframe())
        while frame and not depends_on_rank(frame.f_code.co_filename, frame.f_lineno):
            frame = user_frame(frame.f_back)
        self._branch = self._branch or describe(frame)

    def stage_began(self, stage: str) -> None:
        if stage in ("distribute", "first_forward") and self._registration is not None:
            self._registration.remove()

    def _around(self, wrapper: str) -> Callable[..., Any]:
        def construct(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if not self.runtime.observing or self._wrapping:
                return call(*args, **kwargs)
            with contextlib.suppress(Exception):  # the constructor will say what is wrong
                self._note_model(wrapper, arguments_of(call, args, kwargs))
            self._wrapping = True
            try:
                call(*args, **kwargs)
            finally:
                self._wrapping = False
            if wrapper == "DDP":
                names = [name for name, part in _synchronised(args[0].module) if part.requires_grad]
                self._replicas[args[0]] = Replica(names, framework_of(outwards(sys._getframe())))
            return None

        return construct

    def _note_model(self, wrapper: str, given: dict[str, Any]) -> None:
        c10d, mesh = sys.modules[C10D], given.get("device_mesh")
        group = given.get("process_group") or (mesh.get_group() if mesh else c10d.GroupMember.WORLD)
        synced = given.get("broadcast_buffers") is not False and wrapper == "DDP"
        parts = _synchronised(given["module"], buffers=synced)
        whole = [(name, part) for name, part in parts if not hasattr(part, "_fsdp_flattened")]
        self._note_parts(wrapper, tuple(c10d.get_process_group_ranks(group)), whole)

    def stage_ended(self, stage: str, objects: StageObjects) -> None:
        """`fully_shard` calls no collective, and each DTensor knows its mesh and its full shape."""
        sharded = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
        if stage != "distribute" or not isinstance(objects.model, sharded):
            return
        by_mesh = defaultdict(list)
        for name, parameter in objects.model.named_parameters():
            if hasattr(parameter, "device_mesh"):
                by_mesh[parameter.device_mesh].append((name, parameter))
        for mesh, parts in by_mesh.items():
            with unobserved():
                members = tuple(mesh.mesh.flatten().tolist())
            self._note_parts("fully_shard", members, parts)

    def _note_parts(self, wrapper: str, members: tuple[int, ...], parts: Parts) -> None:
        parameter = sys.modules["torch"].nn.Parameter
        tensors = tuple(
            tensor_facts(plain_name(name), part, parameter=isinstance(part, parameter))
            for name, part in parts
        )
        layout = [(t.name, t.shape, t.dtype, t.requires_grad) for t in tensors]
        digest, where = zlib.crc32(repr(layout).encode()), users_line()
        self.runtime.emit(WrappedModel(wrapper, members, digest, tensors, where, self._branch))

    def after_backward(self) -> None:
        """Asking the reducer reads no tensor. It is not safe from inside one of its collectives."""
        self._missing = _NONE_MISSING
        for reference in self._replicas.keyrefs():
            if error := _unfinished(ddp := reference()):
                self._note_unreduced(ddp, self._replicas[ddp], error)

    def _note_unreduced(self, ddp: Any, replica: Replica, error: str) -> None:
        if names := _unreduced(error, replica):
            trainable = {name for name, p in ddp.module.named_parameters() if p.requires_grad}
            where, step = users_line(), self.runtime.stages.step + 1
            frozen = trainable.isdisjoint(names)
            self._missing = GradientsMissing(names, frozen, step, where, replica.framework)

    def _report(self) -> None:
        """Not straight after the backward: a second one may be about to bring the rest."""
        if self._missing.names != self._noted.names:
            self._noted = self._missing
            self.runtime.emit(self._missing)

    def before_step(self, optimizer: Any) -> None:
        self._report()

    def failed(self, error: BaseException) -> None:
        self._report()

    def finished(self) -> None:
        self._report()

    def before_collective(self, call: Collective, tensors: list[Any]) -> None:
        if not self.runtime.stages.in_backward:
            self._report()
            if call.op == "broadcast" and call.origin == "DDP" and not self._wrapping:
                self._broadcasts[call.arguments] += 1

    def examine(self, context: ErrorContext) -> Iterator[ErrorNote]:
        yield from self._marked_twice(context)
        yield from self._overwritten_buffer(context)

    def _overwritten_buffer(self, context: ErrorContext) -> Iterator[BufferOverwritten]:
        """A view of a buffer has another shape, and shares its version."""
        found = _MODIFIED.search(context.message)
        if found is None or max(self._broadcasts.values(), default=0) < 2:
            return  # after one forward, it was the model itself that changed the tensor
        shape, version = [int(size) for size in re.findall(r"\d+", found[1])], int(found[2])
        for ddp, replica in self._replicas.items():
            if not _overwrites_buffers(ddp) or _has_parameter(ddp, shape, version):
                continue
            changed = [(n, b) for n, b in ddp.module.named_buffers() if b._version == version]
            changed.sort(key=lambda named: list(named[1].shape) != shape)
            if changed:
                yield BufferOverwritten(changed[0][0], replica.framework)

    def _marked_twice(self, context: ErrorContext) -> Iterator[MarkedTwice]:
        found = _TWICE.search(context.message)
        if found is None or "marked as ready twice" not in context.message or not self._replicas:
            return
        known, index = list(self._replicas.items()), int(found[1])
        ddp, replica = next((entry for entry in known if _unfinished(entry[0])), known[0])
        parameter_name = None
        if index < len(replica.names):
            parameter_name = replica.names[index]
        yield MarkedTwice(
            parameter_name,
            context.frame_of("/utils/checkpoint.py", "backward") is not None,
            ddp.find_unused_parameters,
            replica.framework,
        )


def _synchronised(module: Any, *, buffers: bool = False) -> Parts:
    ignored = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
    parts = [*module.named_parameters(), *(module.named_buffers() if buffers else ())]
    return [(name, part) for name, part in parts if name not in ignored]


def _overwrites_buffers(ddp: Any) -> bool:
    """Newer versions of torch hide the broadcast from autograd."""
    hidden = "_unsafe_preserve_version_counter" in ddp._sync_buffers.__code__.co_names
    return ddp.broadcast_buffers and not hidden


def _has_parameter(ddp: Any, shape: list[int], version: int) -> bool:
    """If so, it was a step between the forward and the backward that changed the tensor."""
    buffers = any(list(b.shape) == shape and b._version == version for b in ddp.buffers())
    return not buffers and any(list(p.shape) == shape for p in ddp.parameters())


def _unfinished(ddp: Any) -> str:
    """The error that the next forward would raise."""
    try:
        if hasattr(ddp, "reducer"):
            ddp.reducer._check_reducer_finalized()
    except RuntimeError as error:
        return str(error)
    return ""


def _unreduced(error: str, replica: Replica) -> tuple[str, ...]:
    lists = _UNREDUCED.findall(error)  # by name too under TORCH_DISTRIBUTED_DEBUG
    indices = [int(word) for last in lists[-1:] for word in last.split() if word.isdigit()]
    return tuple(replica.names[index] for index in indices if index < len(replica.names))
