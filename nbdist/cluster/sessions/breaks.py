"""The kernel's part in breakpoints: it keeps them, and stops the others when one rank stops."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol

import msgspec
from msgspec.structs import replace

from nbdist.cluster.requests import Request
from nbdist.errors import NbdistError
from nbdist.launching import LaunchSpec
from nbdist.protocol import commands as cmd
from nbdist.protocol import events as ev
from nbdist.protocol.breakpoints import Breakpoint, Hit
from nbdist.protocol.run_events import BreakpointsChanged
from nbdist.state import RunState


class Carrier(Protocol):
    spec: LaunchSpec
    state: RunState

    def record(self, event: BreakpointsChanged) -> None: ...

    def request(self, ranks: Iterable[int], make: Callable[[int], cmd.RankCommand]) -> Request: ...


class Breaks:
    """Use it under the session's lock. A rerun gets no breakpoints, and leaves them as they are."""

    def __init__(self, session: Carrier) -> None:
        self._session = session
        self.points: tuple[Breakpoint, ...] = ()  # the state's are masked
        self._last_number = 0

    def begin_run(self) -> None:
        self._findings: set[str | None] = set()
        self._halts: Request | None = None  # those since the ranks were last moved
        self._holding: list[int] = []
        if self.points and not self._session.spec.sandboxed:
            self._session.record(BreakpointsChanged(self.points))

    def end_run(self) -> None:
        """The ranks may yet run on, to finish a write or for a signal's handler."""
        if self._session.state.breakpoints:
            self._order(range(len(self._session.state.ranks)), "set_breakpoints", ())

    def take_over(self, earlier: "Breaks") -> None:
        self._last_number = earlier._last_number
        if earlier.points:
            self._replace(earlier.points)

    def add(self, point: Breakpoint) -> int:
        """The same one twice, as when a cell is run again, is one."""
        for other in self.points:
            if replace(point, number=other.number) == other:
                return other.number
        self._last_number += 1
        self._replace([*self.points, replace(point, number=self._last_number)])
        return self._last_number

    def remove(self, number: int | None) -> None:
        numbers = [point.number for point in self.points]
        if number is not None and (type(number) is not int or number not in numbers):
            known = ", ".join(map(str, numbers)) or "none"
            raise NbdistError(f"There is no breakpoint {number!r}; those that are set: {known}.")
        self._replace(point for point in self.points if number not in (None, point.number))

    def rename_file(self, old: str | None, new: str | None) -> None:
        """For the next run. A cell gets a new name each time that it is run."""
        self.points = tuple(
            replace(point, line=replace(point.line, file=new))
            if new and point.line and point.line.file == old
            else point
            for point in self.points
        )

    def _replace(self, points: Iterable[Breakpoint]) -> None:
        self.points = tuple(points)
        if not self._session.spec.sandboxed:
            self._session.record(BreakpointsChanged(self.points))
            self._order(range(len(self._session.state.ranks)), "set_breakpoints", self.points)

    def before_move(self, ranks: Iterable[int]) -> None:
        self._halts = None
        self._send_to(ranks)

    def _send_to(self, ranks: Iterable[int]) -> None:
        if self._session.state.breakpoints:
            self._order(ranks, "set_breakpoints", self.points)

    def hear(self, rank: int, event: ev.Event) -> None:
        match event:
            case ev.Ready() if not self._session.state.abilities.owns_ranks:
                self._send_to([rank])  # it may never be told to move
            case ev.Paused(hit=Hit() as hit):
                self._halt_others(rank, hit)
            case ev.Holding():
                self._holding.append(rank)
                if event.hit is not None:
                    self._halt_others(rank, event.hit)

    def review(self) -> None:
        """After the events that came together have been judged."""
        self._announce_findings()
        if self._holding and not (self._halts and self._halts.pending):
            self._order(self._holding, "release")
            self._holding = []

    def _halt_others(self, stopped: int, hit: Hit) -> None:
        if self._halts is None:
            others = [r.rank for r in self._session.state.ranks if r.rank != stopped]
            self._halts = self._order(others, "halt", hit)

    def _announce_findings(self) -> None:
        state = self._session.state
        if state.verdict is None:
            return
        for finding in (state.verdict, *state.verdict.also):
            if finding.outcome == "suspect" and finding.cause not in self._findings:
                self._findings.add(finding.cause)
                running = [rank for rank in state.ranks if rank.phase == "running"]
                if running and any(point.kind == "suspect" for point in state.breakpoints):
                    # One that does not wait for us may be in its next step already.
                    step = max(r.step + (r.rank not in self._holding) for r in running)
                    self._order([rank.rank for rank in running], "suspect", finding.summary, step)

    def _order(self, ranks: Iterable[int], name: str, *arguments: Any) -> Request:
        plain = msgspec.to_builtins(arguments)
        return self._session.request(ranks, lambda id: cmd.Order(id, name, plain))
