"""Finds parameters that begin to get gradients during the run, and that no optimizer holds."""

from nbdist.common.weight_names import plain_name
from nbdist.protocol.steps import LeftOut
from nbdist.rank.core.runtime import Runtime
from nbdist.rank.silent import FirstStepsWatch
from nbdist.rank.silent.tensor_refs import TensorRef
from nbdist.rank.silent.trained_parameters import NAMED, Entry
from nbdist.rank.steps.held import Held, models_of

FIRST_LOOK = 2  # so that an optimizer made for one step costs nothing
SHORTEST_GAP = 4  # steps between two walks through the model
TENSORS_PER_STEP = 4  # a larger model is walked through more rarely
FEWEST_GRADIENTS = 4  # a single backward may only have been a measurement


class LeftOutWatch:
    """For the newest optimizer. What was trainable at its start is checked in the first steps."""

    def __init__(self, runtime: Runtime, held: Held) -> None:
        self.found: LeftOut | None = None
        self._runtime, self._held = runtime, held
        self._steps = 0
        self._next_look: int | None = FIRST_LOOK
        self._known: dict[int, TensorRef] = {}  # by the parameter's id
        self._suspects: list[Entry] = []

    def before_step(self) -> None:
        self._steps += 1
        if self._suspects and self.found is None:
            self._follow_suspects()
        if self._steps == self._next_look and self.found is None:
            self._look()

    def _look(self) -> None:
        models = [model for model in models_of(self._runtime) if model.training]
        named = [pair for model in models for pair in model.named_parameters()]
        trainable = {id(p): (name, p) for name, p in named if p.requires_grad}
        self._next_look = self._steps + max(SHORTEST_GAP, len(named) // TENSORS_PER_STEP)
        if self._steps == FIRST_LOOK:
            self._known = {key: TensorRef(p) for key, (_, p) in trainable.items()}
            if not all(id(ref()) in trainable for ref in self._held.trainable):
                self._next_look = None  # it may step master weights, and copy them back
            return
        new = [
            (name, p)
            for key, (name, p) in trainable.items()
            if p.grad is not None and (key not in self._known or self._known[key]() is not p)
        ]
        if not new:
            return
        self._known |= {id(p): TensorRef(p) for _, p in new}
        held = self._runtime.feature(FirstStepsWatch).held_by_any_optimizer()
        suspects = [
            Entry(plain_name(name), TensorRef(p), tuple(p.shape), False, 0, True)
            for name, p in new
            if id(p) not in held
        ]
        self._suspects = suspects or self._suspects

    def _follow_suspects(self) -> None:
        first = self._suspects[0]
        gradient = getattr(first.tensor(), "grad", None)
        if gradient is not None:
            first.note_gradient(gradient)
        if first.steps_with_news >= FEWEST_GRADIENTS:
            names = tuple(entry.name for entry in self._suspects[:NAMED])
            self.found = LeftOut(self._runtime.stages.step + 1, len(self._suspects), names)
