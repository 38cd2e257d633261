"""What would fit, when even the lowest value does not. This is arithmetic, not a trial."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from math import sqrt

from nbdist.bisection.strategy import Trial
from nbdist.cluster import ClusterCore
from nbdist.common.units import size
from nbdist.common.wording import sentence
from nbdist.errors import NbdistError
from nbdist.protocol.trials import ModelFootprint

CHECKPOINTING, HALF, FSDP = "gradient checkpointing", "half precision", "FSDP"
WORTHWHILE = 0.95  # a change must bring the need below this share


def with_build(trial: Trial, lowest: int, cluster: ClusterCore) -> Trial:
    """Add what `remedies` will need, while the ranks are still there to be asked."""
    if trial.outcome == "oom" and trial.value == lowest and trial.ranks:
        with suppress(NbdistError):
            (build,) = cluster.ask("trial_build", ModelFootprint, trial.ranks[:1]).values()
            return replace(trial, build=build)
    return trial


def remedies(trial: Trial) -> Iterator[str]:
    """The first rank that ran out stands for all."""
    build, nproc = trial.build, len(trial.usage)
    usage = None
    if trial.ranks:
        usage = trial.usage[trial.ranks[0]]
    if build is None or not build.weights or usage is None or not usage.limit:
        yield "It ran out before its model was built; `%dist_estimate --help` shows how to size it."
        return
    limit, activations = usage.limit, _activations(build, usage.peak or 0)
    # It did run out, so whatever the arithmetic lacks of the limit is memory that it missed.
    missed = max(0, limit - _need(build, activations, nproc, ()))

    def need(changes: Sequence[str]) -> float:
        return _need(build, activations + missed, nproc, changes)

    def told(changes: Sequence[str]) -> str:
        names = " with ".join(f"FSDP over {nproc} ranks" if c == FSDP else c for c in changes)
        if need(changes) > WORTHWHILE * need(()):
            return sentence(f"{names} would not help.")
        if need(changes) < limit:
            fate = "may fit"
        else:
            fate = "is still too much"
        return sentence(f"{names}: about {size(need(changes))}, which {fate}.")

    if _has_run(build):
        counted = "activations as far as the run got"
    else:
        counted = "only the weights so far"
    if missed:
        amount = "more than"
    else:
        amount = f"at least {size(need(()))}, against"
    yield f"It needs {amount} the {size(limit)} that it has. Estimates, counting {counted}:"
    options = _applicable(build, nproc)
    yield from (told([option]) for option in options)
    options = [option for option in options if need([option]) <= WORTHWHILE * need(())]
    mixes = [mix for count in (1, 2, 3) for mix in combinations(options, count)]
    enough = next((mix for mix in mixes if need(mix) < limit), None)
    if enough is None:
        if len(options) > 1:
            yield from map(told, mixes[-1:])
        yield "That leaves LoRA, quantized weights or more ranks: see `%dist_estimate --help`."
    elif len(enough) > 1:
        yield told(enough)


def _applicable(build: ModelFootprint, nproc: int) -> list[str]:
    applies = {
        CHECKPOINTING: _has_run(build) and not build.checkpointed,
        HALF: build.in_fp32 > build.weights / 10,
        FSDP: nproc > 1 and not build.sharded,
    }
    return [option for option, does in applies.items() if does]


def _has_run(build: ModelFootprint) -> bool:
    """Before there is an optimizer, LoRA may yet freeze the weights."""
    return build.moments is not None


def _activations(build: ModelFootprint, peak: int) -> int:
    return max(0, peak - build.held - build.trainable * build.replicated) * _has_run(build)


def _need(build: ModelFootprint, activations: float, nproc: int, changes: Sequence[str]) -> float:
    trained = build.trainable * _has_run(build)
    lasting: float = build.weights + trained * (build.moments or 0)
    gradients: float = trained
    if FSDP in changes:
        lasting, gradients = lasting / nproc + build.largest_unit, gradients / nproc
    elif build.replicated:
        lasting += trained  # DDP's buckets
    if CHECKPOINTING in changes:
        activations /= sqrt(max(build.blocks, 1))
    if HALF in changes:
        scale = 1 - build.in_fp32 / build.weights / 2
    else:
        scale = 1
    return scale * (lasting + gradients + activations)
