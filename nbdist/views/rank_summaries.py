"""Where the ranks stand, with ranks that stand alike told once."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from nbdist.common.grouping import group_by_message, group_by_value
from nbdist.common.units import duration, size
from nbdist.common.wording import at, clip, counted, sentence
from nbdist.protocol.nodes import ExitedUnobserved
from nbdist.state import RankState, RunState
from nbdist.views.phrases import (
    TONES,
    UNFOLDED_RANKS,
    Tone,
    activity,
    brief_ranks,
    during,
    pause_place,
    spread,
    wait_text,
)
from nbdist.views.tracebacks import error_text, exit_text, frame_lines

MAX_SITUATIONS = 8


@dataclass(frozen=True)
class RankSummary:
    tone: Tone
    title: str
    facts: tuple[tuple[str, str], ...] = ()  # a value has a line per group of ranks that differs
    trace: str = ""


def rank_summaries(state: RunState) -> list[RankSummary]:
    """Failures first, then the ranks that stand still, then who waits for whom."""
    return [*failures(state), *standing(state), *waits(state)]


def failures(state: RunState) -> list[RankSummary]:
    culprits = set(state.verdict.ranks if state.verdict else ())
    if culprits:
        victims = set(state.failed_ranks) - culprits
    else:
        victims = set()
    order = {rank: (rank in victims, index) for index, rank in enumerate(state.failed_ranks)}
    told = {
        rank: _failure(state.ranks[rank], victim=rank in victims) for rank in state.failed_ranks
    }
    traces = group_by_message({rank: trace for rank, (_, _, trace) in told.items()})
    told = {rank: (*told[rank][:2], trace) for trace, ranks in traces.items() for rank in ranks}
    groups = sorted(
        group_by_value(told).items(), key=lambda group: min(map(order.__getitem__, group[1]))
    )
    return _capped(
        [
            RankSummary(tone, f"{_who(state, ranks)} {what}", trace=trace)
            for (tone, what, trace), ranks in groups
        ]
    )


def standing(state: RunState) -> list[RankSummary]:
    """The ranks that have not failed and do not wait."""
    told = state.waiting | set(state.failed_ranks)
    places = {rank.rank: _place(rank) for rank in state.ranks if rank.rank not in told}
    groups = group_by_value(places).values()
    return _capped([_standing(state, [state.ranks[rank] for rank in ranks]) for ranks in groups])


def waits(state: RunState) -> list[RankSummary]:
    tone: Tone = "quiet" if state.stopped else "warn"
    found = [RankSummary(tone, sentence(wait_text(state, wait))) for wait in state.waits]
    return [*gathering(state), *_job(state), *branches(state), *_capped(found)]


def _job(state: RunState) -> list[RankSummary]:
    """What the command does while it has no ranks at work."""
    at_work = any(rank.phase != "finished" for rank in state.ranks)
    if state.job is None or not state.job_goes_on or state.stopped or at_work:
        return []
    doing = "goes on after its ranks" if state.ranks else "runs, and has started no ranks yet"
    last_lines = [clip(line, 300) for line in state.job.output.lines()[-5:]]
    return [RankSummary("active", f"{state.job.title} {doing}", trace="\n".join(last_lines))]


def gathering(state: RunState) -> list[RankSummary]:
    """Who has joined over the network, who is awaited, and the lines that bring them."""
    # Live diagnosis is slow to import, and `nbdist explain` prints through this package.
    from nbdist.diagnose.live.nodes import name_nodes

    join_status = state.join_status
    if join_status is None or state.stopped or not (join_status.awaited or join_status.lines):
        return []
    if join_status.queue:
        title = join_status.queue
    elif join_status.awaited:
        title = f"Waiting for {name_nodes(state, join_status.awaited)}"
    else:
        title = "Waiting for processes to attach"
    if join_status.awaited and state.nodes:
        title += f"; {name_nodes(state, state.nodes)} joined"
    if join_status.awaited and join_status.lines:
        title += ". Run one command on each machine:"
    return [RankSummary("active", title, trace="\n".join(join_status.lines))]


def _capped(found: list[RankSummary]) -> list[RankSummary]:
    if len(found) <= MAX_SITUATIONS:
        return found
    rest = counted(len(found) - MAX_SITUATIONS, "more group")
    return [*found[:MAX_SITUATIONS], RankSummary("quiet", f"And {rest} of ranks")]


def _who(state: RunState, ranks: Sequence[int]) -> str:
    nodes = {state.ranks[rank].node for rank in ranks}
    node = None
    if len(nodes) == 1 and len(state.nodes) > 1:
        node = state.nodes.get(nodes.pop())
    who = sentence(brief_ranks(ranks))
    if node:
        return f"{who} on {node.host}"
    return who


def _failure(rank: RankState, *, victim: bool) -> tuple[Tone, str, str]:
    place = f"{during(rank.position)}{at(rank.where)}"
    if rank.failure is not None:
        error = rank.failure.error
        if victim:
            return "quiet", f"failed as a result, {place} ({error.type})", ""
        return "bad", f"failed {place}", error_text(error)
    if rank.exit is None:
        return "bad", f"lost contact {place}", ""
    death = f"died ({exit_text(rank.exit.code)})"
    if victim:
        return "quiet", f"{death} as a result, {place}", ""
    return "bad", f"{death} {place}", "\n".join(_last_stack_or_output(rank))


def _last_stack_or_output(rank: RankState) -> Iterator[str]:
    if rank.exit and rank.exit.stacks:
        yield "Stack (most recent call last):"
        yield from frame_lines(rank.exit.stacks[0].frames)
    elif lines := rank.output.lines()[-5:]:
        yield "Last output:"
        yield from (f"  {clip(line, 300)}" for line in lines)
    if rank.exit and rank.exit.oom_kill:
        yield rank.exit.oom_kill


def _place(rank: RankState) -> Hashable:
    if rank.phase == "running":  # its line and step are changing
        return (rank.phase, rank.position)
    unreported = bool(rank.noted(ExitedUnobserved))
    pause = rank.pause and (rank.pause.reason, rank.pause.hit and replace(rank.pause.hit, passes=0))
    return (rank.phase, pause, rank.position, rank.where, rank.step, unreported)


def _standing(state: RunState, ranks: Sequence[RankState]) -> RankSummary:
    first, who = ranks[0], _who(state, [rank.rank for rank in ranks])
    tone = TONES[first.phase]
    verb = "is" if len(ranks) == 1 else "are"
    if first.phase == "paused":
        title = f"{who} paused {pause_place(first)}{at(first.where)}"
        after_stage = first.pause and first.pause.reason == "stage" and first.stages
        if after_stage:
            return RankSummary(tone, title, _stage_facts(state, ranks))
        return RankSummary(tone, title, tuple(_line_facts(first)))
    if first.phase == "finished":
        steps = ""
        if first.step:
            steps = f" after {counted(first.step, 'step')}"
        if first.noted(ExitedUnobserved):
            return RankSummary("warn", f"{who} exited without reporting{steps}{at(first.where)}")
        return RankSummary(tone, f"{who} finished{steps}{at(first.where)}")
    if first.phase == "running":
        where = None
        if all(rank.where == first.where for rank in ranks):
            where = first.where
        return RankSummary(tone, f"{who} {verb} running {during(first.position)}{at(where)}")
    return RankSummary(tone, f"{who} {verb} {activity(first, None)}")


def _line_facts(rank: RankState) -> Iterator[tuple[str, str]]:
    pause = rank.pause
    if (
        pause
        and pause.where
        and pause.where.code
        and (pause.hit or pause.reason in ("line", "peer"))
    ):
        yield "line", pause.where.code
    if pause and pause.hit and pause.hit.detail:
        yield "why", pause.hit.detail


def branches(state: RunState) -> list[RankSummary]:
    """Ranks that were at one line before `%dist_next`, and are at several after it."""
    moved = {r.rank: r.pause for r in state.ranks if r.pause and r.pause.origin}
    found = []
    for origin, ranks in group_by_value({r: pause.origin for r, pause in moved.items()}).items():
        places = group_by_value({rank: moved[rank].where for rank in ranks})
        if len(places) > 1:
            went = "; ".join(f"{brief_ranks(who)} to {place}" for place, who in places.items())
            found.append(
                RankSummary("warn", f"The ranks took different branches at {origin}: {went}")
            )
    return found


def _stage_facts(state: RunState, ranks: Sequence[RankState]) -> tuple[tuple[str, str], ...]:
    ends = {rank.rank: rank.stages[-1] for rank in ranks}
    facts = [("time", spread((end.seconds for end in ends.values()), duration))]
    if changes := [end.memory_change for end in ends.values() if end.memory_change is not None]:
        if state.device == "cuda":
            kind = "of tensors"
        else:
            kind = "on the host"
        change = spread(changes, lambda count: size(count, signed=True))
        facts.append(("memory", f"{change} {kind}"))
    for name in dict.fromkeys(name for end in ends.values() for name in end.facts):
        values = {rank: end.facts.get(name, "none") for rank, end in ends.items()}
        facts.append((name, _by_rank(values)))
    return tuple(facts)


def _by_rank(values: Mapping[int, str]) -> str:
    groups = group_by_value(values)
    if len(groups) == 1:
        return next(iter(groups))
    lines = [f"{brief_ranks(ranks)}: {value}" for value, ranks in groups.items()]
    if len(lines) > UNFOLDED_RANKS:
        lines[UNFOLDED_RANKS:] = [f"and {counted(len(lines) - UNFOLDED_RANKS, 'other value')}"]
    return "\n".join(lines)
