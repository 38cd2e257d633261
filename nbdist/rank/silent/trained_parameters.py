"""The parameters that a script trains, and its optimizers. None of them is kept alive."""

import sys
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from nbdist.common.weight_names import plain_name
from nbdist.protocol.records import Frame
from nbdist.protocol.silent import UnupdatedParameters
from nbdist.rank.introspect.tensors import is_sharded
from nbdist.rank.introspect.zero import is_deepspeed_optimizer, parameters_of
from nbdist.rank.silent.tensor_refs import TensorRef

NAMED = 4
MAX_NODES = 100_000


@dataclass(eq=False)
class Entry:
    name: str
    tensor: TensorRef
    shape: tuple[int, ...]
    sharded: bool
    model: int  # the id of its outermost module, or 0
    meant_to_learn: bool  # False for a teacher that merely was not frozen
    had_gradient: bool = False
    steps_with_news: int = 0  # steps at which its gradient was not that of the step before
    gradient_seen: tuple[TensorRef, int] | None = None  # with its version
    moved: bool = False
    unreadable: bool = False  # at the last reading, so it may have moved unseen
    exchanged: bool = False  # its value was averaged with another rank's, or sent to one
    reduced: bool = False  # its gradient was given to a collective by hand
    optimizers: set["OptimizerRecord"] = field(default_factory=set)

    @property
    def is_scratch(self) -> bool:
        """Fitted on the side by one rank, as in the inner loop of meta-learning."""
        return bool(self.optimizers) and all(
            h.temporary and not h.averaged for h in self.optimizers
        )

    def note_gradient(self, gradient: Any) -> None:
        seen, version = self.gradient_seen, gradient._version
        if seen is None or seen[0]() is not gradient or seen[1] != version:
            self.steps_with_news += 1
            self.gradient_seen = TensorRef(gradient), version


@dataclass(eq=False)
class OptimizerRecord:
    """What is known of one optimizer."""

    made_at: Frame | None
    stages_before: int
    earlier: frozenset[Entry]  # had gradients before it was made, perhaps in another experiment
    temporary: bool  # made after the first step, or dropped among the first steps
    stepped: bool = False
    averaged: bool = False  # gradients were exchanged for one of its steps
    had_gradients: bool = False  # at some step
    holds_strays: bool = False  # parameters that are in no model and get no gradient
    holds_copies: bool = False  # in no model either, but with gradients: master weights, perhaps
    settings: str | None = None


class TrainedParameters:
    def __init__(self) -> None:
        self.entries: list[Entry] = []  # only ever appended to, so readings line up
        self.optimizers: weakref.WeakKeyDictionary[Any, OptimizerRecord] = (
            weakref.WeakKeyDictionary()
        )
        self.input_shapes: set[tuple[int, ...]] = set()  # of those that require a gradient
        self._models: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
        self._by_id: dict[int, Entry] = {}
        self._names: set[str] = set()

    def add_model(self, module: Any) -> None:
        self._models[module] = None

    def find(self, tensor: Any) -> Entry | None:
        entry = self._by_id.get(id(tensor))
        if entry is not None and entry.tensor() is tensor:
            return entry
        return None

    def alive(self) -> Iterator[tuple[Entry, Any]]:
        pairs = ((entry, entry.tensor()) for entry in self.entries)
        return ((entry, tensor) for entry, tensor in pairs if tensor is not None)

    def refresh(self) -> None:
        """Call outside forward and backward, during which FSDP swaps a module's parameters."""
        for model in list(self._models):
            for name, parameter in model.named_parameters():
                if parameter.requires_grad and self.find(parameter) is None:
                    if "." in name:
                        path = plain_name(name)
                    else:
                        path = f"{type(model).__name__}.{name}"
                    self._enter(path, parameter, id(model), model.training)
        self.note_optimizers()
        for entry, tensor in self.alive():
            entry.had_gradient |= tensor.grad is not None

    def note_optimizers(self) -> None:
        for optimizer, held in list(self.optimizers.items()):
            for entry in filter(None, map(self.find, parameters_of(optimizer))):
                entry.optimizers.add(held)

    def add_loose(self, tensors: Iterable[Any]) -> None:
        """Trained tensors that belong to no module that was seen to run."""
        for tensor in tensors:
            if self.find(tensor) is None:
                declared = isinstance(tensor, sys.modules["torch"].nn.Parameter)
                self._enter(f"a {list(tensor.shape) or 'scalar'} tensor", tensor, 0, declared)

    def note_step(self, optimizer: Any, held: OptimizerRecord) -> None:
        parameters = parameters_of(optimizer)
        known = ((p, self.find(p)) for p in parameters if p.requires_grad)
        outside = [p for p, entry in known if entry is None or not entry.model]
        held.holds_strays = any(parameter.grad is None for parameter in outside)
        held.holds_copies = any(parameter.grad is not None for parameter in outside)
        held.had_gradients |= any(parameter.grad is not None for parameter in parameters)
        held.had_gradients |= is_deepspeed_optimizer(optimizer)  # it takes them off the parameters
        self.add_loose(parameter for parameter in outside if parameter.grad is not None)
        self.note_optimizers()
        known_optimizers = {other for entry in self.entries for other in entry.optimizers}
        for dropped in known_optimizers.difference(self.optimizers.values()):
            dropped.temporary = True
        for entry, tensor in self.alive():
            if not entry.optimizers and tensor.grad is not None:
                entry.note_gradient(tensor.grad)

    def _enter(self, name: str, tensor: Any, model: int, meant_to_learn: bool) -> None:
        if name in self._names:
            name = f"{name} (#{len(self.entries) + 1})"
        shape, sharded = tuple(tensor.shape), is_sharded(tensor)
        entry = Entry(name, TensorRef(tensor), shape, sharded, model, meant_to_learn)
        self._names.add(name)
        self._by_id[id(tensor)] = entry
        self.entries.append(entry)

    def is_input(self, entry: Entry) -> bool:
        """As in an adversarial attack. By its shape, since each batch may get a new one."""
        return not entry.model and entry.shape in self.input_shapes

    def trains_only_inputs(self) -> bool:
        trained = [entry for entry in self.entries if entry.optimizers or entry.moved]
        return bool(trained) and all(map(self.is_input, trained))

    def neglect(self, steps: int, ended: bool, stages: list[str]) -> UnupdatedParameters | None:
        learning = [entry for entry in self.entries if entry.had_gradient]
        still = [entry for entry in learning if not (entry.moved or entry.unreadable)]
        found = self._left_out(still, steps) or _idle(still, ended)
        if found is None:
            return None
        reason, entries, held = found
        later = [s for s in stages[held.stages_before :] if s in ("lora_wrap", "distribute")]
        names = tuple(entry.name for entry in entries[:NAMED])
        return UnupdatedParameters(
            reason, len(entries), len(learning), names, held.made_at, tuple(later)
        )

    def _left_out(
        self, still: list[Entry], steps: int
    ) -> tuple[Any, list[Entry], OptimizerRecord] | None:
        stepped = [held for held in self.optimizers.values() if held.stepped]
        if not stepped or (steps < 2 and any(held.holds_copies for held in stepped)):
            return None  # master weights are copied back only after the step
        trained = {entry.model for entry in self.entries if entry.optimizers and entry.model}
        all_idle = not any(held.had_gradients for held in stepped)

        def is_expected(entry: Entry) -> bool:
            if all_idle or entry.model in trained:
                return True
            if entry.steps_with_news < min(2, steps):  # a model that was only measured or tried out
                return False
            return entry.meant_to_learn and not all(entry in held.earlier for held in stepped)

        missed = [entry for entry in still if not entry.optimizers and is_expected(entry)]
        held = max(stepped, key=lambda held: held.holds_strays)
        if not missed:
            return None
        if held.holds_strays:
            problem = "stale"
        else:
            problem = "left out"
        return (problem, missed, held)


def _idle(still: list[Entry], ended: bool) -> tuple[Any, list[Entry], OptimizerRecord] | None:
    """Parameters that an optimizer holds, but does nothing for."""
    for entry in still:
        owners = entry.optimizers
        stepped = any(held.stepped for held in owners)
        if owners and not stepped and ended:
            reason = "never stepped"
        elif stepped and not any(held.had_gradients for held in owners):
            reason = "no gradients"
        else:
            continue
        return reason, [other for other in still if other.optimizers == owners], next(iter(owners))
    return None


def leaves_of(outputs: Iterable[Any]) -> list[Any]:
    """The tensors that a backward from `outputs` would give gradients to."""
    leaves, todo = [], [output.grad_fn for output in outputs if output.grad_fn is not None]
    seen = set(todo)
    while todo and len(seen) < MAX_NODES:
        node = todo.pop()
        if hasattr(node, "variable"):
            leaves.append(node.variable)
        new = dict.fromkeys(n for n, _ in node.next_functions if n is not None and n not in seen)
        seen.update(new)
        todo += new
    return leaves
