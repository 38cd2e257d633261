"""Failures on a file that another rank changes, and on a checkpoint."""

from itertools import takewhile

from nbdist.common.wording import at, name_ranks, sentence
from nbdist.diagnose.live.failures.case import Case, Explanation
from nbdist.diagnose.live.findings import finding
from nbdist.diagnose.live.mismatches import first_mismatch
from nbdist.diagnose.live.silent import checkpoints
from nbdist.diagnose.live.silent.file_races import tell
from nbdist.diagnose.shared.file_errors import Trouble, trouble_in
from nbdist.protocol.files import CHANGES, FileAccess
from nbdist.protocol.records import Collective
from nbdist.protocol.verdict import Verdict
from nbdist.state import RankState, RunState
from nbdist.state.file_races import Access, Race

# No content of a file leads to these.
_SLIPS = ("NameError", "ImportError", "ModuleNotFoundError", "SyntaxError", "KeyboardInterrupt")
_OF_A_LOAD = ("checkpoint-incomplete", "checkpoint-mismatch", "sharded-param-access")
NEARBY = 5  # lines between an access and the error that it leads to


def incomplete_checkpoint(case: Case) -> Explanation | None:
    """The run fails on a file that it was seen to save."""
    if not case.reads_as(*_OF_A_LOAD) and _trouble(case) is None and not case.passes("/torch/"):
        return None
    used = {access.event.path for access in _latest(case) if _leads_to_error(case, access.event)}
    for ranks, note in checkpoints.incomplete_saves(case.state):
        folder = note.path.rpartition("/")[0]
        beside = case.reads_as(*_OF_A_LOAD) and any(path.startswith(folder) for path in used)
        if note.path in used or beside:
            saved = f"saved {checkpoints.what_was_saved(note)}{at(note.where)}"
            failed = f"Rank {case.rank.rank} then raised {case.headline}{at(case.where)}"
            return Explanation(
                "checkpoint-incomplete",
                f"{saved}, and the run failed on that file.",
                [*checkpoints.save_evidence(note), failed],
                [checkpoints.how_to_save(note)],
                ranks=ranks,
                where=note.where,
            )
    return None


def file_race(case: Case) -> Explanation | None:
    if case.error is None or case.error.type in _SLIPS:
        return None
    trouble = _trouble(case)
    if trouble is None and case.known is not None and not case.reads_as("file-race"):
        return None
    for access in reversed(_latest(case)):
        if _leads_to_error(case, access.event) and (race := _race_behind(case, access, trouble)):
            _, what, evidence, fix = tell(race)
            rival = name_ranks({side.rank for side in race} - {case.rank.rank})
            return Explanation(
                "file-race",
                f"raised {case.error.type} on a file that {rival} changes at the same time.",
                [sentence(what), *evidence],
                [fix],
                "proven" if trouble else "likely",
            )
    return None


def unclosed_file(case: Case) -> Explanation | None:
    """The read came after the write had begun, and still found only a part."""
    reads = [
        a for a in _latest(case) if a.event.action == "read" and _leads_to_error(case, a.event)
    ]
    if not reads or _trouble(case) != "cut short":
        return None
    write = case.state.file_races.last_write(reads[-1])
    if write is None:
        return None
    where = write.event.where
    return Explanation(
        "file-race",
        f"read a file that rank {write.rank} had not finished writing.",
        [f"Rank {write.rank} opened {write.event.path} at {where}: `{where.code}`"],
        [f"Close the file that {where} opens, or wait for its save to end, before the barrier."],
        "likely",
    )


def split_by_a_check(state: RunState, verdict: Verdict) -> Verdict | None:
    """Ranks that got different answers on whether a file exists, and have stood still since."""
    last_checks = {  # a rank that polls goes by its last answer
        (rank, access.event.where, access.event.path): access
        for rank, accesses in state.file_races.latest.items()
        for access in accesses
        if access.event.action == "check" and access.event.direct
        if _is_stuck_next(state, state.ranks[rank], access.event)
    }
    checks = last_checks.values()
    answers = {(check.event.where, check.event.path, check.event.failed) for check in checks}
    for check in checks:
        if (check.event.where, check.event.path, not check.event.failed) not in answers:
            continue
        for race in state.file_races.unordered_with(check):
            ranks, what, evidence, fix = tell(race)
            return finding(
                state,
                verdict.outcome,
                "file-race",
                ranks,
                f"{what}, so the ranks get different answers and take different branches.",
                evidence=[*evidence, verdict.summary],
                fixes=[fix],
                confidence="likely",
                where=check.event.where,
            )
    return None


def _is_stuck_next(state: RunState, rank: RankState, access: FileAccess) -> bool:
    """On NCCL, Python may have gone on past the call that hangs."""
    later = _calls_since(rank, access)
    mismatched = (first_mismatch(state) or {}).get(rank.rank)
    return len(later) <= 1 or later[-1] in (mismatched, rank.unfinished)


def _calls_since(rank: RankState, access: FileAccess) -> list[Collective]:
    """The newest first."""
    last = access.moment.last_call
    return list(takewhile(lambda call: (call.group, call.seq) != last, reversed(rank.collectives)))


def unfit_checkpoint(case: Case) -> Explanation | None:
    trouble = _trouble(case)
    if case.known is not None or trouble is None:
        return None
    raised = f"raised {case.headline}"
    if trouble in ("missing shard", "does not fit"):
        return Explanation("checkpoint-mismatch", raised, confidence="likely")
    if trouble == "cut short" and (case.passes("/serialization.py") or "afetensor" in case.text):
        fix = (
            "The file is cut short or damaged: resume from an earlier one. Save from one rank "
            "only, to a temporary name that is then renamed, and close the file before a barrier."
        )
        return Explanation("checkpoint-incomplete", raised, fixes=[fix], confidence="likely")
    return None


def _trouble(case: Case) -> Trouble | None:
    frames = [f"{frame.file}:{frame.function}" for frame in case.frames]
    return trouble_in(case.text, frames, " ".join(frame.code for frame in case.frames[-1:]))


def _latest(case: Case) -> list[Access]:
    return list(case.state.file_races.latest.get(case.rank.rank, ()))


def _leads_to_error(case: Case, access: FileAccess) -> bool:
    """Whether it is on the error's stack, or a few lines above with no collective since."""
    recent = not _calls_since(case.rank, access)
    gaps = [f.line - access.where.line for f in case.frames if f.file == access.where.file]
    if 0 in gaps or (recent and any(0 < gap <= NEARBY for gap in gaps)):
        return True
    return recent and access.action != "check" and access.path.rpartition("/")[2] in case.text


def _race_behind(case: Case, access: Access, trouble: Trouble | None) -> Race | None:
    """An error about a file shows that even a careful access lost. Others need a race as such."""
    races = case.state.file_races
    if trouble is None and access.event.action in CHANGES:
        return None
    for race in races.found.values():
        damaged = trouble == "cut short" and race.change.event.path == access.event.path
        if damaged or any(_is_repeat(side, access) for side in race):
            return race
    # The script may raise an error of its own after a check, as in `assert exists(path)`.
    refused = access.event.action == "check" and _stops_itself(case)
    not_found = access.event.failed and access.event.path.rpartition("/")[2] in case.text
    if trouble is None and not refused and not not_found:
        return None
    return next((race for race in races.unordered_with(access) if race.other is access), None)


def _stops_itself(case: Case) -> bool:
    lines = [frame.code for frame in case.frames[-1:] if frame.user]
    return any(word in line for line in lines for word in ("raise ", "assert ", "exit("))


def _is_repeat(one: Access, other: Access) -> bool:
    return (one.rank, one.event.where) == (other.rank, other.event.where)
