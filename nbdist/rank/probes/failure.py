"""Examines an exception at the last moment at which the rank is sure to be able to."""

import faulthandler
import functools
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import msgspec

from nbdist.protocol import crash_files
from nbdist.protocol.evidence import (
    AboutToExit,
    ErrorNote,
    Swallowed,
    WaitingOnDeadThread,
    error_key,
)
from nbdist.protocol.records import Collective
from nbdist.protocol.user_code import is_users
from nbdist.rank.core.observer import Observer
from nbdist.rank.introspect.backends import C10D
from nbdist.rank.introspect.frames import (
    MAX_CAUSES,
    cause_of,
    describe,
    describe_error,
    failure_in_hand,
    main_frame,
    outwards,
    raised_in,
    user_frame,
    users_line,
)
from nbdist.rank.probes import caught_errors, graph, host, model, names, sharding
from nbdist.rank.probes.error_context import ErrorContext, Probe
from nbdist.rank.probes.source import variables

Examiner = Callable[[ErrorContext], Iterable[ErrorNote]]

EXAMINERS: tuple[Examiner, ...] = (
    model.operands,
    model.model_facts,
    model.bad_index,
    model.lora_targets,
    graph.graph_cut,
    sharding.sharded_weight,
    names.missing_name,
    host.bad_usage,
    host.free_space,
    host.port_holder,
)

# These end a process with no traceback. Schedulers send them, and limits raise them.
_SILENT_SIGNALS = ("SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU")
_STRANDED_AFTER = 0.5


class FailureProbe(Observer):
    def install(self) -> None:
        self._handled: set[object] = set()
        feature = "Diagnosis of ranks that leave"
        self.runtime.patch(C10D, "destroy_process_group", self._destroy, feature)
        for printer in ("print_exception", "format_exception"):
            self.runtime.patch("traceback", printer, self._print, feature)
        self.runtime.patch("os", "_exit", self._exit, feature)
        self.runtime.patch("os", "kill", self._kill, feature)

    def start(self) -> None:
        threading.excepthook = functools.partial(self._thread_failed, threading.excepthook)
        self._stacks = crash_files.stacks_file(
            self.runtime.assignment.folder, self.runtime.plan.rank
        ).open("a")
        for number in _left_at_default():
            faulthandler.register(number, self._stacks, chain=True)
        os.register_at_fork(after_in_child=_stop_dumping)
        caught_errors.listen_to_output(self._note_caught)

    def failed(self, error: BaseException) -> None:
        self._examine(error)

    def before_collective(self, call: Collective, tensors: list[Any]) -> None:
        """In `except` or `finally`, the call may never return."""
        if isinstance(error := sys.exc_info()[1], Exception):
            self._examine_once(error)

    def _examine_once(self, error: Exception) -> None:
        if self._is_new(error, "examined"):
            self._examine(error)

    def _is_new(self, error: Exception, purpose: str) -> bool:
        """A script that often catches errors pays once for each line that raises them."""
        origin = (purpose, type(error), *((frame.f_code, line) for frame, line in raised_in(error)))
        new = origin not in self._handled
        self._handled.add(origin)
        return new

    def _examine(self, error: BaseException | None) -> None:
        stateful = [probe.examine for probe in self.runtime.observers if isinstance(probe, Probe)]
        for _ in range(MAX_CAUSES + 1):
            if error is None:
                return
            context = ErrorContext(self.runtime, error)
            for examiner in (*EXAMINERS, *stateful):
                self._run(examiner, context)
            error = cause_of(error)

    def _run(self, examiner: Examiner, context: ErrorContext) -> None:
        about = error_key(context.record.type, context.message)
        try:
            for note in examiner(context):
                self.runtime.emit(msgspec.structs.replace(note, about=about))
        except Exception as error:  # the objects are the user's, and may be anything
            self.runtime.switch_off(f"The probe {examiner.__qualname__}", error)

    def _print(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """`traceback.print_exc` and `logging.exception` both come through here."""
        self._note_caught(with_traceback=True)
        return call(*args, **kwargs)

    def _note_caught(self, *, with_traceback: bool = False) -> None:
        error = sys.exc_info()[1]
        if not (self.runtime.in_script and isinstance(error, Exception) and error.__traceback__):
            return
        frame = error.__traceback__.tb_frame
        if not is_users(frame.f_code.co_filename):
            return
        new = self._is_new(error, "caught")
        if not (self._is_new(error, "traced") if with_traceback else new):
            return
        handler = caught_errors.handler_in(frame)
        if handler is None:  # `finally` or `with` is letting it through
            return
        unforeseen = with_traceback or caught_errors.catches_all(handler)
        # A handler in a loop skips one batch. Any other may be skipping the rest of the script.
        gives_up = unforeseen and not caught_errors.in_loop(frame)
        if gives_up:
            self._examine_once(error)
        position, last = self.runtime.stages.position(error), self.runtime.collectives.last
        where = describe(frame, handler.lineno)
        self.runtime.emit(Swallowed(describe_error(error), position, last, where, gives_up))

    def _destroy(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.runtime.in_script and failure_in_hand() is not None:
            self._leave("destroy_process_group")
        return call(*args, **kwargs)

    def _exit(self, call: Callable[..., Any], /, status: int) -> Any:
        if self.runtime.in_script and status and user_frame(sys._getframe()):
            self._leave("os._exit")
        return call(status)

    def _kill(self, call: Callable[..., Any], pid: int, number: int, /) -> Any:
        if self.runtime.in_script and pid == os.getpid() and number and _is_unhandled(number):
            self._leave("os.kill")
        return call(pid, number)

    def _leave(self, how: Any) -> None:
        error = failure_in_hand()
        self._examine(error)
        where, position = users_line(), self.runtime.stages.position(error)
        self.runtime.emit(
            AboutToExit(how, where, position, None if error is None else describe_error(error))
        )

    def _thread_failed(self, usual_hook: Callable[[Any], object], failure: Any) -> None:
        if self.runtime.connected and isinstance(failure.exc_value, Exception):
            self._examine(failure.exc_value)
            if WaitingOnDeadThread not in self._handled:
                self._handled.add(WaitingOnDeadThread)
                threading.Thread(target=self._watch_main, name="nbdist-main", daemon=True).start()
        usual_hook(failure)

    def _watch_main(self) -> None:
        before = None
        while not self.runtime.pauses.final:
            time.sleep(_STRANDED_AFTER)
            waiting = _endless_wait()
            if waiting is not None and waiting is before:
                if where := describe(user_frame(waiting)):
                    self.runtime.emit(WaitingOnDeadThread(where))
                return
            before = waiting


def _endless_wait() -> FrameType | None:
    """The main thread's frame, if it waits with no timeout and no thread of the user's is left."""
    top, main = main_frame(), threading.main_thread().ident
    if top is None or any(user_frame(f) for t, f in sys._current_frames().items() if t != main):
        return None
    caller = user_frame(top)
    for frame in outwards(top):
        if frame is caller:
            break
        if not frame.f_code.co_filename.endswith(("/threading.py", "/queue.py")):
            return None
    waits = top.f_code is threading.Condition.wait.__code__
    if waits and variables(top).get("timeout") is None:
        return top
    return None


def _is_unhandled(number: int) -> bool:
    return not callable(handler := signal.getsignal(number)) and handler != signal.SIG_IGN


def _left_at_default() -> list[signal.Signals]:
    numbers = (signal.Signals[name] for name in _SILENT_SIGNALS)
    return [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]


def _stop_dumping() -> None:
    """A child's end is not its rank's. Handlers that the script has set since must stay."""
    for number in _left_at_default():
        faulthandler.unregister(number)
