"""Judging an exception whose words the catalogue does not know, by its type and its frames."""

import re

from nbdist.diagnose.causes import is_victim_error
from nbdist.diagnose.causes.phrase import says, squash
from nbdist.diagnose.logs.parse.frames import is_library, passes_through
from nbdist.diagnose.logs.parse.tracebacks import Raised
from nbdist.diagnose.logs.rules.versions import is_api_change
from nbdist.diagnose.logs.rules.vocabulary import cause_of_error
from nbdist.diagnose.logs.text.syntax import Frame

# What a launcher or a supervisor raises because a worker failed.
_MESSENGERS = re.compile(
    r"ChildFailedError|Process(?:Raised|Exited)Exception|CalledProcessError|SystemExit|RayTaskError"
    r"|Actor(?:Died|Unavailable)Error|RayActorError|WorkerCrashedError|TrainingFailedError"
    r"|Engine\w*DeadError|BrokenProcessPool|BrokenPipeError|ConnectionResetError"
    r"|DeadlockDetectedException|Rendezvous\w+|DistNetworkError|DistStoreError|DistBackendError"
    r"|Empty|ProcessLookupError|CancelledError|WorkerGroupError|KeyboardInterrupt"
    r"|TerminatedWorkerError|UncompletedJobError"
)
_SAYS_NOTHING = (
    "CUDA error",
    "cuda runtime error",
    "CUDA driver error",
    "cuDNN error",
    "CUBLAS_STATUS",
    "HIP error",
    "NCCL error",
    "ncclUnhandledCudaError",
    "ncclInvalidUsage",
    "Socket Timeout",
    "Unable to find a valid cuDNN algorithm",
    "unable to find an engine to execute this computation",
    "exited unexpectedly",
    "is killed by signal",
    "has abruptly died during map operation",
    "terminated with the following error",
    "terminated with exit code",
    "terminated with signal",
    "An issue was found when launching the training",
    "initialization failed. See root cause above",
    "initialization failed due to an exception in a background process",
    "Engine process failed to start",
    "Pin memory thread exited",
    "failed with exit code",
    "failed with return code",
    "exited with code",
    "scheduler is dead",
    "check the stack trace above",
    "RuntimeError: cancelled",
    "Watchdog timeout",
    "RPC call to … timed out",
    "received errors while waiting for send/recv",
    "Triton Error [CUDA]",
)
_MEETING = r":(?:init_process_group|_env_rendezvous_handler|_create_c10d_store|next_rendezvous)$"
_MEETING += r"|:(?:_rendezvous|_create_tcp_store|_store_based_barrier|_initialize_workers)$"
_MEETING += r"|:(?:_share_and_gather|_assign_worker_ranks)$"
_NETWORK = (
    r"(?i)timed? ?out|Connection refused|No route to host|unreachable|gaierror|service not known"
    r"|name resolution|KeyboardInterrupt|RendezvousConnection|Permission denied"
)
_WAITING = r"distributed_c10d\.py:|comm/comm\.py:|:(?:barrier|synchronize|wait_for_everyone)$"
_COMPILER = r"Command '\['(?:[^']*[/\\])?(?:[\w-]+-)?(?:gcc|[gc]\+\+|t?cc|cl|clang|nvcc)(?:\.exe)?'"
_EMPTY = r"(?:size|tensor|src|shape) \(?[\[(]0[\])]|input of size 0|and 1x\d{6}"
_FLATTENING = r"zero/stage\w+\.py:_*init_*$|_optimizer\.py:_*init_*$"  # DeepSpeed's
_LAUNCH = r"Command '.{0,200}(?:torchrun|torch\.distributed|accelerate|deepspeed|python[\d.]*')"
# Errors that a DataLoader raises when the worker whose batch it fetches is gone.
_LOST_WORKER = ("ConnectionRefusedError", "FileNotFoundError", "EOFError")
_DOUBTFUL = (
    *("RuntimeError", "TypeError", "AttributeError", "AssertionError", "Exception"),
    *("ImportError", "ModuleNotFoundError", "OSError"),
)
_OF_THE_MACHINE = r"(?i)\b(?:gpus?|cuda|nccl|devices?|driver|memory|disk|version)\b"
_BUILDING = r"cpp_extension\.py:|op_builder/.*:jit_load"
# Everyday errors that mean more where they arise. Patterns for: the error, any frame, the source.
_CIRCUMSTANCES = (
    ("rendezvous-failed", _NETWORK, _MEETING, ""),
    ("rendezvous-failed", "Connection reset", r":(?:_create_c10d_store|_create_tcp_store)$", ""),
    ("extension-build-failed", "Error|Exception", _BUILDING, ""),
    ("extension-build-failed", "Error", r"triton/(?:runtime|common)/build\.py:", ""),
    ("extension-build-failed", _COMPILER, "", ""),
    ("driver-unavailable", "unknown error", r":(?:_lazy_init|set_device)$", ""),
    ("no-gpu-visible", "ZeroDivisionError", "", r"device_count|n(?:um)?_?gpus?|gpus_per"),
    ("no-gpu-visible", "AssertionError", "", r"assert .*cuda\.is_available"),
    ("too-many-ranks", "IndexError", "", r"(?:device|gpu)\w*\[[\w.]*rank\]"),
    ("too-many-ranks", "AssertionError", "", r"assert .*device_count\(\)"),
    # Ranks that were out of step read each other's bytes as a length or a pickle.
    ("collective-mismatch", "Unpickling|EOFError|SymInt|overflow", r"c10d\.py:\w+_object", ""),
    ("non-finite", r"FloatingPointError|\b(?:NaNs?|nans?|NAN|non-finite)\b", "", ""),
    ("non-finite", "ZeroDivisionError", r"amp/scaler\.py:", ""),
    ("non-finite", "AssertionError", "", r"isnan|isfinite"),
    ("sharded-param-access", r"Dimension out of range|tuple index", "", r"weight\.(?:shape|size)"),
    ("host-oom", "^MemoryError", "", ""),
    ("version-mismatch", "^KeyError", r"configuration_auto\.py:", ""),  # a newer model type
    ("sharded-param-access", _EMPTY, r"/fsdp/|deepspeed/runtime/", ""),
    ("no-trainable-grad", "non-empty list|index out of range", _FLATTENING, ""),
    ("dtype-mismatch", "only one unique element", r"zero/partition_parameters", ""),
    ("disk-full", r"write\(\): fd \d+ failed|requested and \d+ written", "", ""),
)


def judge_error(raised: Raised) -> str | None:
    """The cause. None if the error only reports that something else went wrong."""
    first_lines = "\n".join(raised.text.split("\n")[:3])
    if cause := _by_circumstances(raised, first_lines) or cause_of_error(first_lines):
        return cause
    if is_api_change(raised, " ".join(first_lines.split())):
        return "version-mismatch"
    if raised.name == "KeyboardInterrupt" and not is_waiting(raised):
        return "external-signal"
    if is_messenger(raised) or says(squash(first_lines), *_SAYS_NOTHING):
        return None
    return "user-error"


def judge_stack(frames: list[Frame]) -> str | None:
    """The cause of an error that was cut off, if it arose where little else goes wrong."""
    if passes_through(frames[-1:], _BUILDING):
        return "extension-build-failed"
    if frames and "._rebuild_buckets()" in frames[-1].code:
        return "unused-parameters"
    return None


def _by_circumstances(raised: Raised, text: str) -> str | None:
    code = " ".join(frame.code for frame in raised.frames[-1:])
    for cause, error, frame, line in _CIRCUMSTANCES:
        there = not frame or passes_through(raised.frames, frame)
        if there and re.search(error, text) and re.search(line, code):
            return cause
    return None


def is_messenger(raised: Raised) -> bool:
    """Whether the error is a launcher's report or a victim's complaint."""
    if raised.name in _LOST_WORKER and passes_through(raised.frames, ":rebuild_storage_fd$"):
        return True
    if raised.name == "EOFError":  # from a pipe, rather than from a file that was cut short
        return not raised.message or passes_through(raised.frames, "multiprocess")
    if raised.name == "CalledProcessError" and raised.frames:
        return bool(re.search(_LAUNCH, raised.text)) or passes_through(raised.frames, "launch|cli")
    return bool(_MESSENGERS.fullmatch(raised.name)) or is_victim_error(raised.text[:600])


def is_incidental(raised: Raised) -> bool:
    """Whether a library caught and printed it, as it looked for an optional part or tidied up."""
    first = raised.frames[:1]
    probe = any(map(is_library, first)) and passes_through(first, r":_?is_\w+_available$")
    return probe or passes_through(raised.frames, r"util\.py:_run_finalizers$")


def is_waiting(raised: Raised) -> bool:
    """Whether someone pressed Ctrl-C on a rank that was stuck in a collective."""
    return raised.name == "KeyboardInterrupt" and passes_through(raised.frames, _WAITING)


def is_plainly_the_scripts(raised: Raised) -> bool:
    """Raised by the user's own code, in a way that neither a version nor the machine explains."""
    own = bool(raised.frames) and not any(map(is_library, raised.frames))
    return own and raised.name not in _DOUBTFUL and not re.search(_OF_THE_MACHINE, raised.message)
