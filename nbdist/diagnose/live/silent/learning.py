"""Steps are taken, and what should learn does not."""

from collections.abc import Callable, Iterator, Sequence

from nbdist.common.wording import at, listed, name_ranks
from nbdist.diagnose.live.findings import finding
from nbdist.diagnose.live.silent.replicas import first_steps_reports
from nbdist.protocol.records import Frame
from nbdist.protocol.silent import Lines, NonFinite
from nbdist.protocol.verdict import Confidence, Verdict
from nbdist.state import RunState
from nbdist.state.steps import RankSteps

CAUSE = "ineffective-update"

FEWEST_STEPS = 3  # of a run that has ended
PATIENCE = 16  # steps of one that goes on
PATIENCE_BEFORE_WARM_UP = 200
FEWEST_AT_ZERO = 8  # steps; a schedule may well end on a few
MOST_STEPS = 0.75
MOST_PARAMETERS = 0.55  # by tensors or by elements
ROUNDED_AWAY = 0.85  # of the updates


class Training:
    """The ranks that have stepped."""

    def __init__(self, state: RunState) -> None:
        self.state = state
        self.ranks = {rank: own for rank, own in sorted(state.steps.ranks.items()) if own.records}
        self.ended = not any(state.ranks[r].phase in ("running", "paused") for r in self.ranks)
        reports = first_steps_reports(state)
        self.lines = next((report.lines for report in reports.values()), Lines())
        nan = any(note.harm for rank in state.ranks for note in rank.noted(NonFinite))
        # Then gradients are missing for a reason that has a verdict of its own.
        self.explained = nan or any(report.neglect for report in reports.values())

    def long_enough(self, steps: int, patience: int = PATIENCE) -> bool:
        return steps >= patience or (self.ended and steps >= FEWEST_STEPS)

    def on_all_ranks(self, test: Callable[[RankSteps], object]) -> RankSteps | None:
        """The first rank's steps, if `test` holds for every rank."""
        if self.ranks and all(map(test, self.ranks.values())):
            return next(iter(self.ranks.values()))
        return None

    def finding(
        self,
        summary: str,
        evidence: Sequence[str],
        fix: str,
        where: Frame | None,
        confidence: Confidence = "proven",
    ) -> Verdict:
        return finding(
            self.state,
            "suspect",
            CAUSE,
            list(self.ranks),
            summary,
            evidence=evidence,
            fixes=[fix],
            confidence=confidence,
            where=where or self.lines.step,
            stage="training",
        )


def learning_verdicts(state: RunState) -> Iterator[Verdict | None]:
    training = Training(state)
    yield _rate_stuck_at_zero(training)
    yield _discarded(training)
    if not training.explained:
        if not training.on_all_ranks(_gradients_are_none):
            yield _all_zero(training)
        yield _left_out(training) or _without_gradient(training)
        yield _rounded_away(training)


def _gradients_are_none(own: RankSteps) -> bool:
    found = own.learning and own.learning.without_gradient
    return bool(found and found.all_none and found.count == found.total)


def _steps_at_zero(own: RankSteps) -> int:
    if own.zero_lr_since is None:
        return 0
    return own.records[-1].step - own.zero_lr_since + 1


def _rate_stuck_at_zero(training: Training) -> Verdict | None:
    def is_stuck(own: RankSteps) -> bool:
        steps = _steps_at_zero(own)
        if not own.highest_lr:
            return training.long_enough(steps, PATIENCE_BEFORE_WARM_UP)
        return steps >= max(FEWEST_AT_ZERO, min(own.count // 10, 100))

    own = training.on_all_ranks(is_stuck)
    if own is None:
        return None
    schedule = own.learning and own.learning.schedule
    where = (schedule and schedule.made_at) or training.lines.retuning or training.lines.optimizer
    evidence = [f"{_steps_at_zero(own):,} of {own.count:,} steps have changed nothing"]
    if schedule:
        evidence.append(
            f"The {schedule.name} made{at(schedule.made_at)} was stepped {schedule.calls:,} times "
            f"in {schedule.steps:,} optimizer steps"
        )
    if not own.highest_lr:
        fix = f"Set a learning rate above 0{at(where)}."
        if schedule and not schedule.calls:
            fix = "Call scheduler.step() after each optimizer step, so that its warm-up begins."
        elif schedule:
            fix = f"Give the optimizer, and the schedule{at(where)}, a learning rate above 0."
        return training.finding("the learning rate is 0 at every step.", evidence, fix, where)
    fix = (
        f"Make the schedule{at(where)} as long as the run, counted in calls of scheduler.step(). "
        "If it counts epochs, call that once an epoch."
    )
    calls_per_step = round(schedule.calls / max(1, schedule.steps)) if schedule else 1
    if schedule and schedule.prepared and calls_per_step == len(training.state.ranks) > 1:
        why = "accelerator.num_processes: a prepared scheduler advances once for each process."
        fix = f"Multiply the schedule's warm-up and total steps{at(where)} by {why}"
        if own.count > (own.count - _steps_at_zero(own) + 2) * calls_per_step:  # still too short
            fix = f"Give the schedule{at(where)} all the run's optimizer steps, times {why}"
    elif calls_per_step > 1:
        fix = "Call scheduler.step() once for each optimizer step, not for each micro-batch."
    zero = "almost 0" if own.records[-1].lr else "0"
    summary = (
        f"the learning rate reached {zero} at step {own.zero_lr_since:,}, and has stayed there."
    )
    return training.finding(summary, evidence, fix, where)


def _discarded(training: Training) -> Verdict | None:
    def is_regular(own: RankSteps) -> bool:
        lost = own.learning and own.learning.discarded
        if not (own.learning and lost) or lost.sets_gradients:
            return False
        steps_since = own.learning.steps - lost.first_step + 1
        unused = lost.new_batch or not lost.reads_gradients  # an attack reads them, on one batch
        return unused and lost.steps >= max(FEWEST_STEPS, MOST_STEPS * steps_since)

    own = training.on_all_ranks(is_regular)
    lost = own and own.learning and own.learning.discarded
    if not lost:
        return None
    return training.finding(
        f"gradients are thrown away by zero_grad(){at(lost.where)} before they reach a step.",
        [f"{lost.backwards:,} backwards in {lost.steps:,} steps had no effect"],
        f"Move zero_grad(){at(lost.where)} to just after optimizer.step(), so that it does not "
        "run between the micro-batches of one step.",
        lost.where,
    )


def _all_zero(training: Training) -> Verdict | None:
    own = training.on_all_ranks(
        lambda own: (
            not own.had_gradient and training.long_enough(min(own.count, 8 * own.norms_read))
        )
    )
    if own is None:
        return None
    if any(other.had_loss for other in training.ranks.values()):
        what = "the gradients are"
    else:
        what = "the loss and the gradients are"
    return training.finding(
        f"{what} exactly 0 at every step, so nothing is learnt.",
        [f"The gradient norm was 0 each time it was read in {own.count:,} steps, on every rank"],
        "Make the loss depend on the model's output: check that the labels or the mask leave some "
        "tokens in, that no weight of the loss is 0, and that rewards differ within a group.",
        training.lines.backward,
    )


def _left_out(training: Training) -> Verdict | None:
    own = training.on_all_ranks(lambda own: own.learning and own.learning.left_out)
    found = own and own.learning and own.learning.left_out
    if not found:
        return None
    lines = training.lines
    return finding(
        training.state,
        "suspect",
        "optimizer-detached",
        list(training.ranks),
        f"no optimizer holds {listed(found.names, found.count)}, unfrozen or made during the run.",
        evidence=[f"By step {found.step:,}, several gradients had gone unused"],
        fixes=[
            "Give the optimizer the parameters that you unfreeze or replace, with "
            "add_param_group(), or make it again after that. If they were frozen when the model "
            "was wrapped in DDP, wrap it again too."
        ],
        confidence="likely",
        where=lines.optimizer or lines.addition,
        stage="training",
    )


def _without_gradient(training: Training) -> Verdict | None:
    def matters(own: RankSteps) -> bool:
        """A pooler or a spare head that the loss does not use is common, and harmless."""
        found = own.learning and own.learning.without_gradient
        if not found or not training.long_enough(found.steps, PATIENCE // 2):
            return False
        most = max(found.share, found.count / found.total) > MOST_PARAMETERS
        return found.adapter or (most and not found.had_gradient)

    own = training.on_all_ranks(matters)
    found = own and own.learning and own.learning.without_gradient
    if not found:
        return None
    lines, name = training.lines, found.names[0]
    where = lines.detaching or lines.forward
    fix = (
        f"Keep {name} in the loss's graph: call its module, outside torch.no_grad(), and do not "
        "detach its output. If it should not learn, freeze it with requires_grad_(False)."
    )
    if found.had_gradient:
        where = lines.disabling or where
        fix = (
            f"Switch the adapter on again before training goes on{at(lines.disabling)}: call "
            "unmerge_adapter() after merge_adapter(), or enable_adapter_layers()."
        )
    elif not found.all_none:
        fix = (
            f"Find what multiplies the gradient of {name} by 0, such as a scale of 0 or two layers "
            "that both start at zero. If it should not learn, freeze it with requires_grad_(False)."
        )
    elif lines.checkpointing:
        where = lines.checkpointing
        fix = (
            f"Checkpoint with use_reentrant=False{at(where)}, or call "
            "model.enable_input_require_grads(): a reentrant checkpoint whose inputs need no "
            "gradient gives none to the layers inside it."
        )
    state = "None" if found.all_none else "None or zero"
    when = "no longer" if found.had_gradient else "never"
    return training.finding(
        f"{found.count:,} of the {found.total:,} trainable tensors {when} get a gradient.",
        [f"{state} in {found.steps:,} steps: {listed(found.names, found.count)}"],
        fix,
        where,
        "likely",
    )


def _rounded_away(training: Training) -> Verdict | None:
    def is_lost(own: RankSteps) -> bool:
        found = own.learning and own.learning.rounding
        rates = [record.lr or 0.0 for record in own.records[-2:]]
        if not found or found.steps < FEWEST_STEPS or rates[-1] > rates[0]:  # still warming up
            return False
        at_full_rate = 2 * found.lr >= own.highest_lr
        return at_full_rate and found.changed < (1 - ROUNDED_AWAY) * found.sampled

    own = training.on_all_ranks(is_lost)
    found = own and own.learning and own.learning.rounding
    if not found:
        return None
    where = training.lines.precision or training.lines.optimizer
    return training.finding(
        f"most updates are lost to rounding, because the trained weights are {found.dtype}.",
        [
            f"At lr={found.lr:.3g}, a step changed {found.changed / found.sampled:.0%} of the "
            f"sampled weights that had a gradient ({found.steps} steps)"
        ],
        f"Keep the trainable weights in float32{at(training.lines.precision)}, and run the forward "
        f"under torch.autocast with {found.dtype} (mixed precision).",
        where,
    )


def learning_checked(state: RunState) -> Iterator[str]:
    training = Training(state)
    if not training.ranks:
        yield "Not checked: the learning rate and the updates, since no optimizer has stepped"
        return
    steps = min(own.records[-1].step for own in training.ranks.values())
    yield f"The loss, the gradient norm and the learning rate were read for steps 1 to {steps:,}"
    summaries = {rank: own.learning for rank, own in training.ranks.items() if own.learning}
    if not summaries or not all(summary.reads_gradients for summary in summaries.values()):
        yield "Not checked: each parameter's gradient, which this optimizer keeps to itself"
        return
    yield "Gradients were checked to reach every trainable parameter, and then a step"
    lacking = {rank: s.without_gradient for rank, s in summaries.items() if s.without_gradient}
    if lacking and steps >= FEWEST_STEPS:
        found = lacking[min(lacking)]
        yield f"No gradient so far on {name_ranks(lacking)}: {listed(found.names, found.count)}"
