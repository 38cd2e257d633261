"""One rank: the parts around the script, and the script's run from start to end."""

import faulthandler
import functools
import os
import signal
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NoReturn

from nbdist.log import log_bug
from nbdist.protocol import blackbox
from nbdist.protocol import events as ev
from nbdist.protocol.commands import Assignment
from nbdist.protocol.program import RankPlan
from nbdist.protocol.records import RankMemory, innermost_user_frame
from nbdist.protocol.sources import is_users
from nbdist.rank import script
from nbdist.rank.agent import Agent
from nbdist.rank.cells import Cells
from nbdist.rank.collectives import Collectives
from nbdist.rank.compare import Comparing
from nbdist.rank.debugger import Debugger
from nbdist.rank.device import Device, is_sticky
from nbdist.rank.dynamo import skip_our_files, uncompiled
from nbdist.rank.frames import describe_error, raised_in
from nbdist.rank.gate import Gate
from nbdist.rank.groups import Groups
from nbdist.rank.link import Link
from nbdist.rank.memory import MemoryWatch
from nbdist.rank.nccl import NcclEnding, NcclWaits
from nbdist.rank.observer import Observer
from nbdist.rank.patching import ImportWatcher, wrap
from nbdist.rank.place import Place
from nbdist.rank.probes import PROBES
from nbdist.rank.pulses import Pulses
from nbdist.rank.recovery import Recovery
from nbdist.rank.rehearsal import Rehearsal
from nbdist.rank.setup_hooks import SetupHooks
from nbdist.rank.silent import FirstStepsWatch, NonFiniteTracing, NonFiniteWatch
from nbdist.rank.stages import SETTLE_WHEN_PASSING, Stages
from nbdist.rank.training_hooks import TrainingHooks
from nbdist.rank.trials import Trials
from nbdist.rank.warmth import Warmth

# Observers that no other part needs to reach.
FEATURES: tuple[type[Observer], ...] = (
    SetupHooks,
    TrainingHooks,
    NcclWaits,
    NcclEnding,
    Debugger,
    *PROBES,
    Comparing,
    FirstStepsWatch,
    NonFiniteWatch,
    NonFiniteTracing,
    Rehearsal,
    Trials,
)


class Runtime:
    """Made before any library is imported. In a warm rank, that was before the fork."""

    current: "Runtime | None" = None

    assignment: Assignment
    link: Link

    def __init__(self) -> None:
        self.attached = False  # False in the template and in forked children, where hooks are inert
        self.wrappers: weakref.WeakSet[Any] = weakref.WeakSet()  # what `distribute` returned
        self._early_notices: list[str] = []
        self.imports = ImportWatcher(self.switch_off)
        self.device = Device()
        self.gate, self.stages, self.pulses = Gate(self), Stages(self), Pulses(self)
        self.cells, self.warmth = Cells(self), Warmth(self)
        self.groups, self.collectives = Groups(self), Collectives(self)
        self.recovery = Recovery(self)
        self.memory_watch = MemoryWatch(self)
        self.observers = self._assemble()
        self._listeners: dict[str, list[Observer]] = defaultdict(list)
        for observer in self.observers:
            observer.install()
            for name in vars(type(observer)).keys() & vars(Observer).keys():
                self._listeners[name].append(observer)
        self.imports.when_imported("torch._dynamo.trace_rules", skip_our_files, "torch.compile")

    def _assemble(self) -> list[Observer]:
        core = [self.cells, self.warmth, self.groups, self.collectives, self.recovery]
        return [*core, self.memory_watch, *(feature(self) for feature in FEATURES)]

    @property
    def plan(self) -> RankPlan:
        return self.assignment.plan

    @property
    def in_script(self) -> bool:
        """Whether the calling code belongs to this rank's script, and not to a cell or a worker."""
        return self.attached and not self.cells.answering_here

    def patch(self, module: str, path: str, around: Callable[..., Any], feature: str) -> None:
        """Once `module` is imported, send calls of `path` to `around(original, *args, **kw)`."""

        def apply(imported: object) -> None:
            wrap(imported, path, around)

        self.imports.when_imported(module, apply, feature)

    def emit(self, event: ev.Event) -> None:
        if self.attached:
            self.pulses.flush()
            self.link.send(event)

    @uncompiled
    def notify(self, hook: str, *args: Any) -> None:
        for observer in self._listeners[hook]:
            try:
                getattr(observer, hook)(*args)
            except Exception as error:
                self._listeners[hook] = [o for o in self._listeners[hook] if o is not observer]
                self.switch_off(f"{type(observer).__name__}.{hook}", error)

    def switch_off(self, feature: str, error: Exception) -> None:
        if is_sticky(error):  # the script's own error, which it is about to meet as well
            return
        problem = f"{feature} is switched off on this run: {type(error).__name__}: {error}"
        notice = f"{problem}. {log_bug(problem, error)}"
        if self.attached:
            self.emit(ev.Notice(notice))
        else:
            self._early_notices.append(notice)

    def memory(self) -> RankMemory:
        memory = self.device.memory()
        for observer in self._listeners["amend_memory"]:
            memory = observer.amend_memory(memory)
        return memory

    def attach(self, link: Link, assignment: Assignment, on_disconnect: Callable[[], None]) -> None:
        """Become a rank."""
        self.link, self.assignment, self.attached = link, assignment, True
        Runtime.current = self
        os.register_at_fork(after_in_child=self._detach)
        self._stacks = blackbox.stacks_file(assignment.folder, self.plan.rank).open("a")
        faulthandler.enable(self._stacks)
        faulthandler.register(blackbox.DUMP_SIGNAL, self._stacks)
        threading.excepthook = functools.partial(self._thread_failed, threading.excepthook)
        self.gate.listen()
        self.notify("start")
        self.emit(ev.Ready(os.getpid(), warm=self.warmth.preloaded_roots is not None))
        for notice in self._early_notices:
            self.emit(ev.Notice(notice))
        Agent(self, on_disconnect).start()

    def _detach(self) -> None:
        if self.attached:
            self.attached = False
            self.link.close()
            if faulthandler.is_enabled():
                faulthandler.enable(2)  # a worker's crash is not its rank's

    def _thread_failed(self, usual_hook: Callable[[Any], object], failure: Any) -> None:
        error = failure.exc_value
        if isinstance(error, Exception):
            name = failure.thread.name if failure.thread else "a thread"
            self.emit(ev.ThreadFailed(name, describe_error(error), self.stages.position(error)))
        usual_hook(failure)

    def run_script(self) -> None:
        """Returns, or raises, only in a child that the script forked."""
        if self.plan.program.kind != "idle":
            self.gate.hold_at_start()
        try:
            script.run(self.plan.program, self.plan.device)
            if self.attached:
                self.device.settle(SETTLE_WHEN_PASSING)  # its last kernels may yet fail
        except BaseException as error:
            if not self.attached:
                raise
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch's raises when a worker has died
            self.gate.stop_if_broken_off()
            if isinstance(error, SystemExit) and error.code in (None, 0):
                self._finish(_place_of(error))
            self._fail(error)
        if self.attached:
            self._finish(Place(None))

    def _finish(self, place: Place) -> NoReturn:
        if self.plan.program.kind == "idle":
            self.gate.stop(place, ev.Paused("stage", None))
        self.notify("finished")
        script.wind_up()
        where = innermost_user_frame(describe_error(place.error).frames) if place.error else None
        self.gate.stop(Place(place.frame), ev.Finished(where))

    def _fail(self, error: BaseException) -> NoReturn:
        failed = ev.Failed(describe_error(error), self.stages.position(error))
        self.notify("failed", error)
        sys.last_value = error
        self.gate.stop(_place_of(error), failed)


def _place_of(error: BaseException) -> Place:
    frames = [frame for frame, _ in raised_in(error) if is_users(frame.f_code.co_filename)]
    return Place(frames[-1] if frames else None, error)
