"""Catches a NaN or inf loss or gradient at any step, before ranks pass it to each other.

Such a number is only a suspect, since a scaler or the script may drop it. It is reported as harm
once the weights have it, or an optimizer has stepped on the loss.
"""

import ctypes
import functools
import math
import sys
from dataclasses import dataclass
from typing import Any, Literal

from nbdist.protocol.records import Collective
from nbdist.protocol.silent import NonFinite
from nbdist.protocol.user_code import frame_at
from nbdist.rank.core.hooks import StageObjects
from nbdist.rank.core.observer import Observer
from nbdist.rank.introspect.cuda import capturing
from nbdist.rank.introspect.frames import user_frame
from nbdist.rank.introspect.tensors import operators_are_watched, plain, tensors_in, unobserved
from nbdist.rank.introspect.zero import is_engine, parameters_of, scales_loss
from nbdist.rank.silent.async_reader import AsyncReader
from nbdist.rank.silent.tensor_refs import TensorRef
from nbdist.rank.silent.trained_parameters import leaves_of

# Gradients are read whole while there is credit, in elements, and sampled when there is none.
FIRST_CREDIT = 1 << 25
CREDIT_PER_BACKWARD = 1 << 16
LEAST_COST = 1 << 14
SAMPLE = (64, 16)  # runs, and elements in each

STREAK = 10  # backwards with a NaN loss, after which skipping them is no longer a remedy
MAX_HARMLESS = 32

Value = Literal["NaN", "inf"]
Spot = tuple[str, int, str] | None


@dataclass(slots=True)
class _Backward:
    number: int
    step: int
    spot: Spot
    position: str
    loss: Value | None = None
    gradient: Value | None = None
    weights: Value | None = None  # before the backward
    group: str | None = None  # the first that it sent gradients to; later ones get mixed numbers


class NonFiniteWatch(Observer):
    def install(self) -> None:
        self._readings = AsyncReader()
        self._on = True
        self._latest = _Backward(0, 0, None, "")
        self._unapplied = False  # no step has followed the latest backward
        self._suspects: list[_Backward] = []
        self._streak: list[_Backward] = []
        self._forward: tuple[Spot, str] | None = None  # the first, if its output had a NaN
        self._parameters: list[TensorRef] = []
        self._witness: TensorRef | None = None  # a parameter that had a gradient
        self._credit, self._cursor, self._harmless = FIRST_CREDIT, 0, 0

    def stage_ended(self, stage: str, objects: StageObjects) -> None:
        if stage == "first_forward" and not capturing():
            spot = _spot()

            def note(values: list[Any]) -> None:
                if _worst(values) == "NaN":
                    self._forward = (spot, stage)
                else:
                    self._forward = None

            with unobserved():
                outputs = list(tensors_in(objects.output))[:4]
                self._readings.take(list(map(self._probe, outputs)), note)

    def before_backward(self, tensors: Any) -> None:
        if not self._on or capturing():
            return
        stages, readings = self.runtime.stages, self._readings
        readings.poll()
        if self._unapplied and (self._suspects or readings.behind) and self._gradients_dropped():
            readings.take([], lambda _: self._settle(stepped=False))
        self._latest = now = _Backward(
            self._latest.number + 1, stages.step, _spot(), stages.position()
        )
        self._unapplied = True
        self._credit = min(FIRST_CREDIT, self._credit + CREDIT_PER_BACKWARD)
        direct = now.number > 1 and self._at_hand(tensors) and not operators_are_watched()
        if direct and tensors.numel() == 1:
            self._saw_loss(now, [tensors.item()])
            return
        outputs = list(tensors_in(tensors))
        if now.number == 1 and stages.objects.model is None:
            self._parameters = list(map(TensorRef, leaves_of(outputs)))
        with unobserved():
            loss = None
            if outputs and outputs[0].numel() == 1:
                loss = plain(outputs[0])
            readings.take([loss], functools.partial(self._saw_loss, now))

    def _at_hand(self, tensor: Any) -> bool:
        """Whether it can be read directly: on a cold cache, torch's operators are dear."""
        ordinary = type(tensor) is sys.modules["torch"].Tensor
        return ordinary and tensor.is_cpu and not self._readings.behind

    def _gradients_dropped(self) -> bool:
        """False while they accumulate. Without an optimizer, any backward may have been applied."""
        if any(map(is_engine, self.runtime.wrappers)):
            return False  # it keeps them in buffers of its own, until its step
        return not self._witness or _gradient(self._witness) is None or not self.runtime.stages.step

    def before_collective(self, call: Collective, tensors: list[Any]) -> None:
        now, inside = self._latest, self.runtime.stages.in_backward
        if not (self._on and self._unapplied and inside and call.reduces) or capturing():
            return
        if now.group not in (None, call.group):
            return
        now.group = call.group
        if len(tensors) == 1 and call.dtype == "float32" and self._only_sampled(tensors[0]):
            self._saw_gradients(now, [_host_sample(tensors[0])])
        else:
            with unobserved():
                probes = list(map(self._probe, tensors))
                self._readings.take(probes, functools.partial(self._saw_gradients, now))

    def _only_sampled(self, tensor: Any) -> bool:
        large = self._at_hand(tensor) and tensor.numel() > max(self._credit, LEAST_COST)
        return large and not tensor.is_sparse and tensor.is_contiguous()

    def after_backward(self) -> None:
        if not self._on or capturing():
            return
        now = self._latest
        if now.number & (now.number - 1) == 0:  # ever more rarely
            self._parameters = list(map(TensorRef, self._weights()))
            self._witness = next((p for p in self._parameters if _gradient(p) is not None), None)
        if now.group is None:
            with unobserved():
                probes = self._probe_gradients()
                self._readings.take(probes, functools.partial(self._saw_gradients, now))

    def _probe_gradients(self) -> list[Any]:
        """The earliest layer, which a NaN reaches from anywhere, and the others in turn."""
        if self._witness:
            probes = [self._probe(_gradient(self._witness))]
        else:
            probes = []
        for _ in self._parameters:
            if self._credit <= 0:
                break
            self._cursor = (self._cursor + 1) % len(self._parameters)
            probes.append(self._probe(_gradient(self._parameters[self._cursor])))
        return probes

    def _probe(self, tensor: Any) -> Any:
        """A scalar that is not finite if the elements that were looked at are not."""
        tensor = plain(tensor)
        if tensor is None or not tensor.is_floating_point() or tensor.element_size() == 1:
            self._credit -= LEAST_COST // 16
            return None
        count = tensor.numel()
        if count > max(self._credit, LEAST_COST):
            if not tensor.is_contiguous():
                return None
            tensor = tensor.as_strided(SAMPLE, (count // SAMPLE[0], 1))
        self._credit = max(-CREDIT_PER_BACKWARD, self._credit - max(tensor.numel(), LEAST_COST))
        return _extreme(tensor)

    def after_step(self, optimizer: Any) -> None:
        self._unapplied = False
        if self._on and (self._suspects or self._readings.behind) and not capturing():
            skipped = self.runtime.stages.skipped
            wasted = skipped is not None and not skipped.scaled
            self._readings.take([], lambda _: self._settle(skipped is None, wasted))
            if self.runtime.stages.pauses_after_step():
                self._readings.drain()

    def failed(self, error: BaseException) -> None:
        self._wind_up()

    def finished(self) -> None:
        self._wind_up()
        if self._on and self._latest.number:
            self._read_weights(self._saw_last_weights)
            self._readings.drain()

    def _wind_up(self) -> None:
        if not (self._on and self._latest.number):
            return
        try:
            self._readings.take([], lambda _: self._settle(stepped=False))
            self._readings.drain()
        except RuntimeError:  # a sticky CUDA error, which has its own verdict
            self._on = False
        if len(self._streak) == self._latest.number:
            self._report(self._streak[0], "no backward on it had a finite loss")

    # What follows runs when the numbers have arrived, which on a GPU is a step or so later.

    def _saw_loss(self, backward: _Backward, values: list[Any]) -> None:
        backward.loss = _worst(values)
        if backward.loss == "inf" and any(map(scales_loss, self.runtime.wrappers)):
            backward.loss = None  # scaled in fp16 itself, it overflows while the gradients fit
        if backward.loss != "NaN":  # a loss scaled for fp16 may well be inf
            self._streak.clear()
        else:
            self._streak.append(backward)
        if backward.loss is None:
            return
        self._suspects.append(backward)
        if backward.number == 1 and self._forward is not None:
            backward.spot, backward.position = self._forward
        if backward is self._latest and self._unapplied and not self._readings.behind:
            self._read_weights(lambda found: setattr(backward, "weights", _worst(found)))
        if len(self._streak) >= STREAK:
            self._report(self._streak[0], f"the loss was NaN in {STREAK} backwards in a row")

    def _saw_gradients(self, backward: _Backward, values: list[Any]) -> None:
        if backward.gradient is None and (found := _worst(values)):
            backward.gradient = found
            if backward.loss is None:
                self._suspects.append(backward)

    def _settle(self, stepped: bool, wasted: bool = False) -> None:
        suspects, self._suspects = self._suspects, []
        if suspects:
            self._read_weights(functools.partial(self._judge, suspects, stepped, wasted))

    def _judge(
        self, suspects: list[_Backward], stepped: bool, wasted: bool, weights: list[Any]
    ) -> None:
        """`wasted` says that all ranks lost the step, and not to a loss scaler's search."""
        first = suspects[0]
        # A gradient that was bad and did not reach the weights has been skipped or scrubbed.
        only_losses = not any(suspect.gradient for suspect in suspects)
        if found := _worst(weights):
            self._report(first, f"its weights now hold {found}")
        elif wasted:
            self._report(first, f"DeepSpeed skipped step {first.step + 1}, as it did on every rank")
        elif stepped and only_losses:
            self._report(first, "the optimizer stepped anyway, though the weights are finite")
        elif self._harmless < (MAX_HARMLESS if first.loss else MAX_HARMLESS // 4):
            self._harmless += 1
            self._report(first, "")

    def _saw_last_weights(self, values: list[Any]) -> None:
        """No later loss will show what the last update did."""
        if _worst(values) == "NaN":
            last = self._latest
            after = _Backward(last.number + 1, last.step, last.spot, last.position, weights="NaN")
            self._report(after, "the run ended with those weights")

    def _weights(self) -> list[Any]:
        objects = self.runtime.stages.objects
        models = [model for model in (objects.model, *self.runtime.wrappers) if model is not None]
        found = [parameter for model in models for parameter in model.parameters()]
        found += [*parameters_of(objects.optimizer), *(ref() for ref in self._parameters)]
        return list({id(p): p for p in found if p is not None and p.requires_grad}.values())

    def _read_weights(self, then: Any) -> None:
        with unobserved():
            whole = (t for t in map(plain, self._weights()) if t is not None)
            usual = (t for t in whole if t.is_floating_point() and t.element_size() > 1)
            self._readings.take(list(map(_extreme, usual)), then)

    def _report(self, backward: _Backward, harm: str) -> None:
        if not self._on:
            return
        self._on = not harm
        kinds = {"weights": backward.weights, "loss": backward.loss, "gradient": backward.gradient}
        what: Any = next(kind for kind, value in kinds.items() if value)
        where = None
        if backward.spot:
            where = frame_at(*backward.spot)
        number, step, position = backward.number, backward.step, backward.position
        self.runtime.emit(
            NonFinite(number, step, what, kinds[what] or "NaN", where, position, harm)
        )


def _host_sample(tensor: Any) -> float:
    """The sum of evenly spread elements of a contiguous float32 tensor."""
    count = tensor.numel()
    elements = ctypes.cast(tensor.data_ptr(), ctypes.POINTER(ctypes.c_float))
    return float(sum(elements[0 : count : count // SAMPLE[0] | 1]))


def _extreme(tensor: Any) -> Any:
    """A sum is the quickest, but one of finite halves may overflow."""
    if tensor.element_size() > 2:
        return tensor.sum().float()
    low, high = tensor.aminmax()
    return high.float().abs() + low.float().abs()


def _worst(values: list[Any]) -> Value | None:
    worst: Value | None = None
    for value in values:
        if isinstance(value, float) and not math.isfinite(value):
            if math.isnan(value):
                worst = "NaN"
            else:
                worst = worst or "inf"
    return worst


def _gradient(parameter: TensorRef) -> Any:
    return getattr(parameter(), "grad", None)


def _spot() -> Spot:
    """Cheaper than a `Frame`, which reads the source."""
    frame = user_frame(sys._getframe(1))
    return frame and (frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
