"""Evaluates the conditions of breakpoints."""

import functools
import sys
from types import CodeType, FrameType
from typing import Any

from nbdist.protocol.breakpoints import Breakpoint
from nbdist.protocol.events import Notice
from nbdist.rank.core.runtime import Runtime
from nbdist.rank.introspect.frames import user_frame
from nbdist.rank.introspect.paused_frame import copy_of_locals


class Conditions:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._raised: set[int] = set()

    def check(self, point: Breakpoint, frame: FrameType | None) -> tuple[bool, str]:
        """Whether to stop, and what went wrong. A typo must not let a whole run go by."""
        try:
            return self._evaluate(point, frame), ""
        except (Exception, SystemExit) as error:
            if point.number in self._raised:
                return False, ""
            self._raised.add(point.number)
            problem = f"raised {type(error).__name__}: {error}"
            self._runtime.emit(
                Notice(
                    f"The condition of breakpoint {point.number}, `{point.condition}`, {problem}. "
                    "The ranks stop for that once; after that, it counts as false when it raises."
                )
            )
            return True, f"Its condition {problem}"

    def holds(self, point: Breakpoint, frame: FrameType | None) -> bool:
        """On a rank that it was not written for, so an error means nothing."""
        try:
            return self._evaluate(point, frame)
        except (Exception, SystemExit):
            return False

    def _evaluate(self, point: Breakpoint, frame: FrameType | None) -> bool:
        if point.condition is None:
            return True
        return bool(eval(_compiled(point.condition), self._variables(frame)))

    def _variables(self, frame: FrameType | None) -> dict[str, Any]:
        """At a library's line, its variables and then the user's."""
        variables = {"_stage": self._runtime.stages.objects}
        if frame is None:
            return variables | vars(sys.modules["__main__"])
        for scope in filter(None, dict.fromkeys([user_frame(frame), frame])):
            variables |= scope.f_globals
            variables |= copy_of_locals(scope)
        return variables


@functools.lru_cache(maxsize=64)
def _compiled(condition: str) -> CodeType:
    return compile(condition, "<condition>", "eval")
