"""Faults that raise nothing. Most show only in a live run."""

from nbdist.diagnose.causes.entry import Cause, likely

GROUP = "Silent"

CAUSES = (
    Cause(
        id="replicas-diverged",
        group=GROUP,
        symptom="It trains, but the ranks' weights or metrics drift apart",
        explanation="The replicas' weights differ after an optimizer step, so their gradients "
        "are not being averaged.",
        fixes=(
            "Call the DDP wrapper itself, not model.module or the model that it wraps.",
            "Run the last backward of each step outside no_sync(), and use the same optimizer "
            "settings on every rank.",
        ),
        next_step="`%dist_compare model` shows which weights differ, and by how much.",
        outcome="suspect",
    ),
    Cause(
        id="duplicate-data",
        group=GROUP,
        symptom="Every rank reports the same loss, and more GPUs do not shorten an epoch",
        explanation="The ranks are fed identical batches, so the extra ranks add nothing.",
        fixes=(
            "Give the DataLoader a DistributedSampler, or pass it through accelerator.prepare(); "
            "shard an iterable dataset by rank.",
        ),
        next_step="`%dist_step first_forward`, then `%dist_compare batch`.",
        outcome="suspect",
    ),
    Cause(
        id="data-coverage",
        group=GROUP,
        symptom="An epoch is too short or too long, or the model learns less than on one GPU",
        explanation="Over the ranks and epochs, samples are missed or repeated, the order never "
        "changes, or ranks that split one model are fed different batches.",
        fixes=(
            "Shard the data once, by the data-parallel rank, with the same seed on every rank.",
            "Call sampler.set_epoch(epoch) before each epoch, and shard an iterable dataset by "
            "worker too.",
        ),
        next_step="`%dist_step first_forward`, then `%dist_compare batch`.",
        outcome="suspect",
    ),
    Cause(
        id="optimizer-detached",
        group=GROUP,
        symptom="The loss does not fall",
        explanation="The optimizer does not hold the parameters that get gradients, so they are "
        "never updated.",
        fixes=("Create the optimizer after adding adapters, replacing layers and sharding.",),
        next_step="`%dist_step optimizer_step`, then `%dist_why`, names the parameters left out.",
        outcome="suspect",
    ),
    Cause(
        id="ineffective-update",
        group=GROUP,
        symptom="The loss stops falling, or the fine-tuned model is no better than its base",
        explanation="Steps are taken, and what should learn does not: the learning rate is stuck "
        "at 0, gradients are thrown away, an adapter gets no gradient, or updates are lost to "
        "rounding.",
        fixes=(
            "Make the schedule as long as the run, call zero_grad() only after step(), and keep "
            "the trainable weights in float32.",
        ),
        next_step="`%dist_timeline` shows the learning rate and the gradient norm of every step.",
        outcome="suspect",
    ),
    Cause(
        id="straggler",
        group=GROUP,
        symptom="More GPUs are hardly faster, and all but one of them idle",
        explanation="The other ranks wait for one rank at most steps.",
        fixes=("Give every rank as much to do, and load data in DataLoader workers.",),
        next_step="`%dist_timeline` shows what each rank's step time goes to.",
        outcome="ok",
    ),
    Cause(
        id="not-distributed",
        group=GROUP,
        symptom="Each rank trains alone, or `Default process group has not been initialized`",
        explanation="The ranks do not communicate: there is no process group, or no wrapper that "
        "averages their gradients.",
        fixes=(
            "Start the script with torchrun, call init_process_group, and wrap the model in DDP "
            "or FSDP (or pass it through accelerator.prepare()).",
        ),
        next_step="`%dist_launch` shows whether `init_process_group` and `distribute` happen.",
        outcome="suspect",
        signs=(
            likely(
                "Default process group has not been initialized",
                "Default process group is not initialized",
                "DeepSpeed backend not set, please initialize it",
            ),
        ),
    ),
)
