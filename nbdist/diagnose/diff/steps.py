"""The first step at which the data, loss, gradient norm or learning rate of two runs part."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from nbdist.common.grouping import group_by_value
from nbdist.diagnose.diff.result import Curve, Parting
from nbdist.protocol.steps import FINGERPRINT_MODULUS, StepRecord
from nbdist.state import RunState

DATA, LOSS, NORM, RATE = "data", "loss", "gradient norm", "learning rate"
TELLING_RATIO = 10  # a loss differs with the batch; by this much, it differs for another reason
FIRST_STEPS = 8  # ranks that get the same data in all of these share their batches


class Measure(NamedTuple):
    read: Callable[[StepRecord], float | None]
    tolerance: float  # relative
    rough_tolerance: float  # with 16-bit floats or TF32
    negligible: float  # a difference that never counts


# In the order in which one affects the next, within a step.
MEASURES = {
    LOSS: Measure(lambda record: record.loss, 1e-5, 1e-2, 1e-6),
    NORM: Measure(lambda record: record.grad_norm, 1e-4, 5e-2, 1e-6),
    RATE: Measure(lambda record: record.lr, 1e-6, 1e-6, 0.0),
}


class Batch(NamedTuple):
    """What one rank, or all together, trained on in a step. None is unknown."""

    samples: int | None
    elements: int | None
    inputs: int | None
    indices: int | None

    def __str__(self) -> str:
        fingerprint = self.indices if self.inputs is None else self.inputs
        return f"{self.samples or '?'} samples, fingerprint {fingerprint or 0:04x}"


class KeptSteps:
    """A run's records, by the step of the whole training and by rank."""

    def __init__(self, state: RunState, resumed_at: int) -> None:
        self.resumed_at = resumed_at
        self.records: dict[int, dict[int, StepRecord]] = {}
        for rank, own in sorted(state.steps.ranks.items()):
            for record in own.records:
                self.records.setdefault(record.step + resumed_at, {})[rank] = record
        self.last = max(self.records, default=0)
        self._stepping = len(state.steps.ranks)
        count = min([FIRST_STEPS, *(len(own.records) for own in state.steps.ranks.values())])
        first = {
            rank: tuple(map(_batch_of, own.records[:count]))
            for rank, own in state.steps.ranks.items()
        }
        self._readers = [ranks[0] for ranks in group_by_value(first).values()]

    def is_whole(self, step: int) -> bool:
        """A long run keeps other steps of each rank, and a rank may have failed in this one."""
        return len(self.records.get(step, ())) == self._stepping > 0

    def mean(self, measure: str, step: int) -> float | None:
        values = map(MEASURES[measure].read, self.records[step].values())
        known = [value for value in values if value is not None]
        if not known:
            return None
        return sum(known) / len(known)

    def curve(self, measure: str) -> Curve:
        means = ((step, self.mean(measure, step)) for step in sorted(self.records))
        return {step: mean for step, mean in means if mean is not None}

    def batch(self, step: int) -> Batch:
        """The global batch. Ranks that share theirs, as in tensor parallelism, count once."""
        parts = (_batch_of(self.records[step][rank]) for rank in self._readers)
        samples, elements, *sums = map(_total, zip(*parts, strict=True))
        inputs, indices = (total and total % FINGERPRINT_MODULUS for total in sums)
        return Batch(samples, elements, inputs, indices)

    def global_batch(self) -> int | None:
        """The usual number of samples in one of the first steps."""
        first = range(self.resumed_at + 1, self.resumed_at + 1 + FIRST_STEPS)
        counts = [self.batch(step).samples for step in first if self.is_whole(step)]
        return max(filter(None, counts), default=None)


def _batch_of(record: StepRecord) -> Batch:
    return Batch(
        record.sample_count, record.input_size, record.input_fingerprint, record.index_fingerprint
    )


def _total(values: Iterable[int | None]) -> int | None:
    known = list(values)
    if None in known:
        return None
    return sum(filter(None, known))


def same_data(a: Batch, b: Batch, *, padded_alike: bool = False) -> bool | None:
    """None if there is no telling. Padding depends on how the samples are divided."""
    if a.samples and b.samples and a.samples != b.samples:
        return False
    has_inputs = a.inputs is not None and b.inputs is not None
    if has_inputs and padded_alike:
        return (a.inputs, a.elements) == (b.inputs, b.elements)
    if has_inputs and (a.inputs == b.inputs or a.elements == b.elements):
        return a.inputs == b.inputs
    if a.indices is not None and b.indices is not None:
        return a.indices == b.indices
    return None


class StepComparison:
    """Rank by rank if both runs divide a batch alike, and else by the means and the whole batch."""

    def __init__(self, a: RunState, b: RunState) -> None:
        self.rough = _has_low_precision(a) or _has_low_precision(b)
        self.a, self.b = KeptSteps(a, a.steps.resumed_at), KeptSteps(b, b.steps.resumed_at)
        if not (self.a.resumed_at or self.b.resumed_at):
            if resumed_at := self._place_in(self.a, self.b):
                self.b = KeptSteps(b, resumed_at)
            elif resumed_at := self._place_in(self.b, self.a):
                self.a = KeptSteps(a, resumed_at)
        self.by_rank = _division(a) == _division(b)
        self.steps = sorted(filter(self._is_comparable, self.a.records.keys() & self.b.records))
        self.norms_comparable = _norm_shards(a) == _norm_shards(b)
        self.compared: set[str] = set()
        self.first_inexact: int | None = None  # a step whose loss differs, within the tolerance

    def _is_comparable(self, step: int) -> bool:
        if self.by_rank:
            return bool(self.a.records[step].keys() & self.b.records[step])
        return self.a.is_whole(step) and self.b.is_whole(step)

    def _place_in(self, whole: KeptSteps, part: KeptSteps) -> int:
        """A plain loop does not say that it resumed, but its first batch and loss tell where."""
        if not (whole.is_whole(1) and part.is_whole(1)):
            return 0
        batch, loss = part.batch(1), part.mean(LOSS, 1)
        if same_data(whole.batch(1), batch) is not False:
            return 0
        for step in filter(whole.is_whole, sorted(whole.records)):
            if self._agree(LOSS, whole.mean(LOSS, step), loss) and same_data(
                whole.batch(step), batch
            ):
                return step - 1
        return 0

    def tolerance(self, measure: str) -> float:
        if self.rough:
            return MEASURES[measure].rough_tolerance
        return MEASURES[measure].tolerance

    def _agree(self, measure: str, a: float | None, b: float | None) -> bool | None:
        if a is None or b is None:
            return None
        if math.isnan(a) or math.isnan(b):
            return math.isnan(a) and math.isnan(b)
        negligible = MEASURES[measure].negligible
        return math.isclose(a, b, rel_tol=self.tolerance(measure), abs_tol=negligible)

    def partings(self) -> list[Parting]:
        measures = [m for m in (DATA, *MEASURES) if m != NORM or self.norms_comparable]
        return sorted(filter(None, map(self._parting, measures)), key=lambda found: found.step)

    def _parting(self, measure: str) -> Parting | None:
        agreed_at = None
        for step in self.steps:
            pairs = self._pairs(measure, step)
            results = {rank: self._judge(measure, step, *pair) for rank, pair in pairs.items()}
            if any(result is not None for result in results.values()):
                self.compared.add(measure)
            if apart := [rank for rank, result in results.items() if result is False]:
                ranks = [r for r in apart if r is not None] or self._not_finite(measure, step)
                ours, theirs = map(_written, pairs[apart[0]])
                return Parting(measure, step, ranks, ours, theirs, agreed_at)
            if any(results.values()):
                agreed_at = step
        return None

    def _pairs(self, measure: str, step: int) -> dict[int | None, tuple[Any, Any]]:
        """By rank, or under None for all ranks together."""
        if self.by_rank:
            read = _batch_of if measure == DATA else MEASURES[measure].read
            ours, theirs = self.a.records[step], self.b.records[step]
            return {rank: (read(ours[rank]), read(theirs[rank])) for rank in ours if rank in theirs}
        if measure == DATA:
            return {None: (self.a.batch(step), self.b.batch(step))}
        return {None: (self.a.mean(measure, step), self.b.mean(measure, step))}

    def _judge(self, measure: str, step: int, a: Any, b: Any) -> bool | None:
        if measure == DATA:
            return same_data(a, b, padded_alike=self.by_rank)
        agree = self._agree(measure, a, b)
        if agree and measure == LOSS and a != b and not math.isnan(a):
            self.first_inexact = self.first_inexact or step
        return agree

    def _not_finite(self, measure: str, step: int) -> list[int]:
        """The only ranks that can be named when means are compared."""
        if measure == DATA:
            return []
        read = MEASURES[measure].read
        both = [*self.a.records[step].items(), *self.b.records[step].items()]
        return sorted({rank for rank, record in both if not math.isfinite(read(record) or 0)})

    def far_apart(self) -> Iterator[tuple[int, float, float]]:
        """The steps whose mean losses differ by more than other data would explain."""
        for step in self.steps:
            a, b = self.a.mean(LOSS, step), self.b.mean(LOSS, step)
            if a is None or b is None or self._agree(LOSS, a, b):
                continue
            low, high = sorted((abs(a), abs(b)))
            if math.isfinite(a) != math.isfinite(b) or high > TELLING_RATIO * low:
                yield step, a, b


def _written(value: float | Batch) -> str:
    if isinstance(value, Batch):
        return str(value)
    return f"{value:.7g}"


def _has_low_precision(state: RunState) -> bool:
    torch, model, deepspeed = (state.settings.get(n, {}) for n in ("torch", "model", "DeepSpeed"))
    switches = [deepspeed.get("fp16.enabled"), deepspeed.get("bf16.enabled")]
    if state.device == "cuda":
        switches.append(torch.get("allow_tf32"))
    return "True" in switches or "16" in torch.get("autocast", "") + model.get("dtype", "")


def _division(state: RunState) -> tuple[int, int]:
    """Among how many ranks and micro-batches."""
    first = (record for own in state.steps.ranks.values() for record in own.records[:1])
    return len(state.ranks), max((record.backwards for record in first), default=0)


def _norm_shards(state: RunState) -> int:
    """Unless the script clips, a rank knows the norm of only its own shard of the gradient."""
    wrappers = {stage.wrapper for rank in state.ranks[:1] for stage in rank.stages}
    norms = {repr(r.grad_norm) for own in state.steps.ranks.values() for r in own.records[:1]}
    if wrappers & {"fsdp", "other"} and len(norms) > 1:
        return len(state.ranks)
    return 1
