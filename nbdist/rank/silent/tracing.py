"""On request, in a rerun: finds the operation and the module that first make a NaN or inf."""

from typing import Any

from nbdist.protocol.silent import NonFiniteOrigin
from nbdist.rank.core.hooks import question
from nbdist.rank.core.observer import Observer


class NonFiniteTracing(Observer):
    def install(self) -> None:
        self._from_backward: int | None = None
        self._backwards = 0
        self._tracer: Any = None

    @question
    def trace_non_finite(self, after_backwards: int) -> None:
        self._from_backward = after_backwards

    @question
    def non_finite_origin(self, backward: int) -> NonFiniteOrigin | None:
        """The first one since the backward before this."""
        origin: NonFiniteOrigin | None = self._tracer and self._tracer.origins.get(backward)
        return origin

    def stage_began(self, stage: str) -> None:
        if stage in ("first_forward", "first_backward"):
            self._begin_if_due()

    def after_backward(self) -> None:
        self._backwards += 1
        self._begin_if_due()
        if self._tracer is not None:
            self._tracer.begin_round(self._backwards + 1)

    def _begin_if_due(self) -> None:
        if self._from_backward is not None and self._backwards >= self._from_backward:
            from nbdist.rank.silent.tracer import Tracer  # it imports torch

            self._from_backward, self._tracer = None, Tracer(self.runtime)
            self._tracer.begin_round(self._backwards + 1)
            self._tracer.__enter__()
