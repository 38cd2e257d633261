"""Splits a step's time into data, forward, backward, optimizer and waiting."""

import contextlib
import os
import sys
import time
from dataclasses import dataclass, field
from typing import Any, Literal

from nbdist.protocol.steps import StepTimes

Phase = Literal["data", "forward", "backward", "optimizer", "other"]
Mark = Any  # the host's time, or a CUDA event

MOST_MARKS = 8192  # in one step; a script that never steps must not collect them for ever


@dataclass(slots=True)
class Marks:
    """Those of one step."""

    began: Mark
    phases: list[tuple[Phase, Mark]] = field(default_factory=list)  # each with its end
    waits: list[tuple[int, Mark, Mark]] = field(default_factory=list)  # with the phase's index
    pauses: list[tuple[int, Mark, Mark]] = field(default_factory=list)
    whole: bool = True
    descheduled: float = 0.0

    def reached(self) -> bool:
        """Whether the GPU has got to all of them. If so, they become plain times."""
        if isinstance(self.began, float):
            return True
        last = [end for _, end in self.phases[-1:]] + [end for _, _, end in self.waits]
        if not all(event.query() for event in last):  # a wait may be on another stream
            return False
        first, self.began = self.began, 0.0

        def since(event: Mark) -> float:
            return float(first.elapsed_time(event)) / 1000

        self.phases = [(phase, since(end)) for phase, end in self.phases]
        self.waits = [(index, since(began), since(end)) for index, began, end in self.waits]
        self.pauses = [(index, since(began), since(end)) for index, began, end in self.pauses]
        return True

    def times(self) -> StepTimes | None:
        if not self.whole:
            return None
        lengths, start = [], self.began
        for _, end in self.phases:
            lengths.append(max(0.0, end - start))
            start = end
        for index, began, end in self.pauses:
            lengths[index] = max(0.0, lengths[index] - (end - began))
        total, waiting = sum(lengths), 0.0
        for index, began, end in self.waits:
            waited = min(lengths[index], max(0.0, end - began))  # on a GPU, several may overlap
            lengths[index] -= waited
            waiting += waited
        spent: dict[Phase, float] = {}
        for (phase, _), length in zip(self.phases, lengths, strict=True):
            spent[phase] = spent.get(phase, 0.0) + length
        forward, backward = spent.get("forward", 0.0), spent.get("backward", 0.0)
        optimizer = spent.get("optimizer", 0.0)
        descheduled = min(self.descheduled, total)  # the host's, which may be ahead of the GPU
        return StepTimes(
            total, spent.get("data"), forward, backward, optimizer, waiting, descheduled
        )


class StepTimer:
    """On a GPU, Python runs ahead, so the marks are events that the GPU passes later."""

    def __init__(self, device: Any) -> None:
        self.on_gpu = device.type == "cuda"
        self._device = device
        self._queue = RunQueue()
        self._marks = Marks(self.mark())

    def mark(self) -> Mark:
        if not self.on_gpu:
            return time.perf_counter()
        cuda = sys.modules["torch.cuda"]
        event = cuda.Event(enable_timing=True)
        event.record(cuda.current_stream(self._device))
        return event

    def end_phase(self, phase: Phase) -> None:
        if len(self._marks.phases) >= MOST_MARKS:
            self.lose_step()
        self._marks.phases.append((phase, self.mark()))

    def waited_since(self, began: Mark) -> None:
        if len(self._marks.waits) >= MOST_MARKS:
            self.lose_step()
        self._marks.waits.append((len(self._marks.phases), began, self.mark()))

    def paused_since(self, began: Mark) -> None:
        self._marks.pauses.append((len(self._marks.phases), began, self.mark()))

    def lose_step(self) -> None:
        self._marks = Marks(self._marks.began, whole=False)

    def end_step(self) -> Marks:
        self.end_phase("optimizer")
        marks = self._marks
        marks.descheduled = self._queue.seconds_since_last_asked()
        self._marks = Marks(marks.phases[-1][1])
        return marks


class RunQueue:
    """How long Linux has kept this thread waiting for a core."""

    def __init__(self) -> None:
        self._file, self._nanoseconds = -1, 0
        with contextlib.suppress(OSError):
            self._file = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
        self.seconds_since_last_asked()

    def seconds_since_last_asked(self) -> float:
        before = self._nanoseconds
        try:
            self._nanoseconds = int(os.pread(self._file, 128, 0).split()[1])
        except (OSError, IndexError, ValueError):  # not every kernel counts it
            return 0.0
        return (self._nanoseconds - before) / 1e9
