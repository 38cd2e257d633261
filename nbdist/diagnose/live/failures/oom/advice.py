"""What would make a run's own tensors fit, and how much each change should save."""

from collections.abc import Iterator
from dataclasses import dataclass

from nbdist.common.units import size
from nbdist.diagnose.shared.memory import growth_fix
from nbdist.protocol.memory import OutOfMemory

WORTHWHILE = 0.05  # of the capacity
MOST_FIXES = 4

Saving = tuple[float, str]  # bytes, and the advice with {} where they go


@dataclass(frozen=True)
class OomFacts:
    note: OutOfMemory
    wanted: int
    capacity: int
    stage: str
    building: bool  # what it asked for was a weight
    computing: bool  # the model has begun to run
    ranks: int
    trainer: bool
    on_gpu: bool

    @property
    def weights(self) -> int:
        """Before the model runs, some of its weights may not have arrived yet."""
        held = self.note.held.of("frozen parameters", "trainable parameters")
        if self.computing and held:
            return held
        return max(held + self.wanted * self.building, self.note.build.weights)

    @property
    def in_fp32(self) -> float:
        """The share of the weights. A model that was half built is gone by the time it is sized."""
        build = self.note.build
        if 2 * build.weights >= self.weights > 0:
            return build.in_fp32 / build.weights
        dtypes = [t.dtype for t in self.note.held.largest if t.part.endswith("parameters")]
        return dtypes[:1] == ["float32"]

    @property
    def trainable(self) -> int:
        training = self.note.build.moments is not None or self.note.held.of("gradients")
        if not training:
            return 0
        return min(self.note.build.trainable, self.weights)

    @property
    def state(self) -> int:
        made = self.note.held.of("optimizer state")
        if self.stage == "training":
            return made
        return self.trainable * (self.note.build.moments or 0)

    @property
    def buckets(self) -> int:
        """DDP's second copy of the gradients."""
        build = self.note.build
        if not build.replicated:
            return 0
        viewed = self.note.held.of("activations") and not self.note.held.of("DDP and FSDP buffers")
        if viewed:
            return 0
        return min(build.trainable, self.weights)

    @property
    def fixed(self) -> int:
        """What a step needs whatever its batch."""
        return self.weights + self.trainable + self.state + self.buckets

    @property
    def activations(self) -> int:
        return self.note.held.of("activations", "activations and temporaries")

    @property
    def batch_bytes(self) -> int:
        """What grows with the batch, as far as it got."""
        if self.stage == "optimizer_step" or not self.computing:
            return 0
        return self.activations + self.note.held.of("temporaries") + self.wanted

    @property
    def batch_matters(self) -> bool:
        """Whether a smaller batch might fit. Once there is an optimizer, this may be the batch."""
        before_forward = not self.computing and self.note.build.moments is not None
        return self.fixed <= self.capacity and bool(self.batch_bytes or before_forward)

    @property
    def leak(self) -> int:
        growth = self.note.growth
        if growth and growth.size >= 2 * WORTHWHILE * self.capacity:
            return growth.size
        return 0


def advise(facts: OomFacts) -> list[str]:
    """The least drastic first."""
    if facts.leak and facts.note.growth:
        return [f"{growth_fix(facts.note.growth)}: that saves {size(facts.leak)} so far."]
    least = WORTHWHILE * facts.capacity
    cheap = [pair for pair in _of_the_batch(facts) if pair[0] >= min(least, facts.wanted or least)]
    others = [pair for pair in (*_of_the_model(facts), *_of_the_rest(facts)) if pair[0] >= least]
    largest = sorted(others, reverse=True)[: MOST_FIXES - len(cheap)]
    chosen = [*cheap, *(pair for pair in others if pair in largest)]
    fixes = [text.replace("{}", size(saved)) for saved, text in chosen]
    if facts.fixed > facts.capacity:
        partial = facts.building and facts.note.build.weights < facts.weights
        need = f"than {size(facts.fixed)}"
        if partial:
            need = "memory; `%dist_estimate --help` shows how to work out how much"
        return [*fixes, f"Give each rank more {need}. No batch size would fit."]
    return fixes or [f"Free {size(facts.wanted)} or more; `%dist_memory` shows what is held."]


def _of_the_batch(facts: OomFacts) -> Iterator[Saving]:
    if facts.fixed > facts.capacity or not facts.batch_bytes:
        return
    build, training = facts.note.build, facts.trainable
    make_up = ""
    if training:
        make_up = ", and accumulate gradients to make up for it"
    yield (
        facts.batch_bytes / 2,
        f"Halve the batch size or the sequence length{make_up}: that saves about {{}} at this "
        "point. `%dist_bisect batch_size=1..64` finds the largest that fits.",
    )
    if training and not build.checkpointed and build.blocks > 2:
        if facts.trainer:
            how = "`gradient_checkpointing=True`"
        else:
            how = "gradient checkpointing"
        saved = facts.activations * (1 - 1 / build.blocks)
        yield saved, f"Turn on {how}: that saves up to {{}} of activations."
    if not training and facts.note.build.trainable:
        yield facts.activations, "If this is not training, `torch.no_grad()` saves up to {}."


def _of_the_model(facts: OomFacts) -> Iterator[Saving]:
    build, frozen = facts.note.build, facts.weights - facts.note.build.trainable
    if not facts.trainer:  # which has no such argument
        yield facts.buckets, "Pass `gradient_as_bucket_view=True` to DDP: that saves {}."
    if facts.ranks > 1 and not build.sharded:
        saved = (facts.fixed - facts.buckets) * (1 - 1 / facts.ranks) + facts.buckets
        when = ""
        if facts.weights > facts.capacity:
            when = ", from the meta device"
        advice = (
            f"Shard the model over the {facts.ranks} ranks with FSDP{when}: that saves about {{}}."
        )
        yield saved - build.largest_unit, advice
    share = facts.in_fp32
    yield facts.fixed * share / 2, "Load the weights in bf16 instead of fp32: that saves {}."
    if facts.trainable > facts.weights / 2:
        saved = facts.fixed - facts.weights
        yield saved, "Train a LoRA adapter instead of every weight: that saves up to {}."
    if facts.on_gpu and build.moments == 2 and facts.state >= 2 * facts.trainable * share:
        saved = facts.state - facts.trainable * (1 - share / 2)
        yield saved, "Use an 8-bit Adam: that saves about {} of optimizer state."
    if facts.on_gpu and frozen > facts.weights / 2:
        saved = frozen * (3 / 4 + share / 8)
        yield saved, "If the frozen weights are not quantized, 4 bits save about {}."


def _of_the_rest(facts: OomFacts) -> Iterator[Saving]:
    held = facts.note.held
    if facts.stage == "optimizer_step" and facts.on_gpu and facts.note.build.moments == 2:
        yield facts.trainable, "Pass `fused=True` to Adam: that saves up to {} of temporaries."
    others = [tensor for tensor in held.largest if tensor.part == "other tensors"]
    if others and facts.computing and (line := others[0].made_at):
        saved = others[0].size * others[0].count
        yield saved, f"Free what {line} made, or make it piece by piece: that saves up to {{}}."
