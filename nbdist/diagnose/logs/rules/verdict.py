"""Writing findings as verdicts, with the lines that prove them."""

from nbdist.common.wording import clip, name_ranks, ranks_that, sentence
from nbdist.diagnose.causes import CAUSES
from nbdist.diagnose.causes.phrase import unsquashed_index
from nbdist.diagnose.logs.parse import frames
from nbdist.diagnose.logs.parse.parsed_run import ParsedRun
from nbdist.diagnose.logs.rules.finding import UNKNOWN, Finding
from nbdist.diagnose.logs.rules.stages import find_stage
from nbdist.protocol.verdict import Confidence, Outcome, Verdict

_QUOTE_WIDTH, _SUMMARY_WIDTH, _LEAD_IN = 320, 140, 100


def healthy() -> Verdict:
    return Verdict(
        outcome="ok",
        confidence="likely",
        summary="The log shows no failure that nbdist knows.",
        fixes=[
            "Next: a hang prints nothing, so for a stuck job run `%dist_inspect` on its machine."
        ],
    )


def tell(finding: Finding, evidence: ParsedRun, *, name_sources: bool) -> Verdict:
    cause = CAUSES[finding.cause]
    ranks = finding.ranks or []
    on_culprit = finding.rank in (None, *ranks) and cause.id != "collective-timeout"
    quotes = [_quote(index, finding, evidence, name_sources) for index in finding.lines]
    fixes = list(finding.fixes)
    if finding.usual_advice:
        fixes += [*cause.fixes, f"Next: {cause.next_step}"]
    return Verdict(
        outcome=_outcome(finding, evidence),
        cause=cause.id,
        confidence=_confidence(finding),
        ranks=ranks,
        stage=find_stage(finding, evidence),
        location=frames.location(finding.frames) if on_culprit else None,
        summary=_summary(finding),
        evidence=[*quotes, *finding.notes, *_victims(ranks, evidence)],
        fixes=fixes,
    )


def _confidence(finding: Finding) -> Confidence:
    if finding.cause == UNKNOWN:
        return "unknown"
    return "proven" if finding.proven else "likely"


def _summary(finding: Finding) -> str:
    if finding.summary:
        return finding.summary
    if finding.ranks:
        who = sentence(name_ranks(finding.ranks))
    else:
        who = "The run"
    if finding.cause == "user-error":
        words = finding.words.partition("\n")[0]
        return f"{who} raised {clip(words, _SUMMARY_WIDTH)}"
    explanation = CAUSES[finding.cause].explanation
    if finding.cause == UNKNOWN:
        return f"{who} {finding.ending or 'failed'}, and the log does not say why."
    what = ""
    if finding.ranks or finding.ending:
        what = f"{who} {finding.ending or 'failed'}. "
    if finding.proven:
        return f"{what}{explanation}"
    return f"{what}Most likely: {explanation}"


def _outcome(finding: Finding, evidence: ParsedRun) -> Outcome:
    outcome = finding.outcome or CAUSES[finding.cause].outcome
    ended = finding.words or evidence.exits or evidence.tracebacks.unfinished
    if outcome == "suspect" and ended:
        return "failed"
    return outcome


def _quote(index: int, finding: Finding, evidence: ParsedRun, name_source: bool) -> str:
    line = evidence.log.lines[index]
    start = 0
    if finding.offset is not None and evidence.log.index_at(finding.offset) == index:
        start = unsquashed_index(line.text, finding.offset - evidence.log.offset_of(index))
    skip = 0
    if start > _QUOTE_WIDTH - _LEAD_IN:
        skip = max(0, start - _LEAD_IN)
    if name_source:
        where = f"{line.source}:{line.number}"
    else:
        where = f"line {line.number}"
    who = ""
    if line.rank is not None:
        who = f" (rank {line.rank})"
    quoted = clip(line.text[skip:], _QUOTE_WIDTH)
    if skip:
        quoted = f"…{quoted}"
    return f"{where}{who}: {quoted}"


def _victims(culprits: list[int], evidence: ParsedRun) -> list[str]:
    victims = [rank for rank in evidence.victims if rank is not None and rank not in culprits]
    if not victims:
        return []
    return [sentence(f"{ranks_that(victims, 'is a victim', 'are victims')} of a peer's failure.")]
