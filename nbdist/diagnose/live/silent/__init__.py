"""Verdicts on runs that raise nothing and still do not train as they should."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from msgspec.structs import replace

from nbdist.diagnose.live.guard import attempt
from nbdist.diagnose.live.silent import checkpoints, file_races
from nbdist.diagnose.live.silent.coverage import coverage_checked, coverage_reads, coverage_verdicts
from nbdist.diagnose.live.silent.first_steps import first_steps_checked, first_steps_verdicts
from nbdist.diagnose.live.silent.late_divergence import late_divergence_verdicts, replicas_checked
from nbdist.diagnose.live.silent.learning import learning_checked, learning_verdicts
from nbdist.diagnose.live.silent.non_finite import non_finite_checked, non_finite_verdicts
from nbdist.diagnose.live.silent.replicas import PATIENCE
from nbdist.diagnose.live.silent.stragglers import straggler_verdicts, stragglers_checked
from nbdist.protocol.verdict import Verdict
from nbdist.state import RunState


def notes_and_phases(state: RunState) -> object:
    return [
        (rank.notes[-1] if rank.notes else None, rank.phase, rank.step < PATIENCE)
        for rank in state.ranks
    ]


def steps_too(state: RunState) -> object:
    """Each of many ranks reports every second, which is too often to look at them all."""
    return state.steps.version // (1 + len(state.ranks) ** 2 // 100), notes_and_phases(state)


class Check(NamedTuple):
    verdicts: Callable[[RunState], Iterable[Verdict | None]]
    checked: Callable[[RunState], Iterable[str]]  # what it covered, and what it could not
    reads: Callable[[RunState], object] = notes_and_phases  # it runs again when this changes


# The gravest first.
CHECKS = (
    Check(
        checkpoints.load_verdicts, checkpoints.loads_checked, checkpoints.loads_and_first_forwards
    ),
    Check(file_races.stale_read_verdicts, lambda _: (), file_races.races_found),
    Check(non_finite_verdicts, non_finite_checked),
    Check(first_steps_verdicts, first_steps_checked),
    Check(coverage_verdicts, coverage_checked, coverage_reads),
    Check(late_divergence_verdicts, replicas_checked, steps_too),
    Check(learning_verdicts, learning_checked, steps_too),
    Check(checkpoints.save_verdicts, checkpoints.saves_checked, checkpoints.saves_and_progress),
    Check(file_races.file_race_verdicts, file_races.file_races_checked, file_races.races_found),
    Check(straggler_verdicts, stragglers_checked, steps_too),
)


class SilentFaults:
    """The rules are pure. This spares them from running while nothing that they read changes."""

    def __init__(self) -> None:
        self._latest: dict[Check, tuple[object, list[Verdict]]] = {}

    def review(self, state: RunState) -> list[Verdict]:
        readings = {reads: reads(state) for reads in {check.reads for check in CHECKS}}
        found = []
        for check in CHECKS:
            seen, verdicts = self._latest.pop(check, (None, []))
            if seen != readings[check.reads]:
                fresh = attempt(silent_check, state, check)
                if fresh is None:  # it raised, and has to do so again to stay in the verdict
                    continue
                verdicts = fresh
            self._latest[check] = (readings[check.reads], verdicts)
            found += verdicts
        return found


def silent_check(state: RunState, check: Check) -> list[Verdict]:
    return [_with_way_out(verdict) for verdict in check.verdicts(state) if verdict]


def what_was_checked(state: RunState) -> list[str]:
    sentences = [sentence for check in CHECKS for sentence in check.checked(state)]
    return [*sentences, *(f"Not reported, because of --ignore: {c}" for c in state.ignored)]


def _with_way_out(verdict: Verdict) -> Verdict:
    if verdict.outcome not in ("suspect", "ok"):
        return verdict
    way_out = f"If this is deliberate, launch with `--ignore {verdict.cause}`."
    return replace(verdict, fixes=[*verdict.fixes, way_out])
