"""Verdicts on the command around the ranks, for a job that is run as it is."""

import re

from msgspec.structs import replace

from nbdist.common.wording import clip, name_ranks
from nbdist.diagnose.causes import recognise
from nbdist.diagnose.live.findings import finding
from nbdist.protocol.verdict import Outcome, Verdict
from nbdist.state import JobState, RunState

QUOTED_LINES = 6

_NO_RANKS = (
    "nbdist takes over at torchrun, accelerate or deepspeed, or when a process calls "
    "init_process_group. Check that the command gets that far, on this machine."
)
_STATUS_OF_TIMEOUT = 124
_TIMED_OUT = "That is the status of `timeout`: give the command longer, or leave `timeout` out."
_CRLF = "The script has Windows line endings, which bash cannot read: convert it with `dos2unix`."
_QUOTED_RETURN = re.compile(r"\\r'(?::|$)|\^M: bad interpreter")


def job_verdict(state: RunState) -> Verdict | None:
    job = state.job
    if job is None:
        return None
    if job.refusal is not None:
        return job.refusal
    if job.code is None or state.failed_ranks or state.stuck:
        return None
    if job.code != 0:
        return _failure(state, job, job.code)
    if not state.ranks:
        summary = f"{job.title} exited with status 0, and started no ranks that nbdist could see."
        fixes = [_NO_RANKS]
        if known := recognise("\n".join(_last_lines(job))):  # as when `| tee` hides the status
            fixes = list(known.fixes)
        return _quoting(state, job, "suspect", "not-distributed", summary, *fixes)
    if missing := [rank.rank for rank in state.ranks if rank.pid is None]:
        summary = f"{job.title} ended, and {name_ranks(missing)} never called init_process_group."
        return _quoting(state, job, "failed", "rendezvous-failed", summary, _NO_RANKS)
    return None


def _failure(state: RunState, job: JobState, code: int) -> Verdict:
    ended = f"exited with status {code}"
    cause, fixes = "user-error", ["Fix what the command's output shows, and run it again."]
    if code < 0:
        ended, cause = f"was ended by signal {-code}", "external-signal"
    elif code == _STATUS_OF_TIMEOUT:
        cause, fixes = "external-signal", [_TIMED_OUT]
    elif any(map(_QUOTED_RETURN.search, job.output.lines())):
        fixes = [_CRLF]
    elif known := recognise("\n".join(_last_lines(job))):
        cause, fixes = known.cause, list(known.fixes)
    when = "before it started any rank"
    if any(rank.phase != "finished" for rank in state.ranks):
        when = "before its ranks had finished"
    elif state.ranks:
        when = "outside its ranks"
    return _quoting(state, job, "failed", cause, f"{job.title} {ended}, {when}.", *fixes)


def _quoting(
    state: RunState, job: JobState, outcome: Outcome, cause: str, summary: str, *fixes: str
) -> Verdict:
    evidence = [f"It printed: {clip(line, 300)}" for line in _last_lines(job)]
    verdict = finding(
        state, outcome, cause, [], summary, evidence=evidence, fixes=fixes, confidence="likely"
    )
    return replace(verdict, summary=summary)  # a file's name keeps its small letter


def _last_lines(job: JobState) -> list[str]:
    return [line for line in job.output.lines() if line.strip()][-QUOTED_LINES:]
