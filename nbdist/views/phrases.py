"""Short phrases about a run, shared by the text and the HTML views."""

from collections.abc import Callable, Collection, Iterable
from typing import Literal

from nbdist.common.units import duration
from nbdist.common.wording import at, counted, name_ranks, ranks_that
from nbdist.protocol.records import Collective, Frame
from nbdist.protocol.verdict import Verdict
from nbdist.state import RankState, RunState, Wait
from nbdist.views.tracebacks import exit_text

Tone = Literal["good", "active", "held", "warn", "bad", "quiet"]

# Every tone has a symbol, so that nothing rests on colour alone.
SYMBOLS: dict[Tone, str] = {
    "good": "✓",
    "active": "◐",
    "held": "‖",
    "warn": "△",
    "bad": "✗",
    "quiet": "·",
}
TONES: dict[str, Tone] = {  # of a rank's phase, a run's status and a verdict's outcome
    "starting": "active",
    "running": "active",
    "paused": "held",
    "finished": "good",
    "ok": "good",
    "suspect": "warn",
    "hung": "bad",
    "failed": "bad",
    "dead": "bad",
    "stopped": "quiet",
    "absent": "quiet",
}
UNFOLDED_RANKS = 8  # up to this many ranks get a row and a line each
LONG_WAIT = 5.0  # seconds; shorter waits are part of any healthy run

_ABSENCES = {
    "paused": "paused",
    "finished": "finished",
    "failed": "failed",
    "dead": "died",
    "stopped": "stopped",
}


def tone_of(verdict: Verdict) -> Tone:
    """A finding such as a straggler is no good news, although it leaves the outcome `ok`."""
    if verdict.outcome == "ok" and verdict.cause:
        return "warn"
    return TONES[verdict.outcome]


def brief_ranks(ranks: Collection[int]) -> str:
    """Name ranks, but count them once the list gets too long to read."""
    spans = name_ranks(ranks).split(", ")
    if len(spans) <= 5:
        return ", ".join(spans)
    return f"{', '.join(spans[:3])}, … ({len(ranks):,} in all)"


def spread(values: Iterable[float], write: Callable[[float], str]) -> str:
    """Write `4.1 s`, or `4.1 s to 9.0 s` where the values differ."""
    ordered = sorted(values)
    return " to ".join(dict.fromkeys([write(ordered[0]), write(ordered[-1])]))


def during(position: str) -> str:
    """Write `in model_load` or `after lora_wrap`."""
    if position.startswith("after_"):
        return f"after {position.removeprefix('after_')}"
    return f"in {position}"


def call_name(call: Collective) -> str:
    return f"{call.op} #{call.seq}"


def culprits(state: RunState) -> set[int]:
    """The ranks that a view must show, however many there are."""
    late = [rank for wait in state.waits if wait.seconds >= LONG_WAIT for rank in wait.missing]
    return set((state.verdict and state.verdict.ranks) or state.failed_ranks[:1] or late)


def subtitle(state: RunState) -> str:
    """Write `4 ranks · nccl`."""
    if state.job is not None and not state.ranks:
        return "no ranks"
    parts = [counted(len(state.ranks), "rank")]
    if len(state.nodes) > 1:
        parts.append(counted(len(state.nodes), "node"))
    if state.device == "cpu":
        parts.append(f"{state.backend} on CPU")
    else:
        parts.append(state.backend)
    if state.job is not None and state.job.title != state.title:
        parts.append(f"in {state.job.title}")
    if state.recording is not None:
        parts.append(f"recorded in {state.recording}")
    return " · ".join(parts)


def headline(state: RunState) -> tuple[str, str]:
    """The status and what follows it. A run that is stopped says so, and keeps how it ended."""
    if state.stopped and state.status in ("failed", "hung"):
        return "STOPPED", f"after it {state.status} {_progress(state)}".rstrip()
    if state.stopped and state.verdict is not None and state.verdict.freed:
        return "STOPPED", "after it hung"
    if state.stopped and state.status == "finished":
        return "FINISHED", "and stopped"
    return state.status.upper(), _progress(state)


def _progress(state: RunState) -> str:
    """Write `in first_forward`, `after lora_wrap` or `step 40`."""
    status = state.status
    if status in ("failed", "hung"):
        first = None
        if state.failed_ranks:
            first = state.ranks[state.failed_ranks[0]].position
        stage = (state.verdict and state.verdict.stage) or first
        if not stage:
            return ""
        return during(stage)
    if status == "paused":
        paused = [rank for rank in state.ranks if rank.phase == "paused"]
        return pause_place(next((r for r in paused if r.pause and r.pause.hit), paused[0]))
    if status == "running" and state.ranks:
        slowest = min(state.ranks, key=lambda rank: (rank.step, len(rank.stages)))
        if slowest.step:
            return f"step {slowest.step:,}"
        return during(slowest.position)
    return ""


def pause_place(rank: RankState) -> str:
    if rank.pause:
        reason = rank.pause.reason
    else:
        reason = "interrupt"
    if reason == "start":
        return "before the first line"
    if reason == "stage" and rank.stages:
        return f"after {rank.stages[-1].stage}"
    if rank.pause and (hit := rank.pause.hit):
        return f"on breakpoint {hit.number} ({hit.where}){_step_of(rank)}"
    if reason == "breakpoint":
        return "on a breakpoint"
    if reason == "peer":
        return f"for another rank's breakpoint{_step_of(rank)}"
    if reason == "line" and rank.step:
        return _step_of(rank).strip()
    if reason == "broken off":
        return "in a collective that was interrupted"
    if rank.position == "training":
        return f"after step {rank.step:,}"
    return during(rank.position)


def _step_of(rank: RankState) -> str:
    where = rank.pause and rank.pause.hit and rank.pause.hit.where
    if where == f"step:{rank.step}":
        return ""
    if where == "spike":
        return f" in step {rank.step + 1:,}"
    return f" after step {rank.step:,}" if rank.step else ""


def activity(rank: RankState, wait: Wait | None) -> str:
    """What a rank is doing, or what ended it."""
    if rank.failure is not None:
        return rank.failure.error.type
    if rank.phase == "dead":
        if rank.exit:
            return f"died: {exit_text(rank.exit.code)}"
        return "lost"
    if rank.suspended:
        return "suspended by a signal or a debugger"
    if wait is not None:
        whom = ""
        if wait.missing:
            whom = f" for {brief_ranks(wait.missing)}"
        waiting = f"waiting{whom} in {call_name(wait.call)}"
        if rank.phase == "stopped":
            return f"stopped while {waiting}"
        return waiting
    if rank.cell is not None:
        return "running a cell"
    if rank.phase == "running" and rank.step:
        return f"training, step {rank.step:,}"
    return rank.phase


def wait_text(state: RunState, wait: Wait) -> str:
    """Write `rank 0 waits for rank 3 in all_reduce #7 at train.py:41; rank 3 is at data.py:88`."""
    if state.stopped:
        text = ranks_that(wait.ranks, "was waiting", "were waiting")
    elif wait.seconds < 1:
        text = ranks_that(wait.ranks, "waits", "wait")
    else:
        text = f"{ranks_that(wait.ranks, 'has', 'have')} waited {duration(wait.seconds)}"
    call = f"in {call_name(wait.call)}{at(wait.call.where)}"
    if not wait.missing:
        return f"{text} {call}"
    whom, missing = brief_ranks(wait.missing), [state.ranks[rank] for rank in wait.missing]
    text = f"{text} for {whom} {call}"
    if state.waiting.issuperset(wait.missing):  # their own waits say where they are
        return text
    phases, places = {rank.phase for rank in missing}, {at(rank.where) for rank in missing}
    place = places.pop() if len(places) == 1 else ""
    if len(phases) == 1 and (absence := _ABSENCES.get(phases.pop())):
        return f"{text}; {whom} {absence}{place}"
    if place:
        return f"{text}; {whom} {'is' if len(missing) == 1 else 'are'}{place}"
    return text


def verdict_labels(verdict: Verdict) -> list[str]:
    """The cause, who, where, and how sure."""
    labels = [verdict.cause or verdict.outcome]
    if verdict.ranks:
        labels.append(brief_ranks(verdict.ranks))
    if verdict.stage:
        labels.append(during(verdict.stage))
    if verdict.location:
        labels.append(str(Frame(verdict.location.file, verdict.location.line, "")))
    if verdict.cause:
        labels.append(verdict.confidence)
    if verdict.freed:
        labels.append("freed")
    return labels
