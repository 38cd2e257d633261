"""The runtime of a process that is only watched: held only on request, never ended."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from nbdist.errors import NbdistError
from nbdist.machine.address_file import waiting_notebook
from nbdist.machine.addresses import Endpoint
from nbdist.protocol import events as ev
from nbdist.protocol.commands import Assignment
from nbdist.protocol.nodes import AttachRequested
from nbdist.protocol.silent import FirstSteps
from nbdist.rank.attached.connect import ask_to_attach
from nbdist.rank.attached.endings import Endings
from nbdist.rank.attached.groups import AttachedGroups, place_asked_for
from nbdist.rank.attached.probes import AttachedFailureProbe, Callers, GroupSettings
from nbdist.rank.attached.rejoining import new_notebooks
from nbdist.rank.breaks.breakpoints import Breakpoints
from nbdist.rank.breaks.source import SourceQuestions
from nbdist.rank.core.dispatch import CollectiveInterceptor
from nbdist.rank.core.gloo import GlooEnding
from nbdist.rank.core.nccl import NcclWaits
from nbdist.rank.core.patching import arguments_of
from nbdist.rank.core.runtime import Runtime
from nbdist.rank.core.status import StatusReporter
from nbdist.rank.files import FileWatch, LoadWatch, SaveWatch
from nbdist.rank.introspect.backends import C10D
from nbdist.rank.introspect.cuda import cuda_is_started
from nbdist.rank.introspect.modules import names_in
from nbdist.rank.loaders import LoaderWatch, SplitLayerWatch
from nbdist.rank.memory import MemoryWatch
from nbdist.rank.probes.cuda import CudaProbe
from nbdist.rank.probes.software import SecretsProbe, VersionsProbe
from nbdist.rank.setup import SettingsReporter, SourceReporter
from nbdist.rank.silent import FirstStepsWatch, NonFiniteWatch
from nbdist.rank.silent.uninitialised import UninitialisedWatch
from nbdist.rank.stepping.compare import Comparing
from nbdist.rank.stepping.save_hooks import SaveHooks
from nbdist.rank.stepping.setup_hooks import SetupHooks
from nbdist.rank.stepping.training_hooks import TrainingHooks
from nbdist.rank.steps import StepRecorder

# Set in a process that has attached, whose helpers inherit its LOCAL_RANK without being ranks.
_PARENT_ATTACHED = "NBDIST_ATTACHED"

_TOO_LATE = (
    "The job had made its process group before it attached, so it is checked for NaN but not for "
    "other silent faults."
)

# Only what looks on. The rest takes over the script.
FEATURES = (
    CollectiveInterceptor,
    MemoryWatch,
    GroupSettings,
    GlooEnding,
    NcclWaits,
    SetupHooks,
    TrainingHooks,
    Comparing,
    LoaderWatch,
    SplitLayerWatch,
    FirstStepsWatch,
    NonFiniteWatch,
    SaveHooks,
    StepRecorder,
    UninitialisedWatch,
    FileWatch,
    LoadWatch,
    SaveWatch,
    SecretsProbe,
    VersionsProbe,
    AttachedFailureProbe,
    CudaProbe,
    Breakpoints,
    SourceQuestions,
    SourceReporter,
    SettingsReporter,
    Callers,
)


class AttachedRuntime(Runtime):
    groups: AttachedGroups

    def __init__(self) -> None:
        self._joining = threading.RLock()
        self._late = False  # it joined after its group was made, so its first steps were not seen
        self._waiting = False  # it is to join as soon as it makes a group
        endings = functools.partial(Endings, join_if_waiting=self.join_if_waiting)
        super().__init__([*FEATURES, endings], AttachedGroups)
        os.register_at_fork(after_in_child=self._forked)

    def patch(
        self,
        module: str,
        path: str,
        around: Callable[..., Any],
        feature: str,
        *,
        compiled_too: bool = True,
    ) -> None:
        """Others may have imported the function by name already."""
        original = names_in(sys.modules.get(module)).get(path)
        super().patch(module, path, around, feature, compiled_too=compiled_too)
        if original is not None:
            wrapper = getattr(sys.modules[module], path)
            for names in map(names_in, list(sys.modules.values())):
                if names.get(path) is original:
                    names[path] = wrapper

    def attach_on_first_group(self) -> None:
        self._waiting = True
        self.patch(C10D, "init_process_group", self._join_first, "Attaching")
        self.patch(C10D, "_new_process_group_helper", self._join_first, "Attaching")
        if {"RANK", "LOCAL_RANK"} <= os.environ.keys() and _PARENT_ATTACHED not in os.environ:
            self.join_if_waiting(None)

    def _join_first(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._waiting and not self.connected:
            given = arguments_of(call, args, kwargs)
            given = {"rank": given.get("group_rank"), "world_size": given.get("group_size")} | given
            self.join_if_waiting(*place_asked_for(given))
        return call(*args, **kwargs)

    def join_if_waiting(self, rank: int | None, world_size: int | None = None) -> None:
        if self._waiting and not self.connected:
            try:
                self._waiting = self.join(None, rank, world_size)
            except NbdistError as error:
                self._waiting = _run_unwatched(error)

    def join(self, address: str | None, rank: int | None, world_size: int | None = None) -> bool:
        notebook = waiting_notebook(address)
        with self._joining:
            if self.connected:
                return True
            try:
                if notebook is None:
                    raise NbdistError("No notebook is waiting; run %dist_attach first.")
                self._join(notebook, _introduce(rank, world_size), can_hold=True)
            except NbdistError as error:
                return _run_unwatched(error)
        if self.plan.watch.hold_at_start:
            self.pauses.hold_at_start()
        return True

    def _join(self, notebook: Endpoint, who: AttachRequested, *, can_hold: bool) -> None:
        link, assignment = ask_to_attach(notebook, who)
        os.environ[_PARENT_ATTACHED] = "1"
        self._late = C10D in sys.modules and sys.modules[C10D].is_initialized()
        self.collectives.forget()
        self.attach(link, _with_own_place(assignment), functools.partial(self._leave, notebook))
        if not (can_hold and self.plan.watch.hold_at_start):
            self.emit(ev.Resumed())
        if self._late:
            self.emit(ev.Notice(_TOO_LATE))
        self.groups.announce_existing()

    def emit(self, event: ev.Event) -> None:
        if not (self._late and isinstance(event, FirstSteps)):
            super().emit(event)

    def _leave(self, notebook: Endpoint) -> None:
        """The notebook is gone, and the job runs on. This is on the agent's thread."""
        self._waiting = False
        self._detach()
        self.pauses.resume_freely()
        for another in new_notebooks(notebook):
            with self._joining, contextlib.suppress(NbdistError):
                if not self.connected:
                    self._join(another, _introduce(None, None), can_hold=False)
                return

    def _forked(self) -> None:
        """The child may attach in its turn, and threads that it lacks may have held these locks."""
        self.pauses.reset()
        self.status = StatusReporter(self, self.stages, self.collectives, self.groups)
        self._joining = threading.RLock()


def _with_own_place(assignment: Assignment) -> Assignment:
    """Its place on its machine is for its own launcher to say."""
    names = ("LOCAL_RANK", "LOCAL_WORLD_SIZE")
    env = {name: os.environ[name] for name in names if os.environ.get(name, "").isdecimal()}
    return replace(assignment, plan=replace(assignment.plan, env={"LOCAL_WORLD_SIZE": "1"} | env))


def _run_unwatched(error: NbdistError) -> bool:
    print(
        f"nbdist: {error} Process {os.getpid()} continues unwatched.", file=sys.stderr, flush=True
    )
    return False


def _introduce(rank: int | None, world_size: int | None) -> AttachRequested:
    own, size = place_asked_for({})
    c10d = sys.modules.get(C10D)
    if c10d is not None and c10d.is_initialized():
        own, size = c10d.get_rank(), c10d.get_world_size()
    if rank is not None and rank != own:
        own, size = rank, None
    title = ""
    if sys.argv and sys.argv[0] != "-c":
        title = Path(sys.argv[0]).name
    if title == "default_worker.py":
        title = "Ray workers"
    else:
        title = title or "python"
    return AttachRequested(os.getpid(), title, own, world_size or size, cuda_is_started())
