"""The moments at which the parts of a rank are called, and the questions that they answer."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from nbdist.protocol.records import Collective, RankMemory

Method = TypeVar("Method", bound=Callable[..., Any])

_KEPT = ("model", "optimizer")


@dataclass
class StageObjects:
    """What the stages have handled so far. Cells see it as `_stage`."""

    name: str | None = None
    model: Any = None
    optimizer: Any = None
    inputs: Any = None  # of the first forward, kept only while paused there
    output: Any = None

    @contextlib.contextmanager
    def letting_go(self) -> Iterator[None]:
        """While the script makes room: a model that only we still hold must not take any."""
        refs = {n: weakref.ref(v) for n, v in vars(self).items() if n in _KEPT and v is not None}
        self.model = self.optimizer = None
        try:
            yield
        finally:
            for name, ref in refs.items():
                if getattr(self, name) is None:
                    setattr(self, name, ref())

    def __repr__(self) -> str:
        shown = {key: type(value).__name__ for key, value in vars(self).items() if key != "name"}
        parts = ", ".join(f"{key}={kind}" for key, kind in shown.items() if kind != "NoneType")
        return f"<stage {self.name}: {parts}>"


def question(method: Method) -> Method:
    """Let the kernel call an observer's method by name, through `ClusterCore.ask`.

    It runs on the script's thread if that is paused, failed or finished, and on a thread of its
    own otherwise. Its arguments and its result are plain data or msgspec structs.
    """
    method.answers = "in place"  # type: ignore[attr-defined]
    return method


def side_question(method: Method) -> Method:
    """A `question` that always gets a thread of its own, and stays off the GPU."""
    method.answers = "aside"  # type: ignore[attr-defined]
    return method


def order(method: Method) -> Method:
    """Let the kernel call it with `Order`. It runs on the agent's thread, and later ones wait."""
    method.answers = "at once"  # type: ignore[attr-defined]
    return method


class Hooks:
    """Override what you need. No method is called during a cell, or in a forked child.

    An observer that raises is switched off with a notice, and the script runs on.
    """

    def install(self) -> None:
        """Hook libraries through `runtime.patch` and `runtime.imports`.

        This may run in the template of warm ranks, where `runtime.plan` is not yet known.
        """

    def start(self) -> None:
        """The plan is known, and the script is about to run. torch may not be imported yet."""

    def code_loaded(self) -> None:
        """A notebook's function has been unpickled, and is about to be called."""

    def stage_began(self, stage: str) -> None: ...

    def stage_ended(self, stage: str, objects: StageObjects) -> None: ...

    def stage_amended(self, stage: str) -> None:
        """The last stage's statement has gone on after its call."""

    def before_forward(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """The first forward only."""

    def file_read(self, path: str) -> None:
        """The script, or a library, is about to read this file. On any thread."""

    def batch_drawn(self, rows: Sequence[int] | None) -> None:
        """A DataLoader hands the script a batch, with these indices into its dataset."""

    def before_backward(self, tensors: Any) -> None: ...

    def after_backward(self) -> None: ...

    def before_step(self, optimizer: Any) -> None: ...

    def after_step(self, optimizer: Any) -> None:
        """`runtime.stages.step` already counts this step."""

    def before_save(self, whole: bool) -> None:
        """Without `whole`, the call may be only one of several that make a checkpoint."""

    def loader_ran_out(self) -> None: ...

    def before_collective(self, call: Collective, tensors: list[Any]) -> None:
        """Any collective, DDP's and FSDP's too. On CUDA this may be one of autograd's threads."""

    def collective_enqueued(self) -> None:
        """The NCCL call that `before_collective` told of is now queued on the GPU."""

    def group_joined(self) -> None:
        """An attached process has made a group, or first used one that it made before."""

    def stopping(self) -> None:
        """The script has paused, failed or finished. The kernel is told next."""

    def resumed(self) -> None:
        """The script goes on after a pause."""

    def free_to_trace(self) -> None:
        """On the script's thread, after `pauses.nudge()`: it may set its trace function."""

    def beating(self) -> None:
        """On the agent's thread, a few times a second while the script runs."""

    def reporting(self) -> None:
        """The rank's status is about to be sent, from any thread. Use `link.send`, not `emit`."""

    def failed(self, error: BaseException) -> None:
        """The script raised. Notes emitted here reach the kernel before the failure does."""

    def finished(self) -> None: ...

    def amend_memory(self, memory: RankMemory) -> RankMemory:
        """Add to the memory in each status. Called on any thread, during cells too."""
        return memory
