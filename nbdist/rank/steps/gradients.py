"""Finds the trainable parameters of an optimizer that never get a gradient other than zero."""

import functools
import re
import sys
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from nbdist.protocol.steps import WithoutGradient
from nbdist.rank.introspect.tensors import shard_of
from nbdist.rank.silent.async_reader import AsyncReader
from nbdist.rank.silent.tensor_refs import TensorRef
from nbdist.rank.silent.trained_parameters import NAMED
from nbdist.rank.steps.held import Held, in_turn
from nbdist.rank.steps.norms import gradient_of

LOOKED_AT = 8  # at each step
WHOLE_AT = (1, 3, 8, 64)  # the steps at which all are
EVERY_STEP_UNTIL = 31  # after that, gradients that were zero are read only this often

_ADAPTER = re.compile(r"(?i)lora|adapter|ia3_|prompt_encoder")


class GradientWatch:
    def __init__(self, held: Held, readings: AsyncReader) -> None:
        self._readings = readings
        self._trainable = [ref for ref in held.trainable if shard_of(ref()).numel()]
        self._without = list(self._trainable)
        self._zero: set[TensorRef] = set()
        self._looks = self._steps = self._turn = 0
        self._had_gradient = False
        self._summary: tuple[object, WithoutGradient | None] = None, None

    @property
    def done(self) -> bool:
        return not self._without

    def look_again_if_one_is_missing(self) -> None:
        """For when all have had one. An adapter that is merged or disabled loses its gradient."""
        self._turn += 1
        if self._turn % EVERY_STEP_UNTIL not in (0, LOOKED_AT):
            return
        some = (ref() for ref in in_turn(self._trainable, self._turn, LOOKED_AT))
        if any(t is not None and t.requires_grad and t.grad is None for t in some):
            self._without, self._had_gradient = list(self._trainable), True
            self._looks = self._steps = 0

    def look(self, has_rate: bool) -> None:
        """Before a step, inside `unobserved`. LoRA's A gets no gradient until B has moved."""
        self._looks += 1
        self._steps += has_rate
        refs = self._without
        if self._looks not in WHOLE_AT or (self._had_gradient and self._looks != LOOKED_AT):
            refs = in_turn(refs, self._looks, LOOKED_AT)
        if self._steps > EVERY_STEP_UNTIL and self._looks % EVERY_STEP_UNTIL:
            refs = [ref for ref in refs if ref not in self._zero]
        having = [ref for ref in refs if getattr(ref(), "grad", None) is not None]
        gradients = {ref: gradient_of(ref()) for ref in having}
        readable = {ref: g for ref, g in gradients.items() if g is not None and g.numel()}
        self._drop(gradients.keys() - readable.keys())
        if readable:
            norms = sys.modules["torch"]._foreach_norm(list(readable.values()))
            self._readings.take(list(norms), functools.partial(self._arrived, list(readable)))

    def _arrived(self, refs: list[TensorRef], norms: list[Any]) -> None:
        self._zero.update(ref for ref, norm in zip(refs, norms, strict=True) if norm == 0)
        self._drop({ref for ref, norm in zip(refs, norms, strict=True) if norm != 0})

    def _drop(self, refs: set[TensorRef]) -> None:
        if refs:
            self._without = [ref for ref in self._without if ref not in refs]
            self._zero -= refs

    def summary(self, names: Callable[[], dict[int, str]]) -> WithoutGradient | None:
        """Naming takes a walk through the model, so that is done again only after a change."""
        state = (len(self._without), len(self._zero), self._had_gradient)
        if self._summary[0] != state:
            self._summary = state, self._summarise(names())
        found = self._summary[1]
        return None if found is None else replace(found, steps=self._steps)

    def _summarise(self, names: dict[int, str]) -> WithoutGradient | None:
        tensors = [t for ref in self._without if (t := ref()) is not None and t.requires_grad]
        if not tensors:
            return None
        found = [
            names.get(id(tensor), f"a {list(tensor.shape) or 'scalar'} tensor")
            for tensor in tensors
        ]
        found.sort(key=lambda name: not _ADAPTER.search(name))
        trainable = [t for ref in self._trainable if (t := ref()) is not None and t.requires_grad]
        adapters = set(filter(_ADAPTER.search, found))
        all_adapters = set(filter(_ADAPTER.search, (names.get(id(t), "") for t in trainable)))
        in_turns = self._had_gradient and adapters != all_adapters  # as for several tasks
        return WithoutGradient(
            self._steps,
            len(tensors),
            len(trainable),
            sum(t.numel() for t in tensors) / max(1, sum(t.numel() for t in trainable)),
            tuple(found[:NAMED]),
            adapter=bool(adapters) and not in_turns,
            all_none=not self._zero,
            had_gradient=self._had_gradient,
        )
