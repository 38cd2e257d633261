"""Who was waited for, and in what, by the watchdog's lines."""

import re
from dataclasses import dataclass, field

from nbdist.common.grouping import group_by_value
from nbdist.common.wording import name_ranks, ranks_that, sentence
from nbdist.diagnose.logs.parse.frames import location
from nbdist.diagnose.logs.parse.parsed_run import ParsedRun
from nbdist.diagnose.logs.rules.finding import Finding
from nbdist.diagnose.shared.minority import minority

# These patterns are for squashed text.
_WORK = (
    r"(?:\[(?:pg(?:id)?(?P<group>\d+)[^\]]{0,90}?)?rank(?P<rank>\d{1,6})\])?"
    r"watchdogcaughtcollectiveoperationtimeout:worknccl\((?:seqnum=(?P<seq>\d{1,12}),)?"
    r"optype=(?P<op>[a-z]+)(?:,numelin=(?P<size>\d{1,20}))?"
)
_COUNTS = r"lastenqueued(?:nccl)?work:(-?\d{1,12}),lastcompleted(?:nccl)?work:(-?\d{1,12})"
_WORLD = r"(?:nranks|worldsize[=:]|nprocpernode=?|numprocesses[=:]?)(?P<size>\d{1,5})"
_ABSENT = r"ranks?(?P<ranks>\d{1,6}(?:,\d{1,6})*)failedtopassmonitoredbarrier"
_DEFAULT_GROUP = re.compile(r"default_pg|\[PG (?:ID )?0 ")
_SET_UP_CALLS = 1000  # more collectives than loading and wrapping a model takes
_UNEVEN = ("send", "recv", "alltoall", "alltoallbase", "coalesced", "gather", "scatter")


@dataclass(frozen=True)
class Wait:
    index: int = field(compare=False)
    seq: int | None
    op: str
    size: int | None

    def __str__(self) -> str:
        number = ""
        if self.seq is not None:
            number = f" #{self.seq}"
        elements = ""
        if self.size == 1:
            elements = " of 1 element"
        elif self.size:
            elements = f" of {self.size} elements"
        return f"{self.op.upper()}{number}{elements}"


def weigh_timeout(finding: Finding, evidence: ParsedRun) -> None:
    """The ranks that report a timeout are its victims. Find the culprits."""
    waits = _waits(evidence)
    finding.ranks = []
    groups = group_by_value(waits)
    finding.notes += [
        sentence(f"{ranks_that(ranks, 'waits', 'wait')} in {wait}.")
        for wait, ranks in list(groups.items())[:4]
    ]
    if place := location(finding.frames):
        finding.notes.append(f"The wait was at {place.file}:{place.line}.")
    if any((wait.seq or 0) > _SET_UP_CALLS for wait in waits.values()):
        finding.stage = "training"
    if _disagree(list(groups)) or _ran_past(evidence, waits):
        _blame_minority(finding, waits, list(groups.values()))
    elif absent := _absent(evidence, set(waits)):
        finding.ranks = absent
        who = sentence(name_ranks(absent))
        finding.summary = f"{who} did not reach the collective in which the others timed out."
        finding.notes.append(f"No timeout came from {name_ranks(absent)}.")
    elif len(waits) > 1 and all(wait.seq == 1 for wait in waits.values()):
        _blame_transport(finding, evidence, waits)


def _waits(evidence: ParsedRun) -> dict[int, Wait]:
    """Each rank's first timeout."""
    waits: dict[int, Wait] = {}
    for index, match in evidence.log.matches(_WORK):
        rank = evidence.log.lines[index].rank
        if rank is None and match["rank"]:
            rank = int(match["rank"])
        if rank is not None:
            seq, size = (int(match[name]) if match[name] else None for name in ("seq", "size"))
            waits.setdefault(rank, Wait(index, seq, match["op"], size))
    return waits


def _disagree(waits: list[Wait]) -> bool:
    """Different numbers alone show nothing: ranks run ahead, and groups count apart."""
    even = [wait for wait in waits if wait.op not in _UNEVEN]
    calls = {(wait.seq, wait.op, wait.size) for wait in even}
    if len(calls) > len({seq for seq, _, _ in calls}):
        return True
    numbers = [wait.seq for wait in even if wait.seq is not None]
    close = bool(numbers) and max(numbers) - min(numbers) <= 2
    return close and len({wait.op for wait in even}) > 1


def _ran_past(evidence: ParsedRun, waits: dict[int, Wait]) -> bool:
    """Whether a rank has completed a call in which another member of its group is still waiting."""
    counts: dict[int, int] = {}
    for index, match in evidence.log.matches(_COUNTS):
        line = evidence.log.lines[index]
        if line.rank in waits and line.rank is not None and _DEFAULT_GROUP.search(line.text):
            counts[line.rank] = int(match[2])
    operations = {waits[rank].op for rank in counts}
    apart = len(counts) > 1 and max(counts.values()) - min(counts.values()) > 1
    return apart and len(operations) > 1 and operations.isdisjoint(_UNEVEN)


def _blame_minority(finding: Finding, waits: dict[int, Wait], groups: list[list[int]]) -> None:
    finding.cause = "collective-mismatch"
    finding.outcome = "hung"
    finding.lines = [waits[ranks[0]].index for ranks in groups[:3]]
    finding.offset = None
    odd = minority({rank: number for number, ranks in enumerate(groups) for rank in ranks})
    if odd is not None:
        finding.ranks = odd
        who, usual = sentence(name_ranks(odd)), waits[max(groups, key=len)[0]]
        finding.summary = f"{who} made another call than the rest, who wait in {usual}."


def _blame_transport(finding: Finding, evidence: ParsedRun, waits: dict[int, Wait]) -> None:
    if set(waits) == _world(evidence):
        finding.cause, finding.outcome = "nccl-transport", "hung"
        finding.notes.append("Every rank entered the very first collective, and it never ended.")


def _absent(evidence: ParsedRun, waiting: set[int]) -> list[int]:
    log = evidence.log
    for _, match in log.matches(_ABSENT):
        return [int(rank) for rank in match["ranks"].split(",")]
    # Rank 0 hands out the id of the default group's communicator.
    if evidence.saying("ncclUniqueId from [0] via c10d key-value store by key '0'") and not waiting:
        return [0]
    # A rank that has completed all that it enqueued is in no collective.
    counts = [(log.lines[index].rank, match) for index, match in log.matches(_COUNTS)]
    idle = {rank for rank, match in counts if match[1] == match[2] and rank is not None}
    busy = {rank for rank, match in counts if match[1] != match[2] and rank is not None}
    if idle - waiting - busy:
        return sorted(idle - waiting - busy)
    gloo = evidence.saying("Timed out waiting #ms for", "is setting up NCCL communicator")
    reporters = waiting | busy | {log.lines[index].rank for index in gloo}
    silent = _world(evidence) - reporters
    # When most ranks are silent, the paste is incomplete.
    if len(silent) <= max(1, len(reporters) // 3) and reporters - {None}:
        return sorted(silent)
    return []


def _world(evidence: ParsedRun) -> set[int]:
    """The ranks that are known to exist."""
    log = evidence.log
    seen = {line.rank for line in log.lines} | {exit.rank for exit in evidence.exits}
    sizes = [log.number(match, "size") for _, match in log.matches(_WORLD)]
    ended = re.findall(r"sendingprocess(\d+)closingsignal", log.squashed)
    failed = {exit.rank for exit in evidence.exits if exit.rank is not None}
    highest = max((rank for rank in seen if rank is not None), default=-1)
    reported = len(set(ended))
    if failed:
        reported += 1
    return set(range(max(highest + 1, reported, *sizes)))
