"""Who held the memory, by the figures in an out-of-memory error."""

import re
from typing import NamedTuple

from nbdist.diagnose.logs.evidence import Evidence
from nbdist.diagnose.logs.finding import Finding
from nbdist.diagnose.logs.frames import in_step, passes_through
from nbdist.protocol.wording import size

_UNITS = {"bytes": 1, "kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40}
_AMOUNT = rf"(\d{{1,12}}(?:\.\d{{1,4}})?)({'|'.join(_UNITS)})"
_CONTEXT = 0.75 * 2**30  # what CUDA itself takes in a process, which torch's figures leave out
# The share of the GPU that others must hold to be blamed, and the shares that leave no doubt.
_BLAMED, _SURELY_OTHERS, _SURELY_OWN = 0.3, 0.6, 0.12


class Usage(NamedTuple):
    gpu: str
    wanted: float
    total: float
    free: float
    own: float

    @property
    def others(self) -> float:
        return max(0.0, self.total - self.free - self.own)


def weigh_memory(finding: Finding, evidence: Evidence) -> None:
    """Decide between the run's own tensors and other processes."""
    text = evidence.log.between(finding.index, finding.index + 25)
    if usage := _usage(text):
        _blame(finding, usage)
    elif "triedtoallocate" in text[:200]:
        finding.proven = False  # the figures are cut off
    elif "outofmemory" in text[:300] and "cudaoutofmemory" not in text[:300]:
        _judge_by_moment(finding, evidence)


def _blame(finding: Finding, usage: Usage) -> None:
    share = usage.others / usage.total
    would_fit = usage.own + usage.wanted < usage.total
    who = "The process" if finding.rank is None else f"Rank {finding.rank}"
    held = f"{size(usage.others)} of {usage.gpu}'s {size(usage.total)}"
    finding.notes.append(
        f"{usage.gpu} has {size(usage.total)}: about {size(usage.own)} for this process, "
        f"{size(usage.others)} for others and {size(usage.free)} free; {size(usage.wanted)} "
        "more was wanted."
    )
    if share >= _BLAMED and would_fit:
        finding.cause, finding.proven = "gpu-occupied", share >= _SURELY_OTHERS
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


def _judge_by_moment(finding: Finding, evidence: Evidence) -> None:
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
    start = text.find("triedtoallocate", 0, 300)
    text = text[start:].split("triedtoallocate")[1][:1500] if start >= 0 else ""
    wanted = _amount(text, "^@")
    total = _amount(text, "totalcapaci?tyof@", "@totalcapacity")
    free = _amount(text, "ofwhich@isfree", ";@free")
    own = _own(text)
    if wanted is None or not total or free is None or own is None:
        return None
    gpu = re.search(r"gpu(\d{1,3})[;h]", text)
    return Usage(f"GPU {gpu[1]}" if gpu else "the GPU", wanted, total, free, own)


def _own(text: str) -> float | None:
    whole = _amount(text, "thisprocesshas@memoryinuse")
    if whole is not None and whole < 2**50:  # WSL reports 17179869184 GiB
        return whole
    reserved = _amount(text, "@reservedintotal")
    if reserved is None:
        reserved = _amount(text, "@isallocatedbypytorch", "@alreadyallocated")
        if reserved is None:
            return None
        reserved += _amount(text, "@isreservedbypytorch", "@cached") or 0
    # In a container this process is listed among the others, under its pid on the host.
    listed = [_bytes(*found) for found in re.findall(rf"process\d+has{_AMOUNT}", text)]
    return min(
        (held for held in listed if held >= reserved > held / 2), default=reserved + _CONTEXT
    )


def _amount(text: str, *patterns: str) -> float | None:
    for pattern in patterns:
        if match := re.search(pattern.replace("@", _AMOUNT), text):
            return _bytes(*match.groups())
    return None


def _bytes(number: str, unit: str) -> float:
    return float(number) * _UNITS[unit]
