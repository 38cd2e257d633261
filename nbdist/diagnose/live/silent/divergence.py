"""Replicas whose weights differ, and what made them differ."""

import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from nbdist.common.grouping import group_by_value
from nbdist.common.wording import listed, name_ranks
from nbdist.diagnose.causes import CAUSES
from nbdist.diagnose.live.findings import finding
from nbdist.diagnose.live.silent.replicas import Reports, replica_sets, step_stage
from nbdist.diagnose.shared.minority import minority
from nbdist.protocol.records import Frame
from nbdist.protocol.silent import LOADED_STATE, FirstSteps, Update
from nbdist.protocol.verdict import Verdict
from nbdist.state import RunState

CAUSE = "replicas-diverged"
CHECKSUM = 8  # bytes
MAX_CAMPS = 4

CLIP_TOGETHER = "Clip and scale gradients in the same way on every rank."
STEP_TOGETHER = "Call optimizer.step() on every rank or on none; all_reduce any reason to skip it."
SYNC_DIST = "In Lightning, log the metric with `sync_dist=True`."
_LOOK_CLOSER = "`%dist_compare model` and `%dist_compare optimizer` show what differs."


@dataclass(frozen=True)
class Split:
    """The first step after which replicas differ."""

    reports: Reports
    step: int
    weights: dict[int, bytes]
    names: list[str]  # of the parameters that differ
    compared: int

    @property
    def updates(self) -> dict[int, Update]:
        return {rank: self.reports[rank].updates[self.step - 1] for rank in self.weights}

    @property
    def first(self) -> FirstSteps:
        return self.reports[min(self.weights)]

    def ranks_whose(self, test: Callable[[Update], object]) -> list[int]:
        return [rank for rank, update in self.updates.items() if test(update)]


@dataclass(frozen=True)
class Reason:
    because: str
    fix: str
    where: Frame | None = None
    strays: list[int] | None = None  # the ranks that visibly did something else
    evidence: tuple[str, ...] = ()


def divergence_verdict(state: RunState, reports: Reports) -> Verdict | None:
    for replicas in replica_sets(reports):
        if split := _first_split(replicas):
            return _verdict(state, split)
        if verdict := _standing_still(state, replicas) or _never_averaged(state, replicas):
            return verdict
    return None


def _first_split(reports: Reports) -> Split | None:
    distinct = dict.fromkeys(report.names for report in reports.values() if report.updates)
    layouts = {names: names.splitlines() for names in distinct}
    if layouts:
        shared = set.intersection(*map(set, layouts.values()))
    else:
        shared = set()
    shared -= _private(reports)
    names = [name for name in next(iter(layouts.values()), []) if name in shared]
    places = {key: _places(layout, names) for key, layout in layouts.items()}
    if _out_of_step(reports):
        reports = {rank: _without_own_steps(r, places.get(r.names)) for rank, r in reports.items()}
    first = None
    for step in range(1, max(len(report.updates) for report in reports.values()) + 1):
        weights = {
            rank: _picked(report.updates[step - 1].checksums, places[report.names])
            for rank, report in reports.items()
            if len(report.updates) >= step
        }
        if len(set(weights.values())) > 1:
            first = first or Split(reports, step, weights, _differing(names, weights), len(names))
        elif first is not None and len(weights) > 1:
            return None  # something brings them together again, as local SGD does
    return first


def _out_of_step(reports: Reports) -> bool:
    """A wrapper averages on all ranks at once, so their steps are not the same steps."""
    steps = zip(*(report.updates for report in reports.values() if report.wrapper), strict=False)
    return any(len({update.averaged for update in updates}) > 1 for updates in steps)


def _without_own_steps(report: FirstSteps, shared: list[int] | None) -> FirstSteps:
    """One rank may also train something of its own, such as a probe for an evaluation."""
    weights = [_picked(update.checksums, shared) for update in report.updates]
    steps = zip(report.updates, weights, weights[:1] + weights, strict=False)
    return replace(report, updates=tuple(u for u, now, old in steps if u.averaged or now != old))


def _private(reports: Reports) -> set[str]:
    """A layer outside the wrapper whose shape differs by rank was never meant as a replica."""
    forms = {form for report in reports.values() for form in report.unsynced.items()}
    return {name for name, count in Counter(name for name, _ in forms).items() if count > 1}


def _places(layout: list[str], names: list[str]) -> list[int] | None:
    if layout == names:
        return None
    index = {name: place for place, name in enumerate(layout)}
    return [index[name] for name in names]


def _picked(checksums: bytes, places: list[int] | None) -> bytes:
    if places is None:
        return checksums
    return b"".join(checksums[CHECKSUM * place : CHECKSUM * (place + 1)] for place in places)


def _differing(names: list[str], weights: dict[int, bytes]) -> list[str]:
    first, *others = set(weights.values())
    spans = (slice(CHECKSUM * place, CHECKSUM * (place + 1)) for place in range(len(names)))
    pairs = zip(names, spans, strict=True)
    return [name for name, span in pairs if any(other[span] != first[span] for other in others)]


def _verdict(state: RunState, split: Split) -> Verdict:
    reason = next(filter(None, (explain(split) for explain in _EXPLANATIONS)), None)
    everyone = sorted(split.weights)
    ranks = minority(split.weights) or (reason and reason.strays) or everyone
    because = ""
    camps = list(group_by_value(split.weights).values())
    evidence = [
        f"{len(split.names):,} of {split.compared:,} trained tensors differ: {listed(split.names)}"
    ]
    fixes = [*CAUSES[CAUSE].fixes, _LOOK_CLOSER]
    if reason:
        because = f", because {reason.because}"
        evidence += reason.evidence
        fixes = [reason.fix]
    if len(camps) < len(everyone):
        evidence.append(f"Equal among themselves: {listed(list(map(name_ranks, camps)))}")
    lines = split.reports[ranks[0]].lines
    return finding(
        state,
        "suspect",
        CAUSE,
        ranks,
        f"{whose_weights_differ(ranks, everyone)} after step {split.step}{because}.",
        evidence=evidence,
        fixes=fixes,
        where=(reason and reason.where) or lines.step or lines.backward,
        stage=step_stage(split.first, split.step),
    )


def whose_weights_differ(ranks: list[int], everyone: list[int]) -> str:
    if ranks == everyone:
        return "the replicas' weights differ"
    return f"the weights of {name_ranks(ranks)} differ from the others'"


def _unaveraged(split: Split) -> Reason | None:
    if split.first.wrapper and split.names[0] in split.first.unsynced:
        return None  # the wrapper's own tensors come first, so they are equal
    if strays := split.ranks_whose(lambda update: not update.averaged):
        return why_unaveraged(split.reports[strays[0]], strays)
    return None


def why_unaveraged(report: FirstSteps, strays: list[int]) -> Reason | None:
    lines = report.lines
    if report.wrapper != "DDP":
        because = "gradients were not averaged before that step"
        fix = "Average the gradients before every optimizer step."
        if not lines.averaging:
            return None
        return Reason(because, fix, lines.averaging, strays)
    if lines.bypass is not None and lines.unwrapping is not None:
        return Reason(
            f"{lines.unwrapping} replaces the DDP wrapper with the model inside it, so no gradient "
            "is averaged",
            f"At {lines.unwrapping}, keep the unwrapped model in another variable, and go on "
            "training the DDP wrapper.",
            lines.unwrapping,
            strays,
        )
    if lines.bypass is not None:
        return Reason(
            f"{lines.bypass} calls the module inside the DDP wrapper, so no gradient is averaged",
            f"At {lines.bypass}, call what DistributedDataParallel returned, not its `.module` "
            "or the model that it was given.",
            lines.bypass,
            strays,
        )
    if lines.no_sync is not None:
        return Reason(
            "the step's last backward ran under no_sync(), so its gradients are not averaged",
            f"Run the last forward and backward before each step outside no_sync() "
            f"({lines.no_sync}).",
            lines.no_sync,
            strays,
        )
    return Reason(
        "DDP averaged no gradient in that step",
        "Compute the loss by calling the DDP wrapper itself, outside no_sync(), and not through "
        "a method of its `.module`.",
        lines.forward or lines.backward,
        strays,
    )


def _left_out(split: Split) -> Reason | None:
    report = split.first
    names = [name for name in report.unsynced if name in split.names]
    if not names:
        return None
    if not report.wrapper:
        return _missed_by_hand(names, report)
    return Reason(
        f"{report.wrapper} does not cover {listed(names)}",
        f"Add or unfreeze {names[0]} before the model is wrapped, and make it part of that model "
        f"or wrap its own: {report.wrapper} averages only the trainable parameters that it was "
        "given.",
        report.lines.addition or report.lines.optimizer,
    )


def _missed_by_hand(names: list[str], report: FirstSteps) -> Reason:
    return Reason(
        f"the averaging of gradients leaves out {listed(names)}",
        f"Give all_reduce the gradient of every trained parameter, {names[0]} too.",
        report.lines.averaging,
    )


def _left_out_of_a_copy(split: Split) -> Reason | None:
    """Gradients that travel in one flat buffer are known only by their effect."""
    by_hand = not split.first.wrapper and split.first.lines.averaging
    partly = len(split.names) < split.compared
    if by_hand and partly:
        return _missed_by_hand(split.names, split.first)
    return None


def _edited_weights(split: Split) -> Reason | None:
    if not (strays := split.ranks_whose(lambda update: update.edited_weights)):
        return None
    return Reason(
        f"{name_ranks(strays)} changed weights outside the optimizer",
        "Change weights in the same way on every rank, or broadcast them afterwards; to load a "
        "checkpoint on one rank, do so before wrapping the model.",
        split.reports[strays[0]].lines.editing,
        strays,
    )


def _loaded_state(split: Split) -> Reason | None:
    strays = split.ranks_whose(lambda update: LOADED_STATE in update.settings)
    if not 0 < len(strays) < len(split.weights):
        return None
    lines = split.reports[strays[0]].lines
    return Reason(
        f"only {name_ranks(strays)} loaded the optimizer's state",
        "Call optimizer.load_state_dict() on every rank: a wrapper broadcasts the weights, but "
        "not the optimizer's state.",
        lines.tuning or lines.optimizer,
        strays,
    )


def _other_settings(split: Split) -> Reason | None:
    settings = group_by_value({rank: update.settings for rank, update in split.updates.items()})
    if len(settings) < 2:
        return None
    common = set.intersection(*(set(text.split()) for text in settings))
    evidence = tuple(
        f"{name_ranks(ranks)}: {' '.join(w for w in text.split() if w not in common) or text}"
        for text, ranks in list(settings.items())[:MAX_CAMPS]
    )
    lines = split.first.lines
    where = lines.tuning
    fix = "Give the optimizer the same settings on every rank, and step its scheduler on all."
    if split.step > 1:
        where = where or lines.retuning
        fix += f" If it follows a metric, average that over the ranks first. {SYNC_DIST}"
    return Reason(
        "the optimizer's settings differ between ranks",
        fix,
        where or lines.optimizer,
        split.ranks_whose(lambda update: update.retuned),
        evidence,
    )


def _skipped_step(split: Split) -> Reason | None:
    backwards = {rank: update.backwards for rank, update in split.updates.items()}
    return why_skipped(split.first, backwards)


def why_skipped(report: FirstSteps, backwards: dict[int, int]) -> Reason | None:
    """`backwards` are those that each rank ran for this step."""
    fewest = min(backwards.values())
    if strays := [rank for rank, count in backwards.items() if count > fewest]:
        because = f"{name_ranks(strays)} skipped a step that the others took"
        return Reason(because, STEP_TOGETHER, report.lines.skipping, strays)
    return None


def _edited_gradients(split: Split) -> Reason | None:
    strays = split.ranks_whose(lambda update: update.edited_gradients)
    where = split.first.lines.editing
    if not strays or len(strays) == len(split.weights):
        return None
    return Reason(
        f"{name_ranks(strays)} changed gradients after they were averaged",
        CLIP_TOGETHER,
        where,
        strays,
    )


def _different_start(split: Split) -> Reason | None:
    if split.first.wrapper or split.step > 1:
        return None
    if len({split.reports[rank].start for rank in split.weights}) < 2:
        return None
    return Reason(
        "they differed before it, and averaging gradients does not make them equal",
        "Broadcast rank 0's parameters before training, as DDP does, or build the model with the "
        "same seed on every rank.",
        split.first.lines.seed,
    )


_EXPLANATIONS = (
    _unaveraged,
    _left_out,
    _different_start,
    _loaded_state,
    _other_settings,
    _edited_weights,
    _skipped_step,
    _left_out_of_a_copy,
    _edited_gradients,
)


def _standing_still(state: RunState, reports: Reports) -> Verdict | None:
    """Some replicas never update their weights, while others do."""
    idle = {rank: not report.updates for rank, report in reports.items()}
    strays = [rank for rank, report in reports.items() if idle[rank] and report.neglect]
    if not strays or all(idle.values()) or not reports[strays[0]].names:
        return None
    stepping = next(report for report in reports.values() if report.updates)
    return finding(
        state,
        "suspect",
        CAUSE,
        minority(idle) or strays,
        f"the replicas' weights differ, because {name_ranks(strays)} never stepped the optimizer.",
        fixes=[STEP_TOGETHER],
        where=stepping.lines.step,
        stage=step_stage(stepping),
    )


def _never_averaged(state: RunState, reports: Reports) -> Verdict | None:
    """With equal batches the weights stay equal, but the wrapper is bypassed all the same."""
    first = reports[min(reports)]
    if any(r.joined or r.wrapper != "DDP" or not r.updates for r in reports.values()):
        return None
    if first.lines.bypass is None and zlib.crc32(first.updates[-1].checksums) == first.start:
        return None  # no weight has changed, so there may have been no gradient to average
    reason = why_unaveraged(first, [])
    assert reason is not None
    summary = f"nothing keeps the replicas' weights equal, because {reason.because}."
    return finding(
        state,
        "suspect",
        CAUSE,
        sorted(reports),
        summary,
        fixes=[reason.fix],
        where=reason.where,
        stage=step_stage(first),
    )
