"""The thread that takes the kernel's commands while the script has the main one."""

import contextlib
import functools
import select
import threading
import time
from collections.abc import Callable
from typing import Any

import msgspec

from nbdist.protocol import commands as cmd
from nbdist.protocol.events import Answered
from nbdist.rank.core.cells import Cells
from nbdist.rank.core.context import Context
from nbdist.rank.core.pausing import PauseController
from nbdist.rank.core.status import StatusReporter
from nbdist.rank.introspect.frames import describe_error


class Agent:
    def __init__(
        self,
        context: Context,
        pauses: PauseController,
        cells: Cells,
        status: StatusReporter,
        on_disconnect: Callable[[], None],
        leave: Callable[[], None],
    ) -> None:
        self._context, self._pauses, self._cells, self._status = context, pauses, cells, status
        self._on_disconnect, self._leave = on_disconnect, leave
        self._unanswered: set[int] = set()
        self._questions = {
            name: getattr(observer, name)
            for observer in context.observers
            for name, method in vars(type(observer)).items()
            if hasattr(method, "answers")
        }

    def start(self) -> None:
        threading.Thread(target=self._run, name="nbdist-agent", daemon=True).start()

    def _run(self) -> None:
        context, incoming = self._context, select.poll()
        incoming.register(context.link, select.POLLIN)
        next_beat = 0.0
        while True:
            self._status.heartbeat()
            stopped = self._pauses.place is not None and not self._unanswered
            if stopped:
                wait = 1.0
            else:
                wait = max(0.0, next_beat - time.monotonic())
            if incoming.poll(wait * 1000):
                try:
                    command = context.link.receive()
                except (EOFError, OSError):
                    return self._on_disconnect()
                self._obey(command)
            elif not stopped:
                self._status.beat()
                next_beat = time.monotonic() + self._status.interval

    def _obey(self, command: cmd.RankCommand) -> None:
        pauses = self._pauses
        match command:
            case cmd.Resume():
                self._answer(command, lambda: pauses.resume(command.goal, command.seen))
            case cmd.Pause():
                self._answer(command, lambda: pauses.request_pause(command.at_once))
            case cmd.Break():
                self._answer(command, lambda: self._break(command.script_too))
            case cmd.Order():
                self._answer(command, lambda: self._questions[command.name](*command.arguments))
            case cmd.Leave():
                self._leave()
            case cmd.Ask():
                self._ask(command)

    def _break(self, script_too: bool) -> None:
        self._pauses.break_in(script_too)
        self._cells.interrupt_aside()

    def _ask(self, ask: cmd.Ask) -> None:
        cells = self._cells
        in_place = getattr(self._questions.get(ask.question), "answers", None) == "in place"

        def consult(aside: bool) -> Any:
            gpu = cells.using_gpu() if in_place else contextlib.nullcontext()
            with cells.answering(ask, aside=aside), gpu:
                return self._questions[ask.question](**ask.arguments)

        self._unanswered.add(ask.request)
        job = functools.partial(self._answer, ask, functools.partial(consult, False))
        if not (in_place and self._pauses.submit(job)):
            job = functools.partial(self._answer, ask, functools.partial(consult, True))
            threading.Thread(target=job, name="nbdist-aside", daemon=True).start()

    def _answer(self, command: cmd.RankCommand, work: Callable[[], Any]) -> None:
        try:
            value = msgspec.to_builtins(work(), builtin_types=[bytes])
            self._context.emit(Answered(command.request, value))
        except BaseException as error:  # a cell may raise anything, SystemExit included
            self._context.emit(Answered(command.request, error=describe_error(error)))
        finally:
            self._unanswered.discard(command.request)
