"""From the culprits' cases to one verdict."""

from textwrap import shorten

import msgspec

from nbdist.common.grouping import group_by_message
from nbdist.common.wording import name_ranks, sentence
from nbdist.diagnose.causes import CAUSES
from nbdist.diagnose.live.failures.case import Case, Explanation
from nbdist.diagnose.live.failures.gpus import sticky_advice
from nbdist.diagnose.live.failures.rules import explain
from nbdist.diagnose.live.findings import finding
from nbdist.diagnose.live.hangs import describe_wait
from nbdist.protocol.verdict import Outcome, Verdict
from nbdist.state import RunState

MAX_WORDINGS = 4


def verdict_on(state: RunState, cases: list[Case], outcome: Outcome) -> Verdict:
    """The first rank at fault comes first. Ranks that failed for another reason go in `also`."""
    alike: dict[object, list[tuple[Case, Explanation]]] = {}
    for case in cases:
        found = explain(case)
        alike.setdefault((found.cause, found.kind), []).append((case, found))
    main, *also = (_verdict(state, group, outcome) for group in alike.values())
    blamed = {*main.ranks, *(case.rank.rank for case in cases)}
    evidence = main.evidence
    if outcome != "suspect":
        evidence = [*main.evidence, *_consequences(state, blamed)]
    return msgspec.structs.replace(main, evidence=evidence, also=also)


def _verdict(state: RunState, group: list[tuple[Case, Explanation]], outcome: Outcome) -> Verdict:
    case, found = next((pair for pair in group if pair[1].confidence == "proven"), group[0])
    if found.ranks is not None:  # tell it from the first culprit's side, if that failed too
        case, found = next((p for p in group if p[0].rank.rank == found.ranks[0]), (case, found))
    if found.ranks is None:
        ranks = [case.rank.rank for case, _ in group]
    else:
        ranks = list(found.ranks)
    evidence = list(found.evidence)
    wordings = group_by_message({case.rank.rank: case.headline for case, _ in group if case.error})
    exits = case.error is not None and case.error.type == "SystemExit"
    if not exits and (len(wordings) > 1 or case.headline not in found.what_happened):
        raised = [
            f"{name_ranks(members)} raised {shorten(text, 160, placeholder='…')}"
            for text, members in wordings.items()
        ]
        evidence += raised[:MAX_WORDINGS]
    sticky, restart = sticky_advice(case)
    where = found.where
    stage = None
    if ranks[0] == case.rank.rank or found.ranks is None:
        where = where or case.where
        stage = case.stage
    return finding(
        state,
        outcome,
        found.cause,
        ranks,
        f"{name_ranks(ranks)} {found.what_happened}",
        evidence=[*evidence, *filter(None, [case.aftermath]), *sticky],
        fixes=[*restart, *(found.fixes or CAUSES[found.cause].fixes)],
        confidence=found.confidence,
        where=where,
        stage=stage,
    )


def _consequences(state: RunState, blamed: set[int]) -> list[str]:
    lines = [describe_wait(state, wait) for wait in state.waits[:MAX_WORDINGS]]
    if victims := set(state.failed_ranks) - blamed:
        lines.append(f"{name_ranks(victims)} failed only as a result, on losing a peer")
    return list(map(sentence, lines))
