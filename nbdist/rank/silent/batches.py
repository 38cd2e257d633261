"""Fingerprints what the models are fed before each of the first backwards."""

import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from nbdist.protocol.records import Frame
from nbdist.protocol.silent import BatchFingerprint
from nbdist.rank.core.dynamo import uncompiled
from nbdist.rank.core.runtime import Runtime
from nbdist.rank.introspect.cuda import capturing
from nbdist.rank.introspect.frames import describe, user_frames, users_line
from nbdist.rank.introspect.tensors import tensors_in, unobserved
from nbdist.rank.introspect.tracing import is_fake
from nbdist.rank.silent.async_reader import AsyncReader
from nbdist.rank.silent.fingerprints import batch_fingerprint, checksum, random_state
from nbdist.rank.silent.targets import targets_of
from nbdist.rank.silent.traffic import Traffic
from nbdist.rank.silent.trained_parameters import TrainedParameters
from nbdist.rank.silent.wrappers import ddp_wrappers

MAX_CALLS = 200  # between two backwards, so that a script which never trains is let go
MAX_INPUTS = 64


class BatchWatch:
    def __init__(
        self,
        runtime: Runtime,
        parameters: TrainedParameters,
        traffic: Traffic,
        readings: AsyncReader,
    ):
        self.feeds: list[BatchFingerprint] = []
        self.forward_at: Frame | None = None
        self.bypass_at: Frame | None = None
        self._runtime, self._parameters = runtime, parameters
        self._traffic, self._readings = traffic, readings
        self._entered = False
        self._calls = 0
        self._inputs: list[Any] = []  # our own scalars
        self._random_before: bytes | None = None
        self._training = False

    def listen(self) -> None:
        """Only after the first forward, when the stages have stopped listening."""
        self._calls = 0
        if self._entered and self._runtime.plan.world_size > 1:
            self._runtime.module_calls.listen(self._call)

    def stop(self) -> None:
        self._runtime.module_calls.stop(self._call)

    def _call(self, call: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        on_main = threading.current_thread() is threading.main_thread()
        if not on_main or self._runtime.stages.in_backward:
            return call(*args, **kwargs)
        with self._runtime.module_calls.suspended():
            self._enter_safely(module, args, kwargs)
            try:
                return call(*args, **kwargs)
            finally:
                self.leave()

    @uncompiled
    def _enter_safely(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._calls += 1
        if self._calls >= MAX_CALLS:
            self.stop()
        try:
            self.enter(module, args, kwargs)
        except Exception as error:  # inputs are the user's own, and may be anything
            self._runtime.switch_off("Comparing the ranks' batches", error)
            self.stop()

    def enter(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._traffic.phase, self._entered = "forward", True
        given = list(tensors_in([args, kwargs]))
        self._training = sys.modules["torch"].is_grad_enabled() and not any(map(is_fake, given))
        if not self._training or capturing():
            return
        here = users_line()
        if any(parameter.requires_grad for parameter in module.parameters()):
            self._parameters.add_model(module)
            self.forward_at = self.forward_at or here
            self.bypass_at = self.bypass_at or self._bypass(module)
        elif self._inputs:
            return  # a loss, whose input depends on the weights and on dropout
        if self._random_before is None and next(module.parameters(), None) is not None:
            tuned = (t for t in given if t.requires_grad and not t.is_nested)
            self._parameters.input_shapes.update(tuple(t.shape) for t in tuned)
        with unobserved():
            self._random_before = self._random_before or random_state()
            data = [t for t in given if t.grad_fn is None]
            self._inputs += map(batch_fingerprint, data[: MAX_INPUTS - len(self._inputs)])

    def leave(self) -> None:
        self._traffic.phase = "loss" if self._training else "between"

    def _bypass(self, module: Any) -> Frame | None:
        """The line that went around a DDP wrapper, perhaps into a method of the module inside."""
        parts = [part for ddp in ddp_wrappers(self._runtime) for part in ddp.module.modules()]
        if not any(module is part for part in parts):
            return None
        return line_around_wrapper(parts, sys._getframe(1))

    def backward_begins(self, outputs: list[Any]) -> None:
        inputs, self._inputs = [scalar for scalar in self._inputs if scalar is not None], []
        before, self._random_before = self._random_before, None
        random = before is not None and before != random_state()
        loss = None
        if outputs and outputs[0].numel() == 1:
            loss = checksum(outputs[0])
        targets = list(map(batch_fingerprint, targets_of(outputs) if random else ()))
        split = 1 + len(inputs)

        def note(values: list[Any]) -> None:
            self.feeds.append(
                BatchFingerprint(_mark(values[1:split]), values[0], random, _mark(values[split:]))
            )

        self._readings.take([loss, *inputs, *targets], note)


def line_around_wrapper(parts: list[Any], frame: FrameType) -> Frame | None:
    """The user's innermost line that is in no method of these modules."""
    classes = {base for part in parts for base in type(part).__mro__}
    methods = {getattr(m, "__code__", None) for base in classes for m in vars(base).values()}
    return describe(next((f for f in user_frames(frame) if f.f_code not in methods), None))


def _mark(fingerprints: list[int | None]) -> int | None:
    if fingerprints and None not in fingerprints:
        return hash(tuple(fingerprints))
    return None
