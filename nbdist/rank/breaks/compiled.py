"""Says so when torch.compile has taken a line that has a breakpoint."""

from collections.abc import Callable, Iterable, Mapping
from types import CodeType
from typing import Any

from nbdist.protocol.breakpoints import Breakpoint, Line
from nbdist.protocol.events import Notice
from nbdist.rank.breaks.statements import lines_in
from nbdist.rank.core.runtime import Runtime

FEATURE = "Naming the breakpoints that torch.compile hides"


class CompiledLines:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._compiled: dict[tuple[str, int, str], CodeType] = {}
        self._points: Mapping[Line, list[Breakpoint]] = {}
        dynamo = "torch._dynamo.symbolic_convert"
        runtime.patch(dynamo, "InstructionTranslatorBase.__init__", self._compiling, FEATURE)

    def watch(self, points: Mapping[Line, list[Breakpoint]]) -> None:
        self._points = points
        self._name_hidden(list(self._compiled.values()))

    def _compiling(self, call: Callable[..., Any], /, tracer: Any, *args: Any, **kw: Any) -> None:
        call(tracer, *args, **kw)
        if code := getattr(tracer, "f_code", None):
            self._compiled[code.co_filename, code.co_firstlineno, code.co_name] = code
            self._name_hidden([code])

    def _name_hidden(self, compiled: Iterable[CodeType]) -> None:
        for code in compiled:
            for place, (point, *_) in self._points.items():
                if lines_in(code, {place.file: frozenset([place.line])}):
                    text = (
                        f"torch.compile hides {point.where}, so breakpoint {point.number} cannot "
                        f"stop in compiled calls of {code.co_name}. To run it uncompiled: "
                        "%dist_restart --env TORCHDYNAMO_DISABLE=1"
                    )
                    self._runtime.emit(Notice(text))
