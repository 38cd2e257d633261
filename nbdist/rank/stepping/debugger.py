"""`breakpoint()` on a rank, and pdb there, one command at a time."""

import contextlib
import inspect
import io
import os
import sys
from types import FrameType
from typing import Any

from nbdist.protocol.user_code import is_plumbing
from nbdist.rank.core.hooks import question
from nbdist.rank.core.observer import Observer
from nbdist.rank.core.patching import wrap
from nbdist.rank.introspect import frames

_LEAVE = {"c", "cont", "continue", "q", "quit", "exit", "EOF"}


class Debugger(Observer):
    def install(self) -> None:
        self._pdb: Any = None
        sys.breakpointhook = self._breakpoint
        self.runtime.imports.when_imported("pdb", self._hook_pdb, "pdb.set_trace() on a rank")

    def _hook_pdb(self, pdb: Any) -> None:
        wrap(pdb, "set_trace", lambda _, **__: self._pause())

    def _breakpoint(self, *args: Any, **kwargs: Any) -> None:
        if os.environ.get("PYTHONBREAKPOINT") != "0":
            self._pause()

    def _pause(self) -> None:
        """A rank has no terminal for pdb to read, so it pauses for the notebook instead."""
        if self.runtime.in_script and not self.runtime.plan.watch.sandboxed:
            self.runtime.pauses.pause("breakpoint", next(frames.outwards(sys._getframe())))

    @question
    def pdb(self, line: str | None) -> tuple[str, str]:
        """Run one command, or with None open pdb here.

        Returns its output and what happens next: "prompt", "leave", or "move" when the rank has
        been let go and will pause again by itself. With "break" and "clear" it is the kernel's
        turn, and the output is the command's argument.
        """
        place = self.runtime.pauses.place
        if place is None or place.frame is None:
            return "This rank is not stopped in a frame of the script.\n", "leave"
        with self.runtime.cells.as_cell():
            if line is None:
                return self._open(place.frame, place.error), "prompt"
            if line.strip() in _LEAVE:
                return "", "leave"
            return self._command(line)

    def _open(self, frame: FrameType, error: BaseException | None) -> str:
        debugger = self._pdb = self._pdb or _make_pdb(self.runtime.pauses)
        debugger.stdout = io.StringIO()
        debugger.reset()
        debugger.setup(None if error else frame, error and error.__traceback__)
        debugger.stack = [e for e in debugger.stack if not is_plumbing(e[0].f_code.co_filename)]
        ours = [index for index, entry in enumerate(debugger.stack) if entry[0] is frame]
        if ours:
            innermost = ours[-1]
        else:
            innermost = len(debugger.stack) - 1
        debugger._select_frame(innermost)
        return str(debugger.stdout.getvalue())

    def _command(self, line: str) -> tuple[str, str]:
        debugger, pauses = self._pdb, self.runtime.pauses
        debugger.stdout = io.StringIO()
        command, argument, _ = debugger.parseline(line)
        if command in ("b", "break"):
            return _with_file(argument, debugger.curframe), "break"
        if command in ("cl", "clear"):
            return argument, "clear"
        if command == "tbreak":
            return "Use `b`, and remove the breakpoint with `clear` afterwards.\n", "prompt"
        moves = debugger.onecmd(debugger.precmd(line))
        if not moves:
            return debugger.stdout.getvalue(), "prompt"
        if pauses.final:
            return "The script cannot continue from here; it can only be inspected.\n", "prompt"
        for frame, _ in debugger.stack:
            frame.f_trace = debugger.trace_dispatch
        debugger.botframe = debugger.stack[0][0].f_back
        sys.settrace(debugger.trace_dispatch)
        pauses.resume_freely()
        return debugger.stdout.getvalue(), "move"


def _with_file(argument: str, frame: FrameType) -> str:
    """pdb also takes a line of the current file, or a function."""
    place, comma, condition = (part.strip() for part in argument.partition(","))
    if place.isdecimal():
        place = f"{frame.f_code.co_filename}:{place}"
    elif place and ":" not in place:
        with contextlib.suppress(Exception):  # the kernel says what it can be instead
            code = inspect.unwrap(eval(place, frame.f_globals, frame.f_locals)).__code__
            place = f"{code.co_filename}:{code.co_firstlineno}"
    return f"{place}{comma}{condition}"


def _make_pdb(pauses: Any) -> Any:
    import pdb  # late: it takes longer to import than all the rest of a rank

    class RankPdb(pdb.Pdb):
        def interaction(self, frame: Any, _: Any) -> None:
            sys.settrace(None)
            for traced in frames.outwards(frame):
                traced.f_trace = None
            pauses.pause("breakpoint", frame)

        def stop_here(self, frame: FrameType) -> bool:
            return not is_plumbing(frame.f_code.co_filename) and super().stop_here(frame)

    return RankPdb(stdin=io.StringIO(), stdout=io.StringIO(), nosigint=True, readrc=False)
