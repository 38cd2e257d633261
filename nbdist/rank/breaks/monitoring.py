"""Line events from only the functions that hold a breakpoint, on Python 3.12 and later."""

import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from nbdist.errors import NbdistError
from nbdist.rank.breaks.statements import Lines, lines_in
from nbdist.rank.core.dynamo import uncompiled
from nbdist.rank.introspect.frames import outwards

monitoring: Any = getattr(sys, "monitoring", None)

_TOOL_IDS = (3, 4, 0)  # those that Python assigns to nobody, and then the one for debuggers


class MonitoredLines:
    def __init__(self, on_line: Callable[[FrameType], None]) -> None:
        self._on_line = on_line
        self._tool: int | None = None
        self._lines: Lines = {}
        self._watched: list[CodeType] = []

    def watch(self, lines: Lines) -> None:
        if self._tool is None:
            if not lines:
                return
            self._tool = self._register()
        self._lines = lines
        while self._watched:
            monitoring.set_local_events(self._tool, self._watched.pop(), 0)
        entering = monitoring.events.PY_START | monitoring.events.PY_RESUME
        monitoring.set_events(self._tool, entering if lines else 0)
        monitoring.restart_events()
        for innermost in sys._current_frames().values():
            for frame in outwards(innermost):
                self._entered(frame.f_code, 0)

    def prepare(self, code: CodeType) -> CodeType:
        return code

    def missed_frames(self, innermost: FrameType | None) -> list[FrameType]:
        return []

    def catch_caller(self, callee: FrameType) -> bool:
        return False

    def _register(self) -> int:
        tool = next((number for number in _TOOL_IDS if monitoring.get_tool(number) is None), None)
        if tool is None:
            raise NbdistError("other tools have taken every place in sys.monitoring")
        events = monitoring.events
        monitoring.use_tool_id(tool, "nbdist")
        monitoring.register_callback(tool, events.PY_START, self._entered)
        monitoring.register_callback(tool, events.PY_RESUME, self._entered)
        monitoring.register_callback(tool, events.LINE, self._line)
        return tool

    @uncompiled
    def _entered(self, code: CodeType, _offset: int) -> Any:
        """Each function is looked at once, and the others then run at full speed."""
        if lines_in(code, self._lines):
            monitoring.set_local_events(self._tool, code, monitoring.events.LINE)
            self._watched.append(code)
        return monitoring.DISABLE

    def _line(self, _code: CodeType, _line: int) -> None:
        self._on_line(sys._getframe(1))
