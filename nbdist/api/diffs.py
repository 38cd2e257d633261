"""Comparing two runs."""

import contextlib
import os

from nbdist.api.cluster import Cluster, core_of
from nbdist.api.runs import current, is_current_recording
from nbdist.diagnose.diff import Diff, diff_runs
from nbdist.errors import NbdistError
from nbdist.recording.reading import read_state
from nbdist.state import RunState

Run = Cluster | str | os.PathLike[str]


def diff(a: Run, b: Run | None = None) -> Diff:
    """What differs between two runs, and the first step at which they part.

    Each is a `Cluster` or the path of a recording. `b` defaults to the current run.
    """
    if b is None and isinstance(a, str | os.PathLike) and is_current_recording(a):
        raise NbdistError(
            f"{a} is the recording of the current run, and follows it through restarts. To compare "
            "the run before a restart with the one after it, first keep it with %dist_save FILE."
        )
    with contextlib.ExitStack() as locks:
        runs = {"A": a, "B": current() if b is None else b}
        # Files first, so that a live run does not wait while one is read.
        order = sorted(runs, key=lambda label: isinstance(runs[label], Cluster))
        states = {label: _state_of(label, runs[label], locks) for label in order}
        return diff_runs(states["A"], states["B"])


def _state_of(label: str, run: Run, locks: contextlib.ExitStack) -> RunState:
    if isinstance(run, Cluster):
        locks.enter_context(core_of(run).lock)
        state = core_of(run).state
    elif isinstance(run, str | os.PathLike):
        state = read_state(run)
    else:
        raise NbdistError(f"A run is a Cluster or the path of a recording, not {run!r}.")
    if not (state.sources or state.steps.ranks or state.status in ("failed", "finished")):
        raise NbdistError(
            f"Run {label} has not begun its script, so there is nothing to compare: let it run "
            "first, as with %dist_continue."
        )
    return state
