"""A run that comes from a recording. While its ranks live, their events keep it up to date."""

import contextlib
import io
import itertools
import os
import shlex
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from nbdist.cluster.sessions.base import BaseSession
from nbdist.cluster.transport.connection import Connection
from nbdist.errors import NbdistError
from nbdist.launching import LaunchSpec
from nbdist.launching.spec import decode_spec
from nbdist.machine import live_runs
from nbdist.protocol import reopening as messages
from nbdist.protocol.events import Notice
from nbdist.protocol.program import Program
from nbdist.protocol.verdict import Verdict
from nbdist.protocol.version import __version__
from nbdist.recording import container
from nbdist.recording.reading import Replay, read_header, read_recording


class OpenedSession(BaseSession):
    def __init__(self, file: Path, *, drives: bool) -> None:
        super().__init__([])
        self.file = file
        self.pause_id = 0
        self.final: Verdict | None = None  # as the recording has it
        self._connection: Connection | None = None
        self._ids = itertools.count(1)
        self._returned: dict[int, messages.Returned | None] = {}  # None until it has
        self._progress: dict[int, Any] = {}
        self._replay = Replay(file.name)
        self.state = self._replay.state
        self.unreachable: str | None = None  # why, if its ranks may live
        run_id = read_header(file).id
        if (run := live_runs.find(run_id)) is not None:
            try:
                self._connect(run, run_id, drives)
                return
            except NbdistError as error:
                where = f"on {run.host} (pid {run.pid})"
                self.unreachable = f"The run {where} cannot be reached. {error}"
        recording = read_recording(file)
        with self.lock:
            self.state, self.final = recording.state, recording.verdict
            if self.unreachable and self.final is None:
                self._tell(self.unreachable)
            self._become_recording()

    @property
    def connected(self) -> bool:
        return self._connection is not None

    def _connect(self, run: live_runs.LiveRun, run_id: str, drives: bool) -> None:
        who = f"pid {os.getpid()} on {socket.gethostname()}"
        visitor = messages.Visitor(run_id, __version__, who, drives)
        self._connection = Connection(run.address, self._receive)
        self._connection.start()
        try:
            other = self.call("hello", msgspec.structs.asdict(visitor))
        except BaseException:
            self._hang_up()
            raise
        if other is not None:
            self._tell(messages.driven_by(other))

    def disconnect(self) -> None:
        """The run stays as it is, and another notebook may drive it at once."""
        with contextlib.suppress(NbdistError):
            self.call("goodbye", {})
        self._hang_up()

    def _hang_up(self) -> None:
        with self.lock:
            if self._connection is not None:
                self._connection.hang_up()
            self.lock.wait_for(lambda: self._connection is None)

    def call(
        self, name: str, arguments: dict[str, Any], progress: Callable[[Any], None] | None = None
    ) -> Any:
        with self.lock:
            if self._connection is None:
                raise NbdistError(self.why_not())
            number = next(self._ids)
            self._returned[number] = None
            self._connection.send(None, messages.Call(number, name, arguments))
            try:
                while (returned := self._returned[number]) is None and self.connected:
                    self.lock.wait_for(lambda: self._has_news(number))
                    if progress is not None and number in self._progress:
                        progress(self._progress.pop(number))
            finally:
                del self._returned[number]
                self._progress.pop(number, None)
        if returned is None:
            raise NbdistError("The connection to the run has closed.")
        if returned.problem is not None:
            raise NbdistError(returned.problem)
        return returned.value

    def _has_news(self, number: int) -> bool:
        return bool(self._returned[number] or number in self._progress or not self.connected)

    def why_not(self) -> str:
        command = (self.state.job or self.state).command
        return (
            f"This is the recording {self.file.name}, which has no ranks to ask or to move. "
            f"`%dist_launch {command}` starts the run again."
        )

    def _tell(self, notice: str) -> None:
        with self.lock:
            self.state.apply(Notice(notice), self.state.now)

    def _become_recording(self) -> None:
        """Nothing in a recording is ever run, so its launch is only described."""
        state = self.state
        program = Program("script", state.title)
        self.spec = LaunchSpec(
            program,
            state.command,
            len(state.ranks),
            state.device,
            sys.executable,
            "",
            recorded=True,
        )

    # On the connection's thread

    def _receive(self, news: messages.News | None) -> None:
        with self.lock:
            match news:
                case messages.Launched():
                    self.spec = decode_spec(news.spec)
                    self.masker.secrets.add(news.secrets)
                case messages.History():
                    history = io.BytesIO(news.recording)
                    container.next_member(history)
                    self._replay.read(history)
                    self.state = self._replay.state
                case messages.Update():
                    self._take(news)
                case messages.Progressed() if news.call in self._returned:
                    self._progress[news.call] = news.value
                case messages.Returned() if news.call in self._returned:
                    self._returned[news.call] = news
                case None:
                    self._connection = None
                    self._after_the_connection()
            self.lock.notify_all()

    def _take(self, update: messages.Update) -> None:
        for entry in container.entries_in(update.entries):
            self._replay.apply(entry)
            self.state = self._replay.state
            for listener in self.listeners:
                listener(entry)
        self.state.advance(update.now)
        self.pause_id = update.pause_id

    def _after_the_connection(self) -> None:
        cut_off = None
        if not self.state.stopped:
            again = f"`%dist_open {shlex.quote(str(self.file))}`"
            cut_off = f"The connection to the run has closed. If it lives, {again} connects again"
        self._replay.finish(self.file.name, cut_off)
        self.pause_id += 1
        self._become_recording()
