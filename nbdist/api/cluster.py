"""The handle on a run's ranks."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from nbdist.api.state import State, snapshot
from nbdist.api.timeline import Timeline, timeline_of
from nbdist.cluster import ClusterCore
from nbdist.errors import NbdistError, RankError
from nbdist.operations.baseline import with_baseline
from nbdist.operations.compare import Comparison, compare_ranks
from nbdist.operations.memory import MemoryReport, memory_report
from nbdist.operations.nan_trace import with_nan_trace
from nbdist.operations.pdb_prompt import converse_with_pdb
from nbdist.protocol.breakpoints import LineMode
from nbdist.protocol.records import Stack
from nbdist.protocol.verdict import Verdict


class Cluster:
    """Ranks that run a script under the debugger. Get one from `nbdist.launch`.

    They start in the background and are held before the script's first line. Calls that take
    `wait` return once the ranks have paused, failed, hung or finished; `state.status` says which.
    """

    def __init__(self, core: ClusterCore, /) -> None:
        self._core = core

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        state = self._core.state
        return f"<Cluster {state.title}: {len(state.ranks)} ranks, {state.status}>"

    @property
    def state(self) -> State:
        """Where the ranks stand at this moment. Read it again to see them move."""
        with self._core.lock:
            return snapshot(self._core.state)

    # Moving

    def step(self, stage: str | None = None, *, wait: bool = True) -> None:
        """Run to the end of the next stage, or of the named one."""
        self._core.step(stage, wait=wait)

    def resume(self, *, wait: bool = True, until_step: int | None = None) -> None:
        """Run on to the end, or until this many optimizer steps are done."""
        self._core.resume(wait=wait, until_step=until_step)

    def next(self, mode: LineMode = "over", *, wait: bool = True) -> None:
        """Move the paused ranks by one line: "over" or "into" its calls, or "out" of its own."""
        self._core.next(mode, wait=wait)

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for the ranks to settle; False after `timeout`. A KeyboardInterrupt pauses them."""
        return self._core.wait(timeout)

    def interrupt(self, *, wait: bool = True) -> None:
        """Pause running ranks, and free blocked ones by rebuilding their groups."""
        self._core.interrupt(wait=wait)

    def restart(
        self,
        stage: str | None = None,
        *,
        wait: bool = True,
        cold: bool = False,
        env: Mapping[str, str] | None = None,
    ) -> None:
        """Start again with the code as it is now, and run to `stage` if one is named.

        The variables in `env` are set from now on.
        """
        self._core.restart(stage, wait=wait, cold=cold, env=env)

    def stop(self) -> None:
        """End the ranks and all that they started. `state` and `why()` stay readable."""
        self._core.stop()

    # Breakpoints

    def break_at(
        self, where: str, condition: str | None = None, ranks: Iterable[int] | None = None
    ) -> int:
        """Pause at FILE:LINE, step, step:N, eval, save, spike or suspect. Returns its number.

        It applies to `ranks`, when `condition` is true in their frame. The others stop with them.
        """
        return self._core.break_at(where, condition, ranks)

    def clear_breaks(self, number: int | None = None) -> None:
        """Remove one breakpoint, or all."""
        self._core.clear_breaks(number)

    # Asking

    def why(self, *, baseline: bool = False, trace_nan: bool = False) -> Verdict:
        """The verdict on the run so far. Either flag adds the evidence of a harmless rerun."""
        if baseline and trace_nan:
            raise NbdistError("baseline and trace_nan are different reruns; ask for one at a time.")
        if baseline:
            return with_baseline(self._core)
        if trace_nan:
            return with_nan_trace(self._core)
        return self._core.why()

    def execute(self, code: str, ranks: Iterable[int] | None = None) -> list[str]:
        """Run statements in each live rank's frame, and return what each printed, in order."""
        request = self._core.execute(code, ranks)
        if problem := self._core.problem_with(request):
            raise RankError(problem)
        return ["\n".join(reply.output.lines()) for reply in request.replies.values()]

    def eval(self, expression: str, ranks: Iterable[int] | None = None) -> list[Any]:
        """The expression's value on each live rank, in order. Tensors come as NumPy arrays."""
        return self._core.eval(expression, ranks)

    def push(self, ranks: Iterable[int] | None = None, /, **variables: Any) -> None:
        """Set variables in each live rank's frame."""
        self._core.push(ranks, **variables)

    def compare(self, expression: str) -> Comparison:
        """Group the ranks by the expression's value. Tensors stay on their ranks."""
        return compare_ranks(self._core, expression)

    def memory(self, ranks: Iterable[int] | None = None) -> MemoryReport:
        """What each rank's memory holds. Launch with `track_memory` for its peak and its lines."""
        return memory_report(self._core, ranks)

    def timeline(self) -> Timeline:
        """A row for each rank and optimizer step so far, and the spikes of the loss."""
        with self._core.lock:
            return timeline_of(self._core.state.steps)

    def stacks(self) -> dict[int, list[Stack]]:
        """Every thread's stack on every rank. A dead rank shows where it died."""
        return self._core.stacks()

    def save(self, file: str | os.PathLike[str]) -> Path:
        """Write the run so far to a new recording, which `nbdist.open_run` opens."""
        return self._core.save(file)

    def debug(self, rank: int) -> None:
        """Open pdb on a rank that is paused or has failed."""
        converse_with_pdb(self._core, rank)


_handles: WeakValueDictionary[ClusterCore, Cluster] = WeakValueDictionary()


def handle_for(core: ClusterCore) -> Cluster:
    """The same one each time, so that `nbdist.current() is cluster`."""
    return _handles.setdefault(core, Cluster(core))


def core_of(cluster: Cluster) -> ClusterCore:
    return cluster._core
