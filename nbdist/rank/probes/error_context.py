"""An exception's frames, and the modules and tensors in them."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from types import FrameType
from typing import Any

from nbdist.common.weight_names import plain_name
from nbdist.protocol.evidence import ErrorNote, Framework, TensorFacts
from nbdist.protocol.user_code import is_users
from nbdist.rank.core.observer import Observer
from nbdist.rank.core.runtime import Runtime
from nbdist.rank.introspect.frames import describe_error, raised_in
from nbdist.rank.introspect.tensors import is_tensor, local, short_dtype
from nbdist.rank.probes.device_asserts import DeviceAsserts
from nbdist.rank.probes.source import is_module, named_on_line, variables


class Probe(Observer):
    """An observer that remembers something which it needs in order to examine an error."""

    def examine(self, context: "ErrorContext") -> Iterable[ErrorNote]:
        return ()


class ErrorContext:
    def __init__(self, runtime: Runtime, error: BaseException) -> None:
        self.runtime, self.error = runtime, error
        self.record = describe_error(error)
        self.message = self.record.message
        self.frames = raised_in(error)  # outermost first
        self.user_frames = [e for e in self.frames if is_users(e[0].f_code.co_filename)]

    def frame_of(self, file: str, *functions: str) -> FrameType | None:
        """The innermost frame of one of these functions."""
        for frame, _ in reversed(self.frames):
            if file in frame.f_code.co_filename and frame.f_code.co_name in functions:
                return frame
        return None

    @cached_property
    def running(self) -> list[Any]:
        """The modules whose methods were running, outermost first."""
        owners = (variables(frame).get("self") for frame, _ in self.frames)
        return [owner for owner in owners if is_module(owner)]

    @cached_property
    def named(self) -> dict[str, Any]:
        """What the line that raised names, and then what the user's innermost line does."""
        found: dict[str, Any] = {}
        for frame, line in (*self.frames[-1:], *self.user_frames[-1:]):
            found |= {k: v for k, v in named_on_line(frame, line).items() if k not in found}
        return found

    def in_reach(self) -> Iterator[Any]:
        """The values of the user's variables."""
        for frame, _ in reversed(self.user_frames):
            yield from list(variables(frame).values())

    @cached_property
    def model(self) -> Any:
        """The model that the error is most likely about, or None."""
        for wrapper in ("/parallel/distributed.py", "/fully_sharded_data_parallel.py"):
            if constructor := self.frame_of(wrapper, "__init__"):
                return variables(constructor).get("module")
        known = [*self.running, self.runtime.stages.objects.model]
        part = next((module for module in known if is_module(module) and _size(module)), None)
        candidates: list[Any] = [module for module in (part, *self.in_reach()) if is_module(module)]
        wholes = [whole for whole in candidates if part is None or part in whole.modules()]
        return max(wholes, key=lambda whole: (_size(whole), whole is not part), default=None)

    @cached_property
    def _names(self) -> dict[int, str]:
        names: dict[int, str] = {}
        for root in (self.model, *self.running[:1]):
            if root is not None:
                for name, part in (*root.named_modules(), *root.named_parameters()):
                    names.setdefault(id(part), plain_name(name))
        return names

    def name_of(self, part: object, default: str = "") -> str:
        return self._names.get(id(part)) or default

    def title_of(self, module: Any) -> str:
        """Write `layers.0.fc (Linear)`."""
        name, kind = self.name_of(module), type(module).__name__
        if name:
            return f"`{name}` ({kind})"
        return kind

    @cached_property
    def gpu_answers(self) -> bool:
        """False after a sticky error, and behind a collective that may never complete."""
        try:
            return self.runtime.device.settle(0.2)
        except RuntimeError:
            return False

    def values(self, tensor: Any) -> Any:
        """The tensor's own values, or None where reading them would block or crash."""
        plain = local(tensor)
        if plain.is_meta or plain.is_sparse or not plain.numel() or not is_tensor(plain):
            return None
        if type(plain).__name__ != "Tensor" or not plain.untyped_storage().size():
            return None
        if plain.is_cpu or self.gpu_answers:
            return plain
        keepers = (probe for probe in self.runtime.observers if isinstance(probe, DeviceAsserts))
        return next((keeper.copy_of(plain) for keeper in keepers), None)


def tensor_facts(name: str, tensor: Any, *, parameter: bool, **more: Any) -> TensorFacts:
    shape, device = tuple(map(int, tensor.shape)), str(tensor.device)
    dtype, trains = short_dtype(tensor), tensor.requires_grad
    return TensorFacts(name, shape, dtype, device, parameter, trains, **more)


def framework_of(frames: Iterable[FrameType]) -> Framework:
    files = [frame.f_code.co_filename for frame in frames]
    if any(file.endswith("/transformers/trainer.py") for file in files):
        return "trainer"
    if any("/accelerate/accelerator.py" in file for file in files):
        return "accelerate"
    return "torch"


def _size(module: Any) -> int:
    return sum(1 for _ in module.parameters())
