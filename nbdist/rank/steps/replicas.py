"""Samples the weights that replicas must share after every step, and notes what may part them."""

import functools
import weakref
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from nbdist.protocol.records import Collective, Frame
from nbdist.protocol.steps import Change, FinalWeights, ReplicaReading
from nbdist.rank.core.runtime import Runtime
from nbdist.rank.introspect.frames import users_line
from nbdist.rank.introspect.tensors import is_sharded, unobserved
from nbdist.rank.introspect.zero import is_deepspeed_optimizer
from nbdist.rank.silent import FirstStepsWatch
from nbdist.rank.silent.async_reader import AsyncReader
from nbdist.rank.silent.fingerprints import checksum
from nbdist.rank.silent.tensor_refs import TensorRef
from nbdist.rank.silent.wrappers import ddp_wrappers
from nbdist.rank.steps.held import Held, in_turn, parameter_names
from nbdist.rank.steps.samples import fingerprint

FEATURE = "Naming what made replicas differ"

SAMPLED_TRAINABLE, SAMPLED_FROZEN = 4, 1  # tensors at each step
LOOKED_AT_FROZEN = 64  # at each step, for whether they are still frozen

_CHANGES = (
    ("torch.nn.modules.module", "Module.load_state_dict", "load"),
    ("torch.optim.optimizer", "Optimizer.load_state_dict", "optimizer load"),
    ("torch.optim.lr_scheduler", "ReduceLROnPlateau.step", "plateau"),
    ("torch.optim.optimizer", "Optimizer.add_param_group", "added"),
)


@dataclass
class _Replicas:
    """Those of one optimizer's parameters that the ranks of `group` hold alike, or shard."""

    group: str
    layout: int = 0
    trainable: list[TensorRef] = field(default_factory=list)
    frozen: list[TensorRef] = field(default_factory=list)
    still_frozen: list[TensorRef] = field(default_factory=list)

    def sample(self, update: int) -> Any:
        refs = in_turn(self.trainable, update, SAMPLED_TRAINABLE)
        refs = refs + in_turn(self.frozen, update, SAMPLED_FROZEN)
        tensors = [ref() for ref in refs]
        if not tensors or any(tensor is None for tensor in tensors):
            return None
        rounds = update * SAMPLED_TRAINABLE // max(SAMPLED_TRAINABLE, len(self.trainable))
        return fingerprint(tensors, rounds)


class ReplicaWatch:
    def __init__(self, runtime: Runtime, readings: AsyncReader) -> None:
        self.averaged = self.clipped = False
        self._runtime, self._readings = runtime, readings
        self._known: weakref.WeakKeyDictionary[Held, _Replicas | None] = weakref.WeakKeyDictionary()
        self._updates = 0
        self._changes: dict[str, Change] = {}
        self._last: tuple[_Replicas, ReplicaReading] | None = None
        self._sampled_ids: set[int] = set()
        for module, method, kind in _CHANGES:
            runtime.patch(module, method, functools.partial(self._change, kind), FEATURE)

    @functools.cached_property
    def _first_steps(self) -> FirstStepsWatch:
        return self._runtime.feature(FirstStepsWatch)

    def _change(
        self, kind: Any, call: Callable[..., Any], /, owner: Any, *args: Any, **kw: Any
    ) -> Any:
        if self._runtime.observing and self._runtime.stages.step:
            other_model = kind == "load" and self._sampled_ids.isdisjoint(
                map(id, owner.parameters())
            )
            if not other_model:
                self.note(kind, users_line())
        return call(owner, *args, **kw)

    def note(self, kind: Any, where: Frame | None, name: str = "") -> None:
        self._changes[kind] = Change(kind, self._runtime.stages.step + 1, where, name)

    def see(self, call: Collective, tensors: list[Any]) -> None:
        if call.reduces and tensors:
            by_hand = not self._runtime.wrappers and tensors[0].numel() > 1
            self.averaged |= self._runtime.stages.in_backward or by_hand

    def read(self, held: Held, optimizer: Any, then: Callable[[ReplicaReading], object]) -> None:
        """After a step. The first steps have a closer watch, which says what is a replica."""
        if not self._first_steps.replicas_should_be_equal:
            self._updates += self.averaged  # a rank with steps of its own leaves that watch sooner
            return
        if held not in self._known:
            self._known[held] = self._replicas_in(held, optimizer)
        replicas = self._known[held]
        if replicas is None:
            return
        self._updates += 1
        update, averaged, clipped = self._updates, self.averaged, self.clipped
        self._look_for_unfrozen(replicas)
        changes, self._changes = tuple(self._changes.values()), {}

        def arrived(values: list[Any]) -> None:
            group, layout = replicas.group, replicas.layout
            reading = ReplicaReading(group, update, layout, values[0], averaged, clipped, changes)
            self._last = replicas, reading
            then(reading)

        sample = replicas.sample(update)
        with unobserved():
            self._readings.take([sample], arrived)

    def _look_for_unfrozen(self, replicas: _Replicas) -> None:
        for ref in in_turn(replicas.still_frozen, self._updates, LOOKED_AT_FROZEN):
            if getattr(ref(), "requires_grad", False):
                self.note("unfrozen", None, parameter_names(self._runtime).get(id(ref()), ""))
                still = (r for r in replicas.still_frozen if not getattr(r(), "requires_grad", 1))
                replicas.still_frozen = list(still)
                return

    def _replicas_in(self, held: Held, optimizer: Any) -> _Replicas | None:
        group, replicated = self._replicated(held)
        if group is None:
            return None
        trainable = [ref for ref in held.trainable if id(ref()) in replicated]
        frozen = [ref for ref in held.frozen if id(ref()) in replicated]
        if not trainable:
            sharded = is_deepspeed_optimizer(optimizer) or any(is_sharded(r()) for r in held.all)
            return _Replicas(group) if sharded else None
        self._sampled_ids |= {id(ref()) for ref in (*trainable, *frozen)}
        shapes = [[tuple(ref().shape) for ref in refs] for refs in (trainable, frozen)]
        return _Replicas(group, zlib.crc32(repr(shapes).encode()), trainable, frozen, frozen)

    def _replicated(self, held: Held) -> tuple[str | None, set[int]]:
        """The key of the group, and the ids of the tensors."""
        own = {id(ref()) for ref in held.all}
        group, replicated = self._first_steps.replicated_tensors()
        for ddp in ddp_wrappers(self._runtime):
            member = self._runtime.groups.membership(ddp.process_group)
            covered = {
                id(parameter)
                for name, parameter in ddp.module.named_parameters()
                if name not in ddp.parameters_to_ignore and not is_sharded(parameter)
            }
            if member is not None and member.group.key == group and own & covered:
                replicated |= covered
        return group, replicated

    def read_all(self, then: Callable[[FinalWeights], object]) -> None:
        """At the end, unless the script has gone on to change them, as for a rank's own export."""
        if self._last is None or not self._first_steps.replicas_should_be_equal:
            return
        replicas, last = self._last
        tensors = [ref() for ref in replicas.trainable]
        loaded = "load" in self._changes
        if last.weights is None or loaded or any(tensor is None for tensor in tensors):
            return
        known = parameter_names(self._runtime)
        names = [known.get(id(t), f"tensor {number}") for number, t in enumerate(tensors, 1)]

        def arrived(values: list[Any]) -> None:
            if values[0] == last.weights:
                read = zip(names, values[1:], strict=True)
                checksums = {name: value for name, value in read if value is not None}
                then(FinalWeights(last.group, last.update, checksums))

        with unobserved():
            self._readings.take([replicas.sample(last.update), *map(checksum, tensors)], arrived)
