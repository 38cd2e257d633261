"""A rank that makes the others wait at most steps, and why it is slow."""

import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from nbdist.common.units import milliseconds
from nbdist.common.wording import at, name_ranks, ranks_that
from nbdist.diagnose.live.findings import finding
from nbdist.diagnose.live.silent.replicas import first_steps_reports, is_one_job
from nbdist.protocol.records import Frame
from nbdist.protocol.silent import Lines
from nbdist.protocol.verdict import Verdict
from nbdist.state import RunState
from nbdist.state.step_times import PHASES, StepWindow, busy, latest_steps

FEWEST_STEPS = 12
MOST_STEPS = 0.75
SLOWER_BY = 0.25  # of a step
EXPLAINED_SLOWER_BY = 0.1  # with a throttled GPU or larger inputs, it is less likely to be noise
NOTICEABLE = 0.005  # seconds
LARGER_INPUTS = 1.25
FEWEST_SAMPLES = 3

_DOING = {
    "data": "on data loading and other work before the forward",
    "forward": "in the forward",
    "backward": "in the backward",
    "optimizer": "between the backward and the end of the optimizer's step",
    "other": "in forwards without gradients",
}


@dataclass(frozen=True)
class Slowness:
    ranks: list[int]
    others: list[int]
    window: StepWindow

    def extra(self, part: str) -> float:
        return self.window.usual(part, self.ranks) - self.window.usual(part, self.others)


def straggler_verdicts(state: RunState) -> Iterator[Verdict]:
    window = latest_steps(state.steps)
    if len(window.steps) < FEWEST_STEPS or len(window.records) < 2 or not is_one_job(state):
        return
    throttled = _throttled(state, list(window.records))
    ranks = _slow_ranks(window, throttled)
    if not ranks:
        return
    slow = Slowness(ranks, [rank for rank in window.records if rank not in ranks], window)
    if window.usual("waiting", slow.others) >= slow.extra("busy") / 2:
        yield _verdict(state, slow, throttled)


def _slow_ranks(window: StepWindow, throttled: dict[int, str]) -> list[int]:
    """Time that a rank stood in the machine's run queue is noise, and not its own slowness."""
    late: Counter[int] = Counter()
    explained = {*throttled, *_with_larger_inputs(window)}
    for times in zip(*window.times.values(), strict=True):
        usual = statistics.median_low(busy(t) * (1 - t.descheduled / t.total) for t in times)
        for rank, own in zip(window.times, times, strict=True):
            share = EXPLAINED_SLOWER_BY if rank in explained else SLOWER_BY
            extra = busy(own) - own.descheduled - usual
            late[rank] += extra > max(NOTICEABLE, share * (own.total - own.descheduled))
    return sorted(rank for rank, count in late.items() if count >= MOST_STEPS * len(window.steps))


def _with_larger_inputs(window: StepWindow) -> list[int]:
    sizes = {rank: window.input_size([rank]) for rank in window.records}
    usual = statistics.median_low(sizes.values())
    return [rank for rank, size in sizes.items() if usual and size > LARGER_INPUTS * usual]


def _throttled(state: RunState, ranks: list[int]) -> dict[int, str]:
    """A limit that all the GPUs are at, as they often are at their power cap, slows none."""
    known = {uuid: why for node in state.nodes.values() for uuid, why in node.throttled.items()}
    reasons = {rank: set(known.get(state.ranks[rank].memory.gpu or "", ())) for rank in ranks}
    shared = set.intersection(*reasons.values())
    return {
        rank: " and ".join(sorted(own - shared)) for rank, own in reasons.items() if own - shared
    }


def _verdict(state: RunState, slow: Slowness, throttled: dict[int, str]) -> Verdict:
    window, names = slow.window, name_ranks(slow.ranks)
    phase = max(PHASES, key=slow.extra)
    step, extra = window.usual("total", slow.ranks), slow.extra("busy")
    report = first_steps_reports(state).get(slow.ranks[0])
    lines = report.lines if report else Lines()
    where = _sampled_line(state, slow) or _line_of(phase, lines)
    computing = phase in ("forward", "backward")
    own_size, usual_size = (window.input_size(ranks) for ranks in (slow.ranks, slow.others))
    evidence = [
        f"In steps {window.steps[0]:,} to {window.steps[-1]:,}, {names} worked for "
        f"{milliseconds(window.usual('busy', slow.ranks))} a step, and the others for "
        f"{milliseconds(window.usual('busy', slow.others))}",
        f"A step takes {milliseconds(step)}, and would take about {milliseconds(step - extra)} "
        "at the others' speed",
    ]
    because = f"{milliseconds(slow.extra(phase))} more {_DOING[phase]}{at(where)}"
    if computing and usual_size and own_size > LARGER_INPUTS * usual_size:
        because = f"{milliseconds(extra)} more on inputs {own_size / usual_size:.1f} times as large"
        evidence.append(f"Its inputs have {own_size:,.0f} elements, the others' {usual_size:,.0f}")
        where = lines.loader or where
        fix = (
            "Balance the ranks by sequence length: deal the samples out in turn, as "
            "DistributedSampler does, or pack each batch to the same number of tokens."
        )
    elif phase != "data" and slow.ranks[0] in throttled:
        because = f"{milliseconds(extra)} more, on a GPU whose clock is lowered"
        evidence.append(f"NVML gives the reason: {throttled[slow.ranks[0]]}")
        where = _line_of(phase, lines)
        fix = (
            "Check that GPU's cooling and power with `nvidia-smi -q -d PERFORMANCE,TEMPERATURE`, "
            "or leave it out of CUDA_VISIBLE_DEVICES."
        )
    else:
        fix = _fix(state, slow, phase, where)
    waiting = window.usual("waiting", slow.others) / window.usual("total", slow.others)
    spends = "spends" if len(slow.ranks) == 1 else "spend"
    return finding(
        state,
        "ok",
        "straggler",
        slow.ranks,
        f"{ranks_that(slow.others, 'waits', 'wait')} {waiting:.0%} of each step for {names}, "
        f"which {spends} {because}.",
        evidence=evidence,
        fixes=[fix],
        where=where,
        stage="training",
    )


def _fix(state: RunState, slow: Slowness, phase: str, where: Frame | None) -> str:
    names = name_ranks(slow.ranks)
    if phase != "data":
        return (
            f"Share the extra work{at(where)} between the ranks, or do it less often. If {names} "
            "has no more to do than the others, look for another process on its GPU."
        )
    calls = state.ranks[slow.ranks[0]].collectives
    if slow.ranks == [0] and any(c.op == "broadcast" and c.origin == "accelerate" for c in calls):
        return (
            "accelerate loads every rank's batches on rank 0 for an IterableDataset. Shard the "
            "dataset by rank and leave its DataLoader unprepared, or give it num_workers."
        )
    return (
        f"Take the slow work{at(where)} out of the loop on {names}: prepare the data beforehand or "
        "give the DataLoader num_workers, and log or save less often."
    )


def _sampled_line(state: RunState, slow: Slowness) -> Frame | None:
    """Where the slow rank was seen most, beyond what the others were."""
    own = state.steps.ranks[slow.ranks[0]].lines
    others = [state.steps.ranks[rank].lines for rank in slow.others[:8]]
    usual = Counter(line for lines in others for line in lines)
    extra = {line: count - usual[line] / len(others) for line, count in Counter(own).items()}
    line = max(extra, key=extra.__getitem__, default=None)
    if line is None or extra[line] < FEWEST_SAMPLES:
        return None
    return line


def _line_of(phase: str, lines: Lines) -> Frame | None:
    by_phase = {"data": lines.loader, "backward": lines.backward, "optimizer": lines.step}
    return by_phase.get(phase) or lines.forward or lines.backward


def stragglers_checked(state: RunState) -> Iterator[str]:
    window = latest_steps(state.steps)
    if len(window.records) < 2:
        return
    if len(window.steps) < FEWEST_STEPS:
        yield f"Not checked: a slow rank, which takes {FEWEST_STEPS} steps after the first few"
    else:
        first, last = window.steps[0], window.steps[-1]
        yield f"The ranks' step times were compared for steps {first:,} to {last:,}"
