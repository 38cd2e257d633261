"""Choosing the first real failure among a run's findings."""

from dataclasses import replace

from nbdist.diagnose.causes import CAUSES
from nbdist.diagnose.logs.parse.parsed_run import ParsedRun
from nbdist.diagnose.logs.rules.collect import find_all
from nbdist.diagnose.logs.rules.finding import AFTERMATH, UNKNOWN, Finding, Priority
from nbdist.diagnose.logs.rules.refining import refine

_MOST_PER_CAUSE = 300
_FROM_NANS = ("ZeroDivisionError", "ValueError", "AssertionError", "OverflowError")
_OWN_RANK = (
    r"didnotreceivegradforrank(\d{1,6}):|acrossallranks,butrank(\d{1,6})has"
    r"|\[(\d{1,6})\]:params\[\d+\]inthisprocess|collectivesonranks\.rank(\d{1,6})isrunning"
    r"|computedeviceanddeviceidonrank(\d{1,6}):"
)
_NATIVE_STACK = ("frame #", "Exception raised from")
# Clues that account for a CUDA error which says nothing itself.
_BEHIND_CUDA_ERRORS = ("arch-unsupported", "index-out-of-range", "driver-unavailable")


def judge(evidence: ParsedRun) -> list[Finding]:
    """The run's failures, the first real one first. A healthy run has none."""
    found = find_all(evidence)
    findings = _refined(found, evidence)
    failures = [finding for finding in findings if finding.standing < Priority.CLUE]
    if all(finding.cause == UNKNOWN for finding in failures):
        failures = _stuck_at_rendezvous(found, evidence) or failures
    if not failures:
        return []
    first = _first(failures, evidence)
    lead = _merged(_deepest(first, findings, evidence), first, findings, evidence)
    others: dict[str, Finding] = {}
    for finding in findings:
        if _is_separate(finding, lead, first):
            others.setdefault(finding.cause, finding)
    return [lead, *(_merged(other, other, findings, evidence) for other in others.values())]


def _refined(findings: list[Finding], evidence: ParsedRun) -> list[Finding]:
    """Refine a cause's findings, up to a number: a retry loop repeats one without end."""
    kept: dict[str, list[Finding]] = {}
    for finding in sorted(findings, key=lambda finding: (finding.standing, finding.index)):
        same = kept.setdefault(finding.cause, [])
        if len(same) >= _MOST_PER_CAUSE:
            continue
        if same and finding.cause in ("collective-timeout", "model-mismatch-across-ranks"):
            # Judged from the whole log, so once is enough.
            finding.cause, finding.ranks = same[0].cause, same[0].ranks
        elif finding.standing < Priority.CLUE:
            refine(finding, evidence)
        same.append(finding)
    return sorted((finding for same in kept.values() for finding in same), key=lambda f: f.index)


def _first(failures: list[Finding], evidence: ParsedRun) -> Finding:
    first = min(failures, key=lambda finding: (finding.standing, finding.index))
    if first.cause not in AFTERMATH or first.cause == "native-crash":
        return first
    # These are printed late or elsewhere, but they come before what they do to the other ranks.
    source = evidence.log.lines[first.index].source
    for finding in failures:
        elsewhere = evidence.log.lines[finding.index].source != source
        died = finding.standing == Priority.EXIT and finding.cause != "external-signal"
        silent = all(other.rank != finding.rank for other in failures if other.cause == first.cause)
        apart = silent and finding.rank is not None and first.rank is not None
        if died and apart:
            return finding
        earlier = finding.index < first.index
        if first.cause == "external-signal":  # a scheduler ends the rest once one task has failed
            if finding.ending and earlier and not first.proven and not first.ending:
                return finding
        elif finding.cause == "user-error" and finding.standing == Priority.ERROR and apart:
            return finding
        if finding.standing == Priority.LOOSE and (earlier or finding.cause not in AFTERMATH):
            return finding
        if elsewhere and finding.cause in ("user-error", "host-oom", "native-crash"):
            return finding
    return first


def _deepest(first: Finding, findings: list[Finding], evidence: ParsedRun) -> Finding:
    lead = first
    for _ in CAUSES:
        deeper = [other for other in findings if _explains(other, lead, evidence)]
        if not deeper:
            break
        lead = min(deeper, key=lambda finding: (not finding.proven, finding.standing))
    return lead


def _explains(deeper: Finding, finding: Finding, evidence: ParsedRun) -> bool:
    if finding.cause == UNKNOWN:
        return _is_cuda_error(finding) and deeper.cause in _BEHIND_CUDA_ERRORS
    if finding.cause == "user-error" and finding.words.startswith(_FROM_NANS):
        return deeper.cause == "non-finite" and deeper.index < finding.index
    if finding.cause not in CAUSES[deeper.cause].explains:
        return False
    if finding.cause == "no-gpu-visible":  # a broken driver says so only in a warning
        return True
    if deeper.standing >= Priority.WARNING:
        return not finding.proven and deeper.index < finding.index
    return deeper.standing != Priority.EXIT or finding.standing >= Priority.EXIT


def _is_cuda_error(finding: Finding) -> bool:
    return any(word in finding.words.lower() for word in ("cuda", "cublas", "cudnn"))


def _merged(lead: Finding, first: Finding, findings: list[Finding], evidence: ParsedRun) -> Finding:
    """One finding from all that show the cause. `first` is the failure that it explains."""
    kin = [finding for finding in findings if finding.cause in (lead.cause, first.cause)]
    if lead.cause == "user-error":
        kin = [finding for finding in kin if finding.words[:20] == lead.words[:20]]
    failed = [finding for finding in kin if finding.standing <= max(first.standing, Priority.LOOSE)]
    proof = next((f for f in failed if f.proven and f.cause == lead.cause), lead)
    if lead.ranks is not None:
        ranks = lead.ranks
    else:
        ranks = _culprits(lead, failed, findings, evidence)
    framed = [finding for finding in (first, *failed) if finding.frames]
    own = [finding for finding in framed if finding.rank is None or [finding.rank] == ranks[:1]]
    clues = [f.index for f in kin if f.standing == Priority.CLUE and f.cause != UNKNOWN]
    return replace(
        lead,
        lines=list(dict.fromkeys([*lead.lines, proof.index, first.index, *clues[:1]])),
        proven=proof.proven and proof.standing != Priority.CLUE and not _contested(lead, findings),
        ranks=ranks,
        frames=next((finding.frames for finding in own or framed), []),
        rank=next((finding.rank for finding in own or framed), lead.rank),
        fixes=list(dict.fromkeys(fix for f in kin if f.cause == lead.cause for fix in f.fixes)),
        standing=first.standing,
        stage=lead.stage or first.stage,
    )


def _contested(lead: Finding, findings: list[Finding]) -> bool:
    """An error that came before the proof may be what led to it."""
    return any(
        other.standing <= Priority.ERROR
        and other.index < lead.index
        and other.cause not in (lead.cause, *CAUSES[lead.cause].explains)
        for other in findings
    )


def _culprits(
    lead: Finding, failed: list[Finding], findings: list[Finding], evidence: ParsedRun
) -> list[int]:
    if lead.cause == UNKNOWN:
        failed = [finding for finding in failed if finding.rank not in evidence.victims]
    ranks = [finding.rank for finding in failed if finding.rank is not None]
    if not ranks and lead.cause in _BEHIND_CUDA_ERRORS:  # a kernel's own output names no rank
        ranks = [f.rank for f in findings if _is_cuda_error(f) and f.rank is not None]
    lines = evidence.log.lines
    waiting = {finding.rank for finding in findings if finding.cause == "collective-timeout"}
    exits = [exit for exit in evidence.first_exits() if exit.rank not in (None, *waiting)]
    first = min(
        exits, key=lambda e: lines[e.index].source != lines[lead.index].source, default=None
    )
    if first is None or first.rank is None:
        return list(dict.fromkeys(ranks or _named_in_messages(evidence)))
    if ranks and first.rank not in ranks:
        return list(dict.fromkeys(ranks))
    if not ranks and lead.cause == "external-signal":
        return []
    # Where the errors name no rank, those that ended like the first one failed like it.
    if not evidence.victim_lines and not any(f.words and f.rank is not None for f in failed):
        alike = (e for e in evidence.exits if e.code == first.code)
        ranks += [exit.rank for exit in alike if exit.rank is not None]
    return list(dict.fromkeys([first.rank, *ranks]))


def _named_in_messages(evidence: ParsedRun) -> list[int]:
    """Some of torch's errors say which rank raised them."""
    found = evidence.log.matches(_OWN_RANK)
    return [int(next(filter(None, match.groups()))) for _, match in found]


def _is_separate(finding: Finding, lead: Finding, first: Finding) -> bool:
    """Whether a finding is worth reporting beside the lead, and does not merely follow from it."""
    if finding.cause == lead.cause == "user-error":  # another rank may have a fault of its own
        elsewhere = finding.standing == Priority.ERROR and finding.rank != lead.rank
        return elsewhere and finding.words[:20] != lead.words[:20]
    if finding.cause in (lead.cause, first.cause, UNKNOWN, *CAUSES[lead.cause].explains):
        return False
    if finding.cause in CAUSES[lead.cause].rivals:
        return True
    if finding.cause == "non-finite":
        return finding.standing < Priority.CLUE
    return finding.standing <= Priority.LOOSE and finding.cause not in AFTERMATH


def _stuck_at_rendezvous(clues: list[Finding], evidence: ParsedRun) -> list[Finding]:
    """A log that ends while it still waits for the other ranks."""
    waiting = [clue.index for clue in clues if clue.cause == "rendezvous-failed"]
    # One retry is normal, but the barrier and the store speak only after a long wait.
    patient = len(waiting) > 1 or evidence.saying("in store based barrier", "retrying (try=")
    if not (waiting and patient) or evidence.progress.steps:
        return []
    later = evidence.log.lines[max(waiting) + 1 :]
    if sum(not line.text.startswith(_NATIVE_STACK) for line in later) > 2:
        return []
    return [Finding("rendezvous-failed", Priority.WARNING, waiting[-1:], ranks=[], outcome="hung")]
