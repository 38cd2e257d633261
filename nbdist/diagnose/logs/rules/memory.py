"""Who held the memory, by the figures in an out-of-memory error."""

from typing import NamedTuple

from nbdist.common.units import size
from nbdist.diagnose.logs.parse.frames import in_step, passes_through
from nbdist.diagnose.logs.parse.parsed_run import ParsedRun
from nbdist.diagnose.logs.rules.finding import Finding
from nbdist.diagnose.shared.oom import (
    SURELY,
    fragmentation_fixes,
    in_optimizer_step,
    is_fragmented,
    others_hold_much,
    parse_allocator_error,
)

_SURELY_OWN = 0.12  # of the GPU; if others hold less, they play no part
_IN_THE_OPTIMIZER = (
    "Shard the model and the optimizer's state with FSDP or ZeRO: DDP keeps a whole copy on every "
    "GPU.",
    "Pass `fused=True` to Adam, which spares its temporaries, or use an 8-bit Adam.",
    "Train a LoRA adapter instead of every weight, or load the weights in bf16.",
    "Next: `%dist_estimate --help` shows how to work out what each of these needs.",
)


class Usage(NamedTuple):
    gpu: str
    wanted: float
    total: float
    free: float
    own: float
    unused: float  # of its own, in torch's cache

    @property
    def others(self) -> float:
        return max(0.0, self.total - self.free - self.own)


def weigh_memory(finding: Finding, evidence: ParsedRun) -> None:
    """Decide between the run's own tensors and other processes."""
    text = evidence.log.between(finding.index, finding.index + 25)
    if usage := _usage(text):
        _blame(finding, usage)
    elif "triedtoallocate" in text[:200]:
        finding.proven = False  # the figures are cut off
    elif "outofmemory" in text[:300] and "cudaoutofmemory" not in text[:300]:
        _judge_by_moment(finding, evidence)
    if finding.cause == "device-oom" and _in_optimizer(finding):
        finding.notes.append(
            "It ran out in the optimizer step, whose memory does not depend on the batch."
        )
        finding.fixes += _IN_THE_OPTIMIZER
        finding.usual_advice = False


def _in_optimizer(finding: Finding) -> bool:
    return in_optimizer_step(f"{frame.file}:{frame.function}" for frame in finding.frames)


def _blame(finding: Finding, usage: Usage) -> None:
    share = usage.others / usage.total
    would_fit = usage.own + usage.wanted < usage.total
    if finding.rank is None:
        who = "The process"
    else:
        who = f"Rank {finding.rank}"
    held = f"{size(usage.others)} of {usage.gpu}'s {size(usage.total)}"
    finding.notes.append(
        f"{usage.gpu} has {size(usage.total)}: about {size(usage.own)} for this process, "
        f"{size(usage.others)} for others and {size(usage.free)} free; {size(usage.wanted)} "
        "more was wanted."
    )
    if others_hold_much(usage.others, usage.total) and would_fit:
        finding.cause, finding.proven = "gpu-occupied", share >= SURELY
        finding.summary = f"{who} ran out of memory because other processes hold {held}."
        return
    finding.cause, finding.proven = "device-oom", share <= _SURELY_OWN or not would_fit
    finding.summary = (
        f"{who} ran out of memory: it holds {size(usage.own)} of {usage.gpu}'s "
        f"{size(usage.total)} and wanted {size(usage.wanted)} more."
    )
    if usage.wanted > usage.total:
        finding.fixes.append(
            f"One tensor of {size(usage.wanted)} exceeds the whole GPU: check the shapes at that "
            "line, since more GPUs will not help."
        )
    elif is_fragmented(usage.unused, usage.own + usage.free):
        _blame_fragmentation(finding, usage)


def _blame_fragmentation(finding: Finding, usage: Usage) -> None:
    unused = f"{size(usage.unused)} was reserved but unallocated"
    if usage.unused >= usage.wanted:
        finding.summary += f" That points to fragmentation: {unused}, in smaller pieces."
    else:
        finding.notes.append(f"Fragmentation played a part: {unused}.")
    finding.fixes += fragmentation_fixes(
        usage.unused, expandable=False, in_optimizer=_in_optimizer(finding)
    )


def _judge_by_moment(finding: Finding, evidence: ParsedRun) -> None:
    """The driver gives no figures. A run that has hardly begun cannot have filled the GPU."""
    working = (
        evidence.progress.trained_before(finding.index)
        or in_step(finding.frames)
        or passes_through(finding.frames, r":(?:wake_up|_inner_training_loop)$")
    ) and not passes_through(finding.frames, r":(?:set_device|mem_get_info|_lazy_init)$")
    if finding.cause == "gpu-occupied" and working:
        finding.cause = "device-oom"
    elif finding.cause == "gpu-occupied":
        finding.notes.append(
            "The driver, not torch's allocator, refused the memory before any step had run: the "
            "GPU was probably full already."
        )


def _usage(text: str) -> Usage | None:
    if "triedtoallocate" not in text[:300]:
        return None
    said = parse_allocator_error(text)
    if said.wanted is None or not said.total or said.free is None or said.own is None:
        return None
    if said.gpu is None:
        gpu = "the GPU"
    else:
        gpu = f"GPU {said.gpu}"
    return Usage(gpu, said.wanted, said.total, said.free, said.own, said.unused or 0)
