"""Whole logs of four ranks, in which the victims speak louder than the culprit."""

import pytest

from nbdist.diagnose.logs import explain
from tests.unit.diagnose.logs.manglings import prefixed
from tests.unit.diagnose.logs.samples import STEPS, summary, traceback, watchdog

BARRIER = "torch/distributed/distributed_c10d.py:barrier"
MISTAKE = traceback("KeyError: 'label'", rank=2)
KILLED = summary((2, -9))
REFUSED = (
    "torch.distributed.DistBackendError: NCCL error\nncclRemoteError: see below.\n"
    "socketStartConnect: Connect to 10.0.0.7<4000> failed : Connection refused"
)
NO_ID = (
    "RuntimeError: [1] is setting up NCCL communicator and retrieving ncclUniqueId from [0] via "
    "c10d key-value store by key '0', but store->get('0') got error: Socket Timeout"
)
FETCH = "torch/multiprocessing/reductions.py:rebuild_storage_fd"
TIDYING = "multiprocessing/util.py:_run_finalizers"
CANCELLED = "slurmstepd: error: *** STEP 7.0 ON gpu7 CANCELLED AT 2025-07-04T12:00:01 ***\n"

# case: (log, cause, culprits)
LOGS = {
    "victims time out before the error is printed": (
        watchdog(0) + watchdog(1) + watchdog(3) + MISTAKE + summary((0, -6), (1, -6)),
        "user-error",
        [2],
    ),
    "victims are refused by the dead rank": (
        traceback(REFUSED, BARRIER, rank=0) + MISTAKE + summary((0, 1), (2, 1)),
        "user-error",
        [2],
    ),
    "rank 0 never hands out the id": (
        traceback(NO_ID, BARRIER) + summary((1, 1)),
        "collective-timeout",
        [0],
    ),
    "a kernel's assertion names no rank": (
        "Indexing.cu:1: Assertion `srcIndex < srcSelectDimSize` failed.\n"
        + traceback("RuntimeError: CUDA error: CUBLAS_STATUS_EXECUTION_FAILED", rank=1)
        + watchdog(0)
        + summary((0, -6)),
        "index-out-of-range",
        [1],
    ),
    "a loader loses its worker": (
        traceback("ConnectionRefusedError: [Errno 111] refused", FETCH, rank=1) + KILLED,
        "host-oom",
        [2],
    ),
    "tidying up fails": (traceback("OSError: busy", TIDYING) + KILLED, "host-oom", [2]),
    "a wrapper reports the launcher's end": (
        KILLED + traceback("CalledProcessError: Command '['torchrun']' failed", "run.py:go"),
        "host-oom",
        [2],
    ),
    "the second node counts from 0": (
        prefixed("[default3]:")(traceback("KeyError: 'label'").strip()) + "\n" + summary((11, 1)),
        "user-error",
        [11],
    ),
    "Lightning kills the rest": (
        "[rank: 1] Child process with PID 5 terminated with code 1. Forcefully terminating all "
        "other processes\nKilled\n",
        "insufficient-evidence",
        [1],
    ),
    "Slurm cancels the rest": ("srun: error: gpu7: task 2: Killed\n" + CANCELLED, "host-oom", []),
    "a library's complaint was survived": (
        "libfast.so: undefined symbol: go\nLoading:   0%|    | 0/2 [00:00<?, ?it/s]\n" + KILLED,
        "host-oom",
        [2],
    ),
}


@pytest.mark.parametrize("case", LOGS)
def test_finds_the_culprit_behind_the_noise(case):
    log, cause, culprits = LOGS[case]
    verdict = explain(text=STEPS + log)
    assert (verdict.cause, verdict.ranks, verdict.also) == (cause, culprits, [])


@pytest.mark.parametrize("prefix", ["0: ", "node-17: ", "Dec 25 17:07:53 node-17 train[812]: "])
def test_prefixes_left_by_lost_newlines_keep_an_exit_with_its_rank(prefix):
    victim = "RuntimeError: Read error [127.0.0.1]:41000: Connection reset by peer\n"
    log = prefixed(prefix)(victim + summary((0, 1), (1, -9)))
    verdict = explain(text=log.replace("\n", " "))
    assert (verdict.cause, verdict.ranks) == ("host-oom", [1])
