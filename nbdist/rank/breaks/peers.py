"""Where this rank stops when another has stopped at a breakpoint."""

import threading
from collections import Counter

from nbdist.protocol.breakpoints import CATCH_UP, CATCH_UP_WITH_OWN, Breakpoint, Hit
from nbdist.protocol.commands import Goal
from nbdist.protocol.events import Holding
from nbdist.rank.core.runtime import Runtime

KERNEL_PATIENCE = 10.0  # seconds


class Peers:
    """Ranks tell a moment by the step, and by how often they have passed a place since."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._passes: tuple[int, Counter[int]] = (0, Counter())  # in a step, by breakpoint
        self._halt: tuple[Hit, Goal] | None = None  # another's stop, and the order it cuts short
        self._halt_came, self._released = threading.Event(), threading.Event()
        self._awaited_in_vain: set[int] = set()

    def count(self, points: list[Breakpoint]) -> None:
        if self._passes[0] != (step := self._runtime.stages.step):
            self._passes = step, Counter()
        for point in points:
            self._passes[1][point.number] += 1

    def moment(self, number: int) -> tuple[int, int]:
        step, (counted_in, passes) = self._runtime.stages.step, self._passes
        return step, passes[number] if counted_in == step else 0

    def halt(self, theirs: Hit, *, is_own: bool) -> None:
        """On the agent's thread. A rank that is behind may first run on to the same place."""
        pauses = self._runtime.pauses
        if pauses.place is not None or self._halted_by() is not None:
            return
        halt = self._halt = theirs, pauses.goal
        self._halt_came.set()

        def stop_anywhere() -> None:
            if self._halt is halt and self._halted_by() is not None:
                pauses.pause_soon("peer")
                pauses.nudge()

        if self.has_caught_up():
            stop_anywhere()
            return
        timer = threading.Timer(CATCH_UP_WITH_OWN if is_own else CATCH_UP, stop_anywhere)
        timer.name, timer.daemon = "nbdist-halt", True
        timer.start()

    def forget_halt(self) -> None:
        self._halt = None

    def has_caught_up(self) -> bool:
        """Whether another rank has stopped, at a moment that this one has now come to."""
        theirs = self._halted_by()
        return theirs is not None and self.moment(theirs.number) >= (theirs.step, theirs.passes)

    def _halted_by(self) -> Hit | None:
        halt = self._halt
        if halt is None or halt[1] is not self._runtime.pauses.goal:
            return None
        return halt[0]

    def await_halt(self, point: Breakpoint) -> None:
        """Others are about to stop here. We would be in our next collective before we heard."""
        if point.number not in self._awaited_in_vain:
            self._halt_came.clear()
            if self._halted_by() is None and not self._halt_came.wait(CATCH_UP):
                self._awaited_in_vain.add(point.number)

    def await_kernel(self, hit: Hit | None) -> None:
        """Until it has judged our events, and every other rank has heard of the hit."""
        self._released.clear()
        self._runtime.emit(Holding(hit))
        if self._runtime.connected:
            self._released.wait(KERNEL_PATIENCE)

    def release(self) -> None:
        self._released.set()
