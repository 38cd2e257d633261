"""One rank: the parts around the script, and the script's run from start to end."""

import contextlib
import faulthandler
import functools
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any, NoReturn, TypeVar

from nbdist.protocol import crash_files
from nbdist.protocol import events as ev
from nbdist.protocol.commands import Assignment
from nbdist.protocol.records import innermost_user_frame
from nbdist.protocol.user_code import is_users
from nbdist.rank.core import script
from nbdist.rank.core.agent import Agent
from nbdist.rank.core.cells import Cells
from nbdist.rank.core.collectives import Collectives
from nbdist.rank.core.context import Context
from nbdist.rank.core.dynamo import skip_our_files
from nbdist.rank.core.groups import Groups
from nbdist.rank.core.hooks import Hooks
from nbdist.rank.core.leaving import keep_moving
from nbdist.rank.core.link import Link
from nbdist.rank.core.losses import Losses
from nbdist.rank.core.module_calls import ModuleCalls
from nbdist.rank.core.stages import SETTLE_WHEN_PASSING, Stages
from nbdist.rank.core.status import StatusReporter
from nbdist.rank.introspect.frames import describe_error, raised_in, unwrapped
from nbdist.rank.introspect.paused_frame import PausedFrame

Feature = Callable[["Runtime"], Hooks]
SomeFeature = TypeVar("SomeFeature")


class Runtime(Context):
    """Made before any library is imported. In a warm rank, that was before the fork."""

    current: "Runtime | None" = None

    def __init__(self, features: Iterable[Feature], groups: type[Groups] = Groups) -> None:
        super().__init__()
        self.warm = False  # it was forked with its libraries already imported
        self.emitted = 0  # events
        self.prepare_code: Callable[[CodeType], CodeType] = lambda code: code  # the script's
        self.stages = Stages(self)
        self.pauses = self.stages.pauses
        self.cells = Cells(self, self.stages)
        self.collectives = Collectives(self, self.stages)
        self.groups = groups(self, self.collectives)
        self.status = StatusReporter(self, self.stages, self.collectives, self.groups)
        self.module_calls = ModuleCalls(self)
        self.losses = Losses(self)
        own = [self.cells, self.groups, self.collectives, self.module_calls, self.losses]
        self._install([*own, *(feature(self) for feature in features)])
        self.imports.when_imported("torch._dynamo.trace_rules", skip_our_files, "torch.compile")

    def feature(self, kind: type[SomeFeature]) -> SomeFeature:
        return next(observer for observer in self.observers if isinstance(observer, kind))

    @property
    def in_script(self) -> bool:
        return self.connected and not self.cells.answering_here

    def emit(self, event: ev.Event) -> None:
        if self.connected:
            self.emitted += 1
            self.status.flush()
            self.link.send(event)

    def attach(self, link: Link, assignment: Assignment, on_disconnect: Callable[[], None]) -> None:
        """Become a rank."""
        self.link, self.assignment, self.connected = link, assignment, True
        Runtime.current = self
        os.register_at_fork(after_in_child=self._detach)
        self._stacks = crash_files.stacks_file(assignment.folder, self.plan.rank).open("a")
        faulthandler.enable(self._stacks)
        faulthandler.register(crash_files.DUMP_SIGNAL, self._stacks)
        threading.excepthook = functools.partial(self._thread_failed, threading.excepthook)
        self.pauses.listen()
        self.notify("start")
        self.emit(ev.Ready(os.getpid(), warm=self.warm))
        for notice in self._early_notices:
            self.emit(ev.Notice(notice))
        Agent(self, self.pauses, self.cells, self.status, on_disconnect, self.leave).start()

    def leave(self) -> NoReturn:
        """On the agent's thread. The script goes on, and ends, without nbdist."""
        self._detach()
        with contextlib.suppress(Exception):
            self.groups.restore_timeouts()
        keep_moving(self.pauses)

    def _detach(self) -> None:
        if self.connected:
            self.connected = False
            self.link.close()
            if faulthandler.is_enabled():
                faulthandler.enable(2)  # a worker's crash is not its rank's

    def _thread_failed(self, usual_hook: Callable[[Any], object], failure: Any) -> None:
        error = failure.exc_value
        if isinstance(error, Exception):
            name = getattr(failure.thread, "name", "a thread")
            self.emit(ev.ThreadFailed(name, describe_error(error), self.stages.position(error)))
        usual_hook(failure)

    def run_script(self) -> None:
        """Returns, or raises, only in a child that the script forked, or for a real exit."""
        if self.plan.program.kind != "idle":
            self.pauses.hold_at_start()
        try:
            script.run(self, self.prepare_code)
            if self.connected:
                self.device.settle(SETTLE_WHEN_PASSING)  # its last kernels may yet fail
        except BaseException as error:
            if not self.connected:
                raise
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch's raises when a worker has died
            self.pauses.stop_if_broken_off()
            if isinstance(error, SystemExit) and error.code in (None, 0):
                self._finish(place_of(error))
            self.fail(error)
        if self.connected:
            self._finish(PausedFrame(None))

    def _finish(self, place: PausedFrame) -> NoReturn:
        if self.plan.program.kind == "idle":
            self.pauses.stop(place, ev.Paused("stage", None))
        self.notify("finished")
        script.run_exit_handlers(self.assignment.folder)
        where = None
        if place.error:
            where = innermost_user_frame(describe_error(place.error).frames)
        self.pauses.stop(PausedFrame(place.frame), ev.Finished(where))

    def fail(self, error: BaseException) -> NoReturn:
        error = unwrapped(error)
        failed = ev.Failed(describe_error(error), self.stages.position(error))
        self.notify("failed", error)
        sys.last_value = error
        self.pauses.stop(place_of(error), failed)


def place_of(error: BaseException) -> PausedFrame:
    frames = [frame for frame, _ in raised_in(error) if is_users(frame.f_code.co_filename)]
    return PausedFrame(frames[-1] if frames else None, error)
