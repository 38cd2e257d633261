"""Follows the script through the phases of a step, and tells the timer."""

import contextlib
import sys
import threading
from collections.abc import Callable
from typing import Any

from nbdist.protocol.records import Collective
from nbdist.rank.core.runtime import Runtime
from nbdist.rank.introspect.cuda import capturing
from nbdist.rank.steps.timing import Mark, Marks, Phase, StepTimer

FEATURE = "Timing the waits for other ranks"


class Phases:
    def __init__(self, runtime: Runtime) -> None:
        self.in_forward = False  # one with gradients has begun since the last backward
        self.waiting = False  # on the host
        self._runtime = runtime
        self._timer: StepTimer | None = None
        self._evaluating = False
        self._paused_at: Mark = None
        self._issued_at: Mark = None  # a synchronous NCCL call
        self._last_bucket_at: Mark = None  # DDP waits in C++, from its last all_reduce on
        runtime.patch("torch", "distributed.Work.wait", self._wait, FEATURE)
        # DDP's broadcast of buffers, before each forward.
        runtime.patch("torch", "distributed._broadcast_coalesced", self._wait, FEATURE)

    def begin(self, device: Any) -> None:
        """At the first forward or backward. A model may start on the CPU and move later."""
        if capturing():
            return
        if self._timer is None or (device.type == "cuda" and not self._timer.on_gpu):
            self._timer = StepTimer(device)

    def _timing(self) -> StepTimer | None:
        timer = self._timer
        if timer is not None and timer.on_gpu and capturing():
            timer.lose_step()
            return None
        return timer

    def _end(self, phase: Phase) -> None:
        if timer := self._timing():
            timer.end_phase(phase)

    def batch_drawn(self) -> None:
        """It stands in for the forward's beginning where torch.compile hides that."""
        if not self._runtime.module_calls.following and self._on_scripts_thread():
            self._end("data")

    def forward_begins(self) -> None:
        if not sys.modules["torch"].is_grad_enabled():
            if not self._evaluating:
                self._end("data")
            self._evaluating = True
            return
        if self._evaluating:
            self._end("other")
        else:
            self._end("data")
        self.in_forward, self._evaluating = True, False

    def backward_begins(self) -> None:
        self._end("forward")
        self._last_bucket_at = None

    def backward_ended(self) -> None:
        if self._last_bucket_at is not None and (timer := self._timing()):
            timer.waited_since(self._last_bucket_at)
        self._end("backward")
        self.in_forward = self._evaluating = False

    def step_ended(self) -> Marks | None:
        self.in_forward = self._evaluating = False
        if timer := self._timing():
            return timer.end_step()
        return None

    def collective_begins(self, call: Collective) -> None:
        timer = self._timing()
        if timer is None:
            return
        if call.asynchronous and self._runtime.stages.in_backward:
            self._last_bucket_at = timer.mark()
        elif call.enqueued and not call.asynchronous and self._on_scripts_thread():
            self._issued_at = timer.mark()

    def collective_enqueued(self) -> None:
        began, self._issued_at = self._issued_at, None
        if began is not None and (timer := self._timing()):
            timer.waited_since(began)

    def _wait(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        timer = self._timer
        if timer is None or self.waiting or not self._on_scripts_thread():
            return call(*args, **kwargs)
        began = self._mark_safely()
        self.waiting, self._last_bucket_at = True, None
        try:
            result = call(*args, **kwargs)
        finally:
            self.waiting = False
        if began is not None:
            with contextlib.suppress(RuntimeError):
                timer.waited_since(began)
        return result

    def _mark_safely(self) -> Mark:
        try:
            timer = self._timing()
            return timer and timer.mark()
        except RuntimeError:  # a sticky CUDA error, which the script will meet by itself
            return None

    def _on_scripts_thread(self) -> bool:
        on_main = threading.current_thread() is threading.main_thread()
        return self._runtime.in_script and (on_main or self._runtime.stages.in_backward)

    def pause(self) -> None:
        self._paused_at = self._mark_safely()

    def resume(self) -> None:
        began, self._paused_at = self._paused_at, None
        if began is not None and (timer := self._timing()):
            timer.paused_since(began)
