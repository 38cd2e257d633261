"""Ranks whose accesses to one file are in no order."""

from collections.abc import Iterator
from typing import NamedTuple

from nbdist.diagnose.live.findings import finding
from nbdist.diagnose.live.silent.replicas import is_one_job
from nbdist.protocol.files import CHANGES, FileAccess
from nbdist.protocol.verdict import Verdict
from nbdist.state import RunState
from nbdist.state.file_races import Race

_VERBS = {
    "check": "looks for",
    "list": "lists",
    "read": "reads",
    "append": "writes to",
    "write": "writes",
    "publish": "renames a file to",
    "mkdir": "creates",
    "delete": "deletes or renames",
}
_BARRIER = "dist.barrier(), or accelerator.wait_for_everyone(),"


class Telling(NamedTuple):
    ranks: list[int]
    what: str
    evidence: list[str]
    fix: str


def races_found(state: RunState) -> object:
    return [len(ranks) for ranks in state.file_races.ranks.values()], is_one_job(state)


def stale_read_verdicts(state: RunState) -> Iterator[Verdict]:
    """These come before the checks of training, since ranks that read different things part."""
    return _verdicts(state, of_changes=False)


def file_race_verdicts(state: RunState) -> Iterator[Verdict]:
    return _verdicts(state, of_changes=True)


def _verdicts(state: RunState, of_changes: bool) -> Iterator[Verdict]:
    if not is_one_job(state):
        return
    races = state.file_races
    for key, race in races.found.items():
        if (race.other.event.action in CHANGES) == of_changes:
            yield _verdict(state, race, races.ranks[key])


def _verdict(state: RunState, race: Race, alike: set[int]) -> Verdict:
    ranks, what, evidence, fix = tell(race)
    return finding(
        state,
        "suspect",
        "file-race",
        sorted({*ranks, *alike}),
        f"{what}, and nothing makes one wait for the other.",
        evidence=evidence,
        fixes=[fix],
        where=race.other.event.where,
    )


def file_races_checked(state: RunState) -> Iterator[str]:
    if len(state.ranks) < 2:
        return
    if not is_one_job(state):
        yield "Not checked: races on files, since the ranks are not one job"
        return
    yield "Accesses to files from Python, torch.save and safetensors were checked for races"
    if len({rank.node for rank in state.ranks}) > 1:
        yield "Not checked: races on files between ranks on different machines"


def tell(race: Race) -> Telling:
    change, other = race
    ranks = [other.rank]
    if _all_do_it(race):
        ranks = sorted([other.rank, change.rank])
    what = f"rank {other.rank} {_does(other.event)} while rank {change.rank} {_does(change.event)}"
    evidence = [
        f"rank {side.rank} {_VERBS[side.event.action]} {side.event.path} at {side.event.where}: "
        f"`{side.event.where.code}`"
        for side in race
    ]
    evidence.append("Neither line comes after a collective that waits for the other")
    return Telling(ranks, what, evidence, _fix(race))


def _does(access: FileAccess) -> str:
    name = (access.pattern or access.path).rpartition("/")[2]
    return f"{_VERBS[access.action]} `{name}` at {access.where}"


def _all_do_it(race: Race) -> bool:
    """Whether both ranks run the code that changes the path."""
    change, other = race.change.event, race.other.event
    if other.action == "check" and change.decided_at == other.where:
        return other.where.line <= change.where.line
    return change.action == other.action


def _fix(race: Race) -> str:
    change, other = race.change.event, race.other.event
    if change.action == "mkdir" and (other.action in CHANGES or _all_do_it(race)):
        return (
            f"At {change.where}, make the folder on every rank with os.makedirs(path, "
            f"exist_ok=True), or make it on rank 0 and call {_BARRIER} on all ranks after that."
        )
    if _all_do_it(race):
        verb = "Delete or rename" if change.action == "delete" else "Write"
        return (
            f"{verb} it at {change.where} on rank 0 only, with any check for it, and call "
            f"{_BARRIER} on all ranks after that. If the ranks' contents differ, put the rank in "
            "the file's name."
        )
    first, second = change, other
    checked_first = other.action == "check" and other.where.line < change.where.line
    if checked_first or (change.action == "delete" and other.action == "read"):
        first, second = other, change
    if first.where == second.where:
        return f"Call {_BARRIER} on all ranks around {first.where}, or change it on one rank only."
    return (
        f"Put a barrier between {first.where} and {second.where}: call {_BARRIER} on all ranks, "
        "outside any `if` on the rank."
    )
