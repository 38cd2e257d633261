"""The thread that takes the kernel's commands while the script has the main one."""

import contextlib
import functools
import select
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import msgspec

from nbdist.protocol import commands as cmd
from nbdist.protocol.events import Answered
from nbdist.rank.frames import describe_error

if TYPE_CHECKING:
    from nbdist.rank.runtime import Runtime


class Agent:
    def __init__(self, rank: "Runtime", on_disconnect: Callable[[], None]) -> None:
        self._rank = rank
        self._on_disconnect = on_disconnect
        self._unanswered: set[int] = set()
        self._questions = {
            name: getattr(observer, name)
            for observer in rank.observers
            for name, method in vars(type(observer)).items()
            if hasattr(method, "answers")
        }

    def start(self) -> None:
        threading.Thread(target=self._run, name="nbdist-agent", daemon=True).start()

    def _run(self) -> None:
        rank, incoming = self._rank, select.poll()
        incoming.register(rank.link, select.POLLIN)
        next_beat = 0.0
        while True:
            rank.collectives.heartbeat()
            stopped = rank.gate.place is not None and not self._unanswered
            wait = 1.0 if stopped else max(0.0, next_beat - time.monotonic())
            if incoming.poll(wait * 1000):
                try:
                    command = rank.link.receive()
                except (EOFError, OSError):
                    return self._on_disconnect()
                self._obey(command)
            elif not stopped:
                rank.pulses.beat()
                next_beat = time.monotonic() + rank.pulses.interval

    def _obey(self, command: cmd.RankCommand) -> None:
        gate = self._rank.gate
        match command:
            case cmd.Resume():
                self._answer(command, lambda: gate.resume(command.goal, command.seen))
            case cmd.Pause():
                self._answer(command, lambda: gate.request_pause(command.at_once))
            case cmd.Break():
                self._answer(command, lambda: self._break(command.sever))
            case cmd.Ask():
                self._ask(command)

    def _break(self, sever: bool) -> None:
        self._rank.gate.break_in(script_too=sever)
        self._rank.cells.interrupt_aside()
        if sever:
            self._rank.recovery.sever()

    def _ask(self, ask: cmd.Ask) -> None:
        cells = self._rank.cells
        in_place = getattr(self._questions.get(ask.question), "answers", None) == "in place"

        def consult(aside: bool) -> Any:
            gpu = cells.using_gpu() if in_place else contextlib.nullcontext()
            with cells.answering(ask, aside=aside), gpu:
                return self._questions[ask.question](**ask.arguments)

        self._unanswered.add(ask.request)
        job = functools.partial(self._answer, ask, functools.partial(consult, False))
        if not (in_place and self._rank.gate.submit(job)):
            job = functools.partial(self._answer, ask, functools.partial(consult, True))
            threading.Thread(target=job, name="nbdist-aside", daemon=True).start()

    def _answer(self, command: cmd.RankCommand, work: Callable[[], Any]) -> None:
        try:
            value = msgspec.to_builtins(work(), builtin_types=[bytes])
            self._rank.emit(Answered(command.request, value))
        except BaseException as error:  # a cell may raise anything, SystemExit included
            self._rank.emit(Answered(command.request, error=describe_error(error)))
        finally:
            self._unanswered.discard(command.request)
