"""Runs the notebook's code in the script's frame."""

import ast
import contextlib
import ctypes
import itertools
import linecache
import os
import sys
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from nbdist.machine.parsing import parse_python
from nbdist.protocol import events as ev
from nbdist.protocol.commands import Ask
from nbdist.protocol.records import Stack
from nbdist.protocol.values import pack
from nbdist.rank.core.context import Context
from nbdist.rank.core.hooks import Hooks, question, side_question
from nbdist.rank.core.notebook_code import loads
from nbdist.rank.core.patching import wrap
from nbdist.rank.core.side_stream import never_stuck
from nbdist.rank.core.stages import Stages
from nbdist.rank.introspect import frames
from nbdist.rank.introspect.mime import bundle_of, new_figures
from nbdist.rank.introspect.names import completions, help_text, split_help
from nbdist.rank.introspect.paused_frame import PausedFrame, forget_later

_ASIDE = (
    "This rank is not paused, so the cell runs beside its script and may not issue a collective. "
    "Pause or free the ranks first with %dist_interrupt."
)


class Cells(Hooks):
    def __init__(self, context: Context, stages: Stages) -> None:
        self._context, self._stages, self._pauses = context, stages, stages.pauses

    def install(self) -> None:
        self._asks: dict[int, tuple[Ask, bool]] = {}  # by thread, with whether it runs aside
        self._numbers = itertools.count(1)
        display = "IPython.core.display_functions"
        self._context.imports.when_imported(display, self._take_over_display, "display() in cells")

    def start(self) -> None:
        # Copies, because the script may close or redirect its own.
        self._stdout, self._stderr = (
            open(os.dup(fd), "w", 1, "utf-8", "backslashreplace")  # noqa: SIM115, PTH123
            for fd in (1, 2)
        )

    @property
    def answering_here(self) -> bool:
        """Whether what runs now was started by the notebook rather than by the script."""
        asks = self._asks
        return bool(asks) and (threading.get_ident() in asks or self._pauses.place is not None)

    @property
    def interruptible(self) -> bool:
        return threading.get_ident() in self._pauses.cell_threads

    @property
    def place(self) -> PausedFrame:
        """Where the script is stopped, or else where it is at this moment."""
        return self._pauses.place or PausedFrame(frames.user_frame(frames.main_frame()))

    def refusal(self) -> str | None:
        """Why this thread may not issue a collective."""
        if not self._asks:
            return None
        in_place = (entry for entry in list(self._asks.values()) if not entry[1])
        ask, aside = self._asks.get(threading.get_ident()) or next(in_place, (None, False))
        if ask and ask.refusal:
            return ask.refusal
        return _ASIDE if aside else None

    @contextlib.contextmanager
    def answering(self, ask: Ask, *, aside: bool) -> Iterator[None]:
        self._asks[threading.get_ident()] = ask, aside
        try:
            yield
        finally:
            del self._asks[threading.get_ident()]

    def interrupt_aside(self) -> None:
        for thread, (_, aside) in list(self._asks.items()):
            if aside and thread in self._pauses.cell_threads:
                interrupt = ctypes.py_object(KeyboardInterrupt)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), interrupt)

    @contextlib.contextmanager
    def using_gpu(self) -> Iterator[None]:
        """Around a question: tensors can be read, whatever the script's stream waits for."""
        ask, aside = self._asks[threading.get_ident()]
        if aside:
            self._context.device.bind_thread()

        def warn(text: str) -> None:
            self._context.link.send(ev.Caveat(ask.request, text))

        with never_stuck(self._context.device, ask.stalled, warn):
            yield

    @contextlib.contextmanager
    def as_cell(self, up: int = 0) -> Iterator[dict[str, Any]]:
        """Inside a question: the script's variables, with output and interrupts as in a cell."""
        thread = threading.get_ident()
        ask, aside = self._asks[thread]
        place = self.place.outer(up)
        extras = {"_stage": self._stages.objects, "display": self._display}
        with contextlib.ExitStack() as stack:
            if not aside:
                stack.callback(self._stdout.flush)
                stack.callback(self._stderr.flush)
                stack.enter_context(contextlib.redirect_stdout(self._stdout))
                stack.enter_context(contextlib.redirect_stderr(self._stderr))
            namespace = stack.enter_context(place.namespace(extras))
            stack.callback(self._pauses.cell_threads.discard, thread)
            self._pauses.cell_threads.add(thread)
            # Last, since the kernel may answer it with an interrupt. No status has to precede it.
            self._context.link.send(ev.CellBegan(ask.request))
            yield namespace

    def execute(self, code: str, namespace: dict[str, Any]) -> Any:
        """Run statements and return the value of the last, if it is an expression."""
        name = f"<cell {next(self._numbers)}>"
        linecache.cache[name] = (len(code), None, code.splitlines(keepends=True), name)
        scripts_error = sys.exc_info()[1]  # a failed rank runs its cells while handling that
        try:
            tree: Any = parse_python(code, name)
            last = None
            if tree.body and isinstance(tree.body[-1], ast.Expr):
                last = tree.body.pop()
            exec(compile(tree, name, "exec"), namespace)
            return last and eval(compile(ast.Expression(last.value), name, "eval"), namespace)
        except BaseException as error:
            frames.unchain(error, scripts_error)
            raise

    @question
    def cell(self, code: str, up: int = 0) -> None:
        with self.as_cell(up) as namespace, new_figures() as figures:
            if asked := split_help(code):
                print(help_text(self.execute(asked[0], namespace), with_source=asked[1]))
                return
            value = self.execute(code, namespace)
            if value is None or code.rstrip().endswith(";"):
                shown = []
            else:
                shown = [value]
            self._display(*shown, *(figure for figure in figures() if figure is not value))

    @question
    def evaluate(self, code: str) -> Any:
        with self.as_cell() as namespace:
            return pack(self.execute(code, namespace))

    @side_question
    def complete(self, text: str, up: int) -> list[str]:
        frame = self.place.outer(up).frame
        names = vars(sys.modules["__main__"])
        if frame is not None:
            names = {**frame.f_globals, **frame.f_locals}
            forget_later(frame)
        return completions(text, {"_stage": self._stages.objects, **names})

    @question
    def assign(self, pickled: bytes) -> None:
        with self.as_cell() as namespace:
            namespace.update(loads(pickled))

    @side_question
    def stacks(self) -> list[Stack]:
        live, place = frames.other_threads_frames(), self._pauses.place
        threads = [t for t in threading.enumerate() if not t.name.startswith("nbdist-")]
        stacks = [frames.describe_stack(t.name, live.get(t.ident or 0)) for t in threads]
        if place is not None and place.error is not None and not self._pauses.cell_threads:
            stacks[0] = Stack(stacks[0].thread, frames.describe_error(place.error).frames)
        return stacks

    def _display(self, *values: Any, raw: bool = False, **_: Any) -> None:
        ask, _aside = self._asks[threading.get_ident()]
        for value in values:
            bundle = value if raw else bundle_of(value)
            self._stdout.flush()
            self._context.emit(ev.Displayed(ask.request, bundle))

    def _take_over_display(self, module: ModuleType) -> None:
        def display(original: Any, /, *values: Any, **options: Any) -> Any:
            if self.interruptible:
                return self._display(*values, **options)
            return original(*values, **options)

        wrap(module, "display", display)
