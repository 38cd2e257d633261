"""Ranks that do not do the same thing."""

from nbdist.diagnose.causes.entry import Cause, likely, proof, vague

GROUP = "Ranks disagree"

CAUSES = (
    Cause(
        id="collective-mismatch",
        group=GROUP,
        symptom="A hang, or a timeout in which the ranks name different collectives or sizes",
        explanation="The ranks did not make the same collective calls in the same order with "
        "the same shapes.",
        fixes=(
            "Move collectives out of branches that only some ranks take, such as `if rank == 0`; "
            "saving a sharded model and gathering metrics are collectives too.",
            "Give every rank the same number of batches (drop_last=True, or DDP's join()), and "
            "pad tensors to one shape before gathering them.",
        ),
        next_step="`%dist_launch` says at once who waits in which collective and who is missing.",
        explains=("collective-timeout", "native-crash"),
        signs=(
            proof(
                "Detected mismatch between collectives on ranks",
                "Cannot apply desired operation due to shape mismatches",
                "collective, but other ranks are in",
            ),
            likely(
                "op.preamble.length <= op.nbytes",
                "Received data size doesn't match expected size",
                "Forward order differs across ranks",
                "disagreement between rank0 and rank",
                "Detected a disagreement on list",
                "collective mismatch error",
                "Tried to allocate more than 1EB memory",
            ),
        ),
    ),
    Cause(
        id="collective-timeout",
        group=GROUP,
        symptom="`Watchdog caught collective operation timeout`, or gloo's `Timed out waiting`",
        explanation="Ranks waited in a collective for longer than the group's timeout. The rank "
        "at fault is the one that did not arrive, which usually prints nothing.",
        fixes=(
            "Do long one-rank work (tokenising, evaluating, saving) before the launch, or raise "
            "the timeout: init_process_group(timeout=...), or Trainer's ddp_timeout.",
            "If a longer timeout only delays the error, the ranks make different calls, or the "
            "transport is stuck.",
        ),
        next_step="`%dist_launch`, then `%dist_stacks` during the wait, shows where the missing "
        "rank is.",
        outcome="hung",
        signs=(
            likely(
                "Watchdog caught collective operation timeout",
                "milliseconds before timing out",
                "Timed out waiting #ms for recv operation to complete",
                "Timed out waiting #ms for send operation to complete",
                "failed to pass monitoredBarrier in",
                "is setting up NCCL communicator and … Socket Timeout",
                "is setting up NCCL communicator and … wait timeout after",
                "ProcessGroupNCCL's watchdog got stuck for",
                "Heartbeat monitor timed out",
                "Timeout at NCCL work:",
                "wait timeout after #ms, keys: /default_pg",
                "due to a collective timeout from this local rank",
            ),
            vague("Some NCCL operations have failed or timed out"),
        ),
    ),
    Cause(
        id="model-mismatch-across-ranks",
        group=GROUP,
        symptom="`DDP expects same model across all ranks`",
        explanation="The ranks built models with different parameters or shapes.",
        fixes=(
            "Build, resize, freeze and add adapters in the same way on every rank, and take "
            "sizes from the whole dataset, not from a rank's shard.",
        ),
        next_step="`%dist_compare model` before the `distribute` stage shows what differs.",
        stage="distribute",
        signs=(
            proof(
                "appears not to match sizes of the same param in process 0",
                "appears not to match strides of the same param in process 0",
            ),
            likely("DDP expects same model across all ranks"),
        ),
    ),
    Cause(
        id="unused-parameters",
        group=GROUP,
        symptom="`Expected to have finished reduction in the prior iteration`",
        explanation="Some trainable parameters got no gradient, so DDP still waited for them "
        "when the next step began.",
        fixes=(
            "Freeze or remove the parameters that the loss does not use.",
            "If they vary from step to step, pass find_unused_parameters=True to DDP "
            "(ddp_find_unused_parameters in Trainer).",
        ),
        next_step="`%dist_launch`, then `%dist_why`, names the parameters that got no gradient.",
        stage="training",
        signs=(
            proof(
                "Expected to have finished reduction in the prior iteration",
                "Parameter indices which did not receive grad for rank",
                "Parameters which did not receive grad for rank",
                "has parameters that were not used in producing the loss returned by training_step",
            ),
            likely(
                "your module has parameters that were not used in producing",
                "Your training graph has changed in this iteration",
                "Encountered gradient which is undefined, but still allreduced by DDP reducer",
            ),
        ),
    ),
    Cause(
        id="marked-ready-twice",
        group=GROUP,
        symptom="`Expected to mark a variable ready only once`",
        explanation="DDP got two gradients for one parameter in one step, usually because "
        "reentrant gradient checkpointing runs a backward of its own.",
        fixes=(
            'Use non-reentrant checkpointing: gradient_checkpointing_kwargs={"use_reentrant": '
            "False}.",
            "Set find_unused_parameters=False (ddp_find_unused_parameters in Trainer), and use "
            "parameters only inside the wrapped model's forward.",
        ),
        next_step="`%dist_launch`, then `%dist_why`, names the parameter.",
        explains=("unused-parameters",),
        stage="first_backward",
        signs=(
            proof(
                "Expected to mark a variable ready only once",
                "has been marked as ready twice",
            ),
            likely("has already been reduced. Gradient computed twice for this partition"),
        ),
    ),
    Cause(
        id="buffer-modified-in-place",
        group=GROUP,
        symptom="Only under DDP, `one of the variables needed for gradient computation has been "
        "modified by an inplace operation`",
        explanation="DDP broadcasts the model's buffers before each forward. With two forwards "
        "before one backward, that overwrites a buffer which the backward still needs.",
        fixes=(
            "Pass broadcast_buffers=False to DDP (ddp_broadcast_buffers in Trainer), or join the "
            "inputs and call the model once.",
            "If it also fails without DDP, or with torch 2.13 or later, the script itself changes "
            "the tensor: torch.autograd.set_detect_anomaly(True) shows where it was used.",
        ),
        next_step="`%dist_launch`, then `%dist_why`, names the buffer, if it is one.",
        stage="first_backward",
        signs=(
            # A buffer is the output of no operation, and is most often a vector or a table.
            likely(
                "modified by an inplace operation: …Tensor [#]] is at version",
                "modified by an inplace operation: …Tensor [1, …]] is at version",
                "modified by an inplace operation: …Tensor []] is at version",
                "modified by an inplace operation: …Tensor [#, 1, 1]] is at version",
                unless=("which is output",),
            ),
        ),
    ),
)
