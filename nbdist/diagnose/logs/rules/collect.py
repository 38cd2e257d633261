"""Every finding that a run's exceptions, loose lines, exits and losses give."""

import re
from collections.abc import Iterator

from nbdist.diagnose.causes import Sighting, strongest
from nbdist.diagnose.logs.parse.exits import SIGNALS
from nbdist.diagnose.logs.parse.parsed_run import ParsedRun
from nbdist.diagnose.logs.parse.tracebacks import Raised
from nbdist.diagnose.logs.rules.bare_errors import alarms, complaints, refusals
from nbdist.diagnose.logs.rules.errors import (
    is_incidental,
    is_messenger,
    is_plainly_the_scripts,
    is_waiting,
    judge_error,
    judge_stack,
)
from nbdist.diagnose.logs.rules.files import cause_of_file_error
from nbdist.diagnose.logs.rules.finding import AFTERMATH, UNKNOWN, Finding, Priority
from nbdist.diagnose.logs.rules.recovered import looks_caught, outlived
from nbdist.diagnose.logs.rules.vocabulary import cause_of_message
from nbdist.diagnose.logs.text.lines import Line

# Libraries warn of these and then carry on by another way.
_RECOVERABLE = frozenset(
    {"version-mismatch", "extension-build-failed", "device-oom", "port-in-use", "dtype-mismatch"}
    | {"no-gpu-visible", "not-distributed", "unused-parameters"}
)
_NEVER_BARE = ("ValueError", "TypeError", "ImportError", "OSError", "IndexError", "AttributeError")
_STANDINGS = {"vague": Priority.VAGUE, "clue": Priority.CLUE}
_BY_SIGNAL = {
    "SIGKILL": "host-oom",
    "SIGBUS": "shm-exhausted",
    "SIGSEGV": "native-crash",
    "SIGILL": "native-crash",
    "SIGFPE": "native-crash",
    "SIGHUP": "external-signal",
    "SIGINT": "external-signal",
    "SIGTERM": "external-signal",
}
_ZEROS_IN_A_ROW = 5
_STUCK_AT_ZERO = {
    "learning_rate": "Make the schedule as long as the run. If the rate was never above 0, fp16 "
    "overflows and every step is skipped: train in bf16.",
    "grad_norm": "Check that some labels are not -100, that rewards differ within a group, and "
    "that the trainable parameters are used in the forward.",
}
# A person's words rather than a program's: the first person, or a script other than Latin.
_PROSE = re.compile(r"\b(?:I|[Mm]y|I'm|I've)\b(?![/\]])|[à-ÿ\u0400-\u06ff\u3040-\ud7af]")


def find_all(evidence: ParsedRun) -> list[Finding]:
    sources = (
        _from_exceptions,
        _from_loose_lines,
        _from_complaints,
        _from_refusals,
        _from_exits,
        _from_losses,
        _from_zeros,
        _unexplained,
    )
    return [finding for source in sources for finding in source(evidence)]


def _from_exceptions(evidence: ParsedRun) -> Iterator[Finding]:
    handled = {id(raised.context) for raised in evidence.tracebacks.raised}
    for raised in evidence.tracebacks.raised:
        if id(raised) not in handled:
            finding = _judge_chain(raised, evidence)
            telling = finding.offset is not None and finding.cause != "version-mismatch"
            raised.survived = raised.survived or is_incidental(raised)
            caught = raised.survived or looks_caught(raised, finding, evidence)
            if outlived(finding.index, evidence, catchable=caught) or (
                raised.survived and not telling
            ):
                finding.standing = Priority.CLUE
            elif raised.survived:
                finding.standing, finding.proven = Priority.WARNING, False
            yield finding


def _judge_chain(last: Raised, evidence: ParsedRun) -> Finding:
    """The root of a chain usually holds the cause, and its end the whole stack."""
    chain = [last]
    while chain[0].context and len(chain) < 10:
        chain.insert(0, chain[0].context)
    findings = [_judge(raised, evidence) for raised in chain]
    named = [finding for finding in findings if finding.cause not in (UNKNOWN, "user-error")]
    plain = [finding for finding in findings if finding.cause == "user-error"]
    if named:
        finding = min(named, key=lambda finding: finding.standing)
    elif plain and not is_messenger(chain[0]) and not _echoes(last, evidence):
        finding = plain[-1]
    elif findings[-1].cause == UNKNOWN:
        return findings[-1]
    else:
        return findings[0]
    if finding is not findings[-1] and not is_messenger(last):
        finding.frames = [*last.frames, *finding.frames]
    return finding


def _echoes(raised: Raised, evidence: ParsedRun) -> bool:
    return not set(raised.lines[:3]).isdisjoint(evidence.victim_lines)


def _judge(raised: Raised, evidence: ParsedRun) -> Finding:
    seen = [sighting for index in raised.lines for sighting in evidence.sightings.get(index, [])]
    sighting = strongest(seen)
    echoed = sighting and sighting.cause.id in AFTERMATH and _echoes(raised, evidence)
    if sighting and echoed and not _overrides_echo(sighting):
        sighting = None
    if sighting:
        finding = _from_sighting(sighting, evidence)
        if finding.cause not in AFTERMATH and finding.standing == Priority.ERROR:
            finding.standing = Priority.SPECIFIC
    else:
        cause = judge_error(raised)
        if cause in ("user-error", None):
            cause = cause_of_file_error(raised, evidence) or cause
        garbled = cause == "user-error" and evidence.tracebacks.is_garbled(raised)
        if garbled and raised.name == "RuntimeError":  # the type alone says nothing
            cause = None
        finding = Finding(cause or UNKNOWN, Priority.ERROR, [raised.index])
        finding.proven = cause == "user-error" and is_plainly_the_scripts(raised) and not garbled
        finding.outcome = "hung" if is_waiting(raised) else None
        if cause is None:
            finding.standing = Priority.UNEXPLAINED
        elif garbled and raised.name in _NEVER_BARE:
            finding.standing = Priority.VAGUE  # its message may turn up as a loose line
        elif not raised.frames and evidence.log.lines[raised.index].embedded:
            finding.standing = Priority.WARNING
    finding.rank, finding.frames, finding.words = raised.rank, raised.frames, raised.text
    return finding


def _overrides_echo(sighting: Sighting) -> bool:
    """NCCL files a peer's death under its vaguest codes, and a real fault under `remote error`."""
    return sighting.sign.strength != "vague"


def _from_sighting(sighting: Sighting, evidence: ParsedRun) -> Finding:
    index = evidence.log.index_at(sighting.start)
    return Finding(
        sighting.cause.id,
        _STANDINGS.get(sighting.sign.strength, Priority.ERROR),
        [index],
        proven=sighting.sign.strength == "proven",
        rank=evidence.log.lines[index].rank,
        fixes=[sighting.sign.fix] if sighting.sign.fix else [],
        stage=sighting.sign.stage,
        offset=sighting.start,
    )


def _from_loose_lines(evidence: ParsedRun) -> Iterator[Finding]:
    for index, seen in evidence.sightings.items():
        yield from (_from_sighting(clue, evidence) for clue in seen if clue.sign.strength == "clue")
        if not evidence.in_message(index) and (sighting := strongest(seen)):
            finding = _from_sighting(sighting, evidence)
            finding.standing = _loose_standing(finding, sighting, evidence)
            if finding.cause == "native-crash":
                finding.frames = evidence.tracebacks.dumped
            yield finding


def _from_complaints(evidence: ParsedRun) -> Iterator[Finding]:
    for index in complaints(evidence):
        line = evidence.log.lines[index]
        if (cause := cause_of_message(line.text)) and not outlived(index, evidence, catchable=True):
            yield Finding(cause, Priority.WARNING, [index], rank=line.rank)


def _from_refusals(evidence: ParsedRun) -> Iterator[Finding]:
    for index in refusals(evidence):
        line = evidence.log.lines[index]
        finding = Finding("user-error", Priority.ERROR, [index], rank=line.rank, stage="startup")
        finding.summary = f"The command was refused: {line.text[:200]}"
        yield finding


def _loose_standing(finding: Finding, sighting: Sighting, evidence: ParsedRun) -> Priority:
    line = evidence.log.lines[finding.index]
    echoed = not {finding.index, finding.index + 1, finding.index + 2}.isdisjoint(
        evidence.victim_lines
    )
    recoverable = finding.cause in _RECOVERABLE
    if _leaves_it_on_the_cpu(finding, line):
        finding.outcome = "suspect"
        return Priority.WARNING
    if outlived(finding.index, evidence, catchable=line.warning or recoverable) or (
        echoed and not _overrides_echo(sighting)
    ):
        return Priority.CLUE
    if _PROSE.search(line.text) or finding.index in evidence.tracebacks.executed:
        finding.proven = False
        return Priority.WARNING
    if line.warning and "NCCL WARN" not in line.text and finding.cause != "external-signal":
        if recoverable:
            return Priority.CLUE
        return Priority.WARNING
    if finding.cause == "version-mismatch" and evidence.progress.busy > finding.index:
        finding.proven = False
        return Priority.WARNING
    if finding.proven and finding.cause not in AFTERMATH:
        return Priority.SPECIFIC
    fatal = finding.proven or finding.cause in AFTERMATH - {"nccl-transport"}
    if fatal:
        return finding.standing
    return max(finding.standing, Priority.LOOSE)


def _leaves_it_on_the_cpu(finding: Finding, line: Line) -> bool:
    """Scripts train on without a driver that is broken. With none at all, the CPU was meant."""
    broken = "CUDA initialization:" in line.text and "no NVIDIA driver" not in line.text
    return finding.cause == "driver-unavailable" and line.warning and broken


def _from_exits(evidence: ParsedRun) -> Iterator[Finding]:
    for exit in evidence.first_exits():
        name = SIGNALS.get(-exit.code, "")
        cause = _BY_SIGNAL.get(name)
        if name == "SIGTERM" and evidence.victim_lines and not exit.is_root:
            cause = None  # a launcher's way of ending the survivors
        if name == "SIGABRT" and _aborted_by_itself(evidence):
            cause = "native-crash"
        finding = Finding(cause or UNKNOWN, Priority.EXIT, [exit.index], rank=exit.rank)
        finding.ending = f"was ended by {name}" if name else f"exited with status {exit.code}"
        finding.frames = evidence.tracebacks.dumped
        if name == "SIGKILL":
            finding.notes.append(
                "A SIGKILL with no error is usually the kernel's OOM killer, but a scheduler or a "
                "person can send it too."
            )
        if cause is None:
            finding.standing = Priority.UNEXPLAINED
        yield finding


def _aborted_by_itself(evidence: ParsedRun) -> bool:
    """Victims abort too, and so does NCCL's watchdog after any error."""
    nameless = any(evidence.log.lines[index].rank is None for index in evidence.victim_lines)
    return not nameless and not evidence.saying("NCCL", "CUDA error", "gloo::")


def _from_losses(evidence: ParsedRun) -> Iterator[Finding]:
    if lines := evidence.progress.non_finite:
        rank = evidence.log.lines[lines[0]].rank
        yield Finding("non-finite", Priority.WARNING, lines[:1], True, rank=rank, outcome="suspect")


def _from_zeros(evidence: ParsedRun) -> Iterator[Finding]:
    """Trainer logs these in full, so a 0 is not a small number rounded."""
    lines = evidence.log.lines
    for name, fix in _STUCK_AT_ZERO.items():
        pattern = re.compile(rf"""['"]{name}['"]: '?([\d.e+-]+|nan|inf)""")
        logged = [
            (i, m[1]) for i in evidence.progress.steps if (m := pattern.search(lines[i].text))
        ]
        last = logged[-_ZEROS_IN_A_ROW:]
        if len(last) == _ZEROS_IN_A_ROW and all(value in ("0", "0.0") for _, value in last):
            finding = Finding("ineffective-update", Priority.WARNING, [last[0][0]], fixes=[fix])
            finding.summary = f"The {name} is 0 in each of the last steps that were logged."
            finding.ranks, finding.usual_advice = [], False
            yield finding


def _unexplained(evidence: ParsedRun) -> Iterator[Finding]:
    for index in alarms(evidence):
        if not outlived(index, evidence, catchable=True):
            yield Finding(UNKNOWN, Priority.UNEXPLAINED, [index])
    if (cut := evidence.tracebacks.unfinished) and not outlived(cut[0], evidence, catchable=True):
        index, frames = cut
        cause = judge_stack(frames)
        if cause:
            standing = Priority.VAGUE
        else:
            standing = Priority.UNEXPLAINED
        yield Finding(cause or UNKNOWN, standing, [index], frames=frames)
