"""Follows the script by statements: to those with a breakpoint, and to the next one."""

import inspect
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from nbdist.machine.source_lines import canonical
from nbdist.protocol.breakpoints import LineMode
from nbdist.protocol.user_code import is_users
from nbdist.rank.breaks.instrumenting import InstrumentedLines
from nbdist.rank.breaks.monitoring import MonitoredLines, monitoring
from nbdist.rank.breaks.running_frames import SUPPORTED
from nbdist.rank.breaks.statements import Lines, Statements, has_statements, is_generated
from nbdist.rank.core.dynamo import uncompiled
from nbdist.rank.introspect.frames import outwards


class LineStep:
    """One `%dist_next`. Once its frame has returned, any statement of the user's ends it."""

    def __init__(self, mode: LineMode, frame: FrameType | None) -> None:
        self._mode, self.frame = mode, frame
        self._statements = Statements()
        self._statements.start_at(frame)

    @property
    def enters_calls(self) -> bool:
        return self._mode == "into" or self.frame is None

    def ends_at(self, frame: FrameType) -> int | None:
        """At a line event: the statement at which the step ends, if it does."""
        code = frame.f_code
        if frame is self.frame:
            eligible = self._mode != "out"
        else:
            eligible = self.enters_calls and is_users(code.co_filename) and has_statements(code)
        if not eligible or is_generated(code):
            return None
        return self._statements.beginning(frame)


class LineWatch:
    """It traces during a step, and frames that were already running until they can be caught."""

    def __init__(
        self,
        reached: Callable[[FrameType, str, int], None],
        stepped: Callable[[FrameType, int], None],
        tell: Callable[[str], None],
    ) -> None:
        self._reached, self._stepped = reached, stepped
        self._source: MonitoredLines | InstrumentedLines
        if monitoring is None:
            self._source = InstrumentedLines(self._on_line, tell)
        else:
            self._source = MonitoredLines(self._on_line)
        self._lines: Lines = {}
        self._statements = Statements()
        self._step: LineStep | None = None
        self._missed: list[FrameType] = []
        self._outer_trace: Any = None

    def watch(self, lines: Lines) -> None:
        self._lines = lines
        self._source.watch(lines)

    def prepare(self, code: CodeType) -> CodeType:
        return self._source.prepare(code)

    def begin_step(self, mode: LineMode, frame: FrameType | None) -> None:
        self._step = LineStep(mode, frame)

    def end_step(self) -> None:
        self._step = None

    def follow(self, innermost: FrameType) -> None:
        """Call on the script's thread, whenever it goes on or there is something new to watch."""
        self.untrace()
        if self._lines:
            callee: FrameType | None = innermost
            while callee is not None and self._step is None:  # a step remembers offsets
                self._source.catch_caller(callee)
                callee = callee.f_back
            self._statements.start_at(innermost)
            self._missed = self._source.missed_frames(innermost)
        frames = list(self._missed)
        if self._step is not None:
            frames += outwards(innermost)
        pdb_is_stepping = getattr(sys.gettrace(), "__name__", "") == "trace_dispatch"
        if (frames or self._step) and not pdb_is_stepping:
            for frame in frames:
                frame.f_trace = self._on_event
            self._outer_trace = sys.gettrace()
            sys.settrace(self._on_call)

    def untrace(self) -> None:
        if sys.gettrace() == self._on_call:
            sys.settrace(self._outer_trace)
        for frame in (*self._missed, *outwards(sys._getframe(1))):
            if frame.f_trace == self._on_event:
                frame.f_trace = None
        self._missed = []

    @uncompiled
    def _on_line(self, frame: FrameType) -> None:
        file = canonical(frame.f_code.co_filename)
        if wanted := self._lines.get(file):
            line = self._statements.beginning(frame)
            if line is not None and line in wanted:
                self._reached(frame, file, line)

    def _on_call(self, frame: FrameType, _event: str, _: Any) -> Any:
        if self._step is not None:
            return self._on_event if self._step.enters_calls and _is_users(frame) else None
        if SUPPORTED and frame.f_back in self._missed:
            self._catch_caller(frame)
        return None

    @uncompiled
    def _catch_caller(self, callee: FrameType) -> None:
        if (caller := callee.f_back) and self._source.catch_caller(callee):
            caller.f_trace = None
            self._let_go(caller)

    def _let_go(self, frame: FrameType) -> None:
        self._missed.remove(frame)
        if self._step is None and not self._missed:
            self.untrace()

    @uncompiled
    def _on_event(self, frame: FrameType, event: str, _: Any) -> Any:
        step = self._step
        if event == "line":
            if step is not None and (line := step.ends_at(frame)):
                self._stepped(frame, line)
            elif frame in self._missed:
                self._on_line(frame)
        elif event == "return":
            if step is not None and frame is step.frame:
                step.frame = None
            if frame in self._missed and not frame.f_code.co_flags & inspect.CO_GENERATOR:
                self._let_go(frame)
        return frame.f_trace  # a pause may have changed it


@uncompiled
def _is_users(frame: FrameType) -> bool:
    return is_users(frame.f_code.co_filename)
