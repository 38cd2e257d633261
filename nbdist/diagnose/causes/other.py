"""Failures that are not particular to distributed training."""

from nbdist.diagnose.causes.entry import Cause, clue, likely, proof, vague

GROUP = "Other"

CAUSES = (
    Cause(
        id="user-error",
        group=GROUP,
        symptom="An ordinary Python exception, hidden by `ChildFailedError`",
        explanation="The script raised an ordinary error. The launcher's report and the other "
        "ranks' errors only follow from it.",
        fixes=("Fix the error at the line shown.",),
        next_step="`%dist_launch` keeps the failed rank in its frame for `%%dist` and "
        "for pdb, as in `%dist_debug 0`.",
    ),
    Cause(
        id="native-crash",
        group=GROUP,
        symptom="`Segmentation fault`, `exitcode: -11`, or `an illegal memory access`",
        explanation="Native code crashed, in an extension, a kernel or a library beneath Python.",
        fixes=(
            "Run with PYTHONFAULTHANDLER=1 and CUDA_LAUNCH_BLOCKING=1 to find the call.",
            "Reinstall compiled extensions for this torch, or turn them off one at a time.",
        ),
        next_step="`%dist_launch` gives the Python stack of the rank that crashed.",
        signs=(
            proof(
                "Fatal Python error: Segmentation fault",
                "Fatal Python error: Illegal instruction",
                "Fatal Python error: Floating point exception",
                "Segmentation fault (core dumped)",
                "Illegal instruction (core dumped)",
                "Floating point exception (core dumped)",
                "Caught signal 11 (Segmentation fault",
                "SIGSEGV received at time",
                "Windows fatal exception: access violation",
            ),
            likely(
                "Segmentation fault",
                "double free or corruption",
                "]: segfault at … ip … sp",
                "free(): invalid",
                "free(): double free",
                "munmap_chunk(): invalid pointer",
                "malloc(): corrupted",
                "malloc(): invalid",
                "malloc(): memory corruption",
                "malloc.c:#: … Assertion",
                "Segfault encountered",
                "SIGFPE received at time",
                "is killed by signal: Aborted",
                "is killed by signal: Floating point exception",
                "is killed by signal: Illegal instruction",
                "CUDA error: hardware stack error",
                "corrupted size vs. prev_size",
                "corrupted double-linked list",
                "stack smashing detected",
                "an illegal memory access was encountered",
                "an illegal instruction was encountered",
                "CUDA error: misaligned address",
                "Memory access fault by GPU node",
            ),
            vague("CUDA error: unspecified launch failure"),
            clue(
                "terminate called without an active exception",
                fix="If the script had reached its end, a native thread, such as gloo's or "
                "pyarrow's, was still running when Python shut down. Add `time.sleep(1)` at the "
                "end of the script, before any `destroy_process_group()`.",
            ),
        ),
    ),
    Cause(
        id="external-signal",
        group=GROUP,
        symptom="`Received 1 death signal`, `SignalException`, or `DUE TO TIME LIMIT`",
        explanation="Something outside the run ended it: a closed terminal, a scheduler or a "
        "person.",
        fixes=("Find out who sent the signal, and resume from the last checkpoint.",),
        next_step="If the run was ended because it hung, `%dist_launch` says who waits for whom.",
        signs=(
            proof(
                "CANCELLED AT … DUE TO TIME LIMIT",
                "CANCELLED AT … DUE TO PREEMPTION",
                "CANCELLED AT … DUE TO JOB REQUEUE",
                "job killed: walltime",
                "TERM_RUNLIMIT",
                fix="The scheduler ended the job: ask for more time, and save checkpoints often.",
            ),
            proof(
                "Received 1 death signal",
                "Received Signals.SIGHUP death signal",
                "closing signal SIGHUP",
                fix="The terminal closed (SIGHUP), and nohup does not protect torchrun: start it "
                "in tmux or with setsid.",
            ),
            likely(
                "Received # death signal",
                "death signal, shutting down workers",
                "SignalException: Process",
                "JOB # ON … CANCELLED AT",
                "STEP #.# ON … CANCELLED AT",
                "is killed by signal: Hangup",
                "Main process received SIG",
                "Job not requeued because: timed-out",
                "this job is preempted",
                "this job is timed-out",
                "Handling auto-requeue signal",
                "Detected KeyboardInterrupt, attempting graceful shutdown",
            ),
            vague("Received SIGTERM: 15", "SIGTERM received at", "is killed by signal: Terminated"),
        ),
    ),
    Cause(
        id="sandbox-refused",
        group=GROUP,
        symptom="`Permission denied` or `Read-only file system`, only in a trial or another rerun",
        explanation="nbdist keeps a rerun from changing your files. Where it cannot set a write "
        "aside, it refuses the write.",
        fixes=("For reruns, let the script write to the temporary folder.",),
        next_step="`%dist_launch` runs the script with no sandbox.",
    ),
    Cause(
        id="insufficient-evidence",
        group=GROUP,
        symptom="Only `ChildFailedError`, `Connection closed by peer` or an exit code",
        explanation="The run failed, but what was collected does not say why.",
        fixes=(
            "Collect the whole output of every rank and node: the first error is usually far "
            "above the launcher's summary. `torchrun --tee 3 --log-dir logs` keeps it by rank.",
            "Run again with NCCL_DEBUG=INFO and PYTHONFAULTHANDLER=1.",
        ),
        next_step="`%dist_launch`, followed by your command, runs it with every rank watched and "
        "kept alive.",
    ),
)
