"""What a step needs, and what each change would save of it. This is arithmetic, not a trial.

Verdicts and searches both advise from here.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from nbdist.protocol.memory import OutOfMemory

LEAK = 0.1  # growth is to blame from this share of the capacity

Saving = tuple[float, str]  # bytes, and the advice with {} where they go


@dataclass(frozen=True)
class OomFacts:
    note: OutOfMemory
    wanted: int
    capacity: int
    building: bool  # what it asked for was a weight
    computing: bool  # the model has begun to run
    in_optimizer: bool  # in the first optimizer step or a later one
    steps: int  # optimizer steps that it got through
    ranks: int
    trainer: bool
    on_gpu: bool
    batch_size: int | None = None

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
        if self.steps:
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
    def shortfall(self) -> int:
        """The least that has to be saved. The rest of the step may need more."""
        return max(self.fixed, self.note.held.total + self.wanted) - self.capacity

    @property
    def activations(self) -> int:
        return self.note.held.of("activations", "activations and temporaries")

    @property
    def batch_bytes(self) -> int:
        """What grows with the batch, as far as it got."""
        if self.in_optimizer or not self.computing:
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
        if growth and growth.size >= LEAK * self.capacity:
            return growth.size
        return 0


def from_a_smaller_batch(facts: OomFacts) -> Iterator[Saving]:
    if not facts.batch_bytes:
        return
    if facts.batch_size == 1:
        advice = "The batch size is 1 already, so halve the sequence length or the input's size"
    elif facts.trainable:
        advice = (
            "Halve the batch size or the sequence length, and accumulate gradients to make up "
            "for it"
        )
    else:
        advice = "Halve the batch size or the sequence length"
    yield facts.batch_bytes / 2, f"{advice}: that saves about {{}} at this point"


def from_the_step(facts: OomFacts) -> Iterator[Saving]:
    """Changes to the part of the step that ran out. They leave the results as they are."""
    if facts.in_optimizer:
        yield from _from_the_optimizer_step(facts)
        return
    build = facts.note.build
    if not facts.computing:
        return
    if facts.trainable and not build.checkpointed and build.blocks > 2:
        how = "gradient checkpointing"
        if facts.trainer:
            how = "`gradient_checkpointing=True`"
        saved = facts.activations * (1 - 1 / build.blocks)
        yield saved, f"Turn on {how}: that saves up to {{}} of activations"
    if not facts.trainable and build.trainable:
        yield facts.activations, "If this is not training, `torch.no_grad()` saves up to {}"


def _from_the_optimizer_step(facts: OomFacts) -> Iterator[Saving]:
    held = facts.note.held
    if facts.note.build.moments == 2:
        how = "Pass `fused=True` to Adam"
        if facts.trainer:
            how = 'Set `optim="adamw_torch_fused"`'
        # On a GPU, Adam works on all weights at once, and on the CPU on one at a time.
        saved = facts.trainable if facts.on_gpu else held.of("temporaries") + facts.wanted
        yield saved, f"{how}: that saves up to {{}} of temporaries"
    yield held.of("activations"), "Delete the model's outputs before the step: that saves {}"


def from_the_model(facts: OomFacts) -> Iterator[Saving]:
    build, frozen = facts.note.build, facts.weights - facts.note.build.trainable
    if not facts.trainer:  # which has no such argument
        yield facts.buckets, "Pass `gradient_as_bucket_view=True` to DDP: that saves {}"
    if facts.ranks > 1 and not build.sharded:
        saved = (facts.fixed - facts.buckets) * (1 - 1 / facts.ranks) + facts.buckets
        when = ""
        if facts.weights > facts.capacity:
            when = ", from the meta device"
        advice = (
            f"Shard the model over the {facts.ranks} ranks with FSDP{when}: that saves about {{}}"
        )
        yield saved - build.largest_unit, advice
    share = facts.in_fp32
    yield facts.fixed * share / 2, "Load the weights in bf16 instead of fp32: that saves {}"
    if facts.trainable > facts.weights / 2:
        saved = facts.fixed - facts.weights
        yield saved, "Train a LoRA adapter instead of every weight: that saves up to {}"
    if facts.on_gpu and build.moments == 2 and facts.state >= 2 * facts.trainable * share:
        saved = facts.state - facts.trainable * (1 - share / 2)
        yield saved, "Use an 8-bit Adam: that saves about {} of optimizer state"
    if facts.on_gpu and frozen > facts.weights / 2:
        saved = frozen * (3 / 4 + share / 8)
        yield saved, "If the frozen weights are not quantized, 4 bits save about {}"


def from_other_tensors(facts: OomFacts) -> Iterator[Saving]:
    others = [tensor for tensor in facts.note.held.largest if tensor.part == "other tensors"]
    if others and facts.computing and (line := others[0].made_at):
        saved = others[0].size * others[0].count
        yield saved, f"Free what {line} made, or make it piece by piece: that saves up to {{}}"
