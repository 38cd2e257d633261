"""Lines outside any traceback that show a failure in words that the catalogue lacks."""

import re

from nbdist.diagnose.logs.parse.parsed_run import ParsedRun

_FAILURES = (
    "terminate called",
    "Fatal Python error",
    "closing signal SIG",
    "Killing subprocess #",
    "Unable to shutdown process # via",
    "died, exit code:",
    "Root Cause (first observed failure)",
    "ChildFailedError",
    "Primary job terminated normally, but",
    "A worker died or was killed",
    "NCCL WARN Cuda failure",
    "NCCL error in:",
    "CUDA error:",
    "THCudaCheck FAIL",
    "thread: [#,#,#] Assertion",
    "NVRM: Xid (",
    "NCCL failure common.cu",
    "ProcessGroupNCCL preparing to dump debug info",
    "EngineCore failed to start",
    "WorkerProc failed to start",
    "Got fatal signal from worker processes",
    "died unexpectedly",
    "Worker exit type: SYSTEM_ERROR",
    "has been marked dead because",
    "Raylet is terminated",
    "Number of errored trials: #",
    "Unhandled exception:",
    "Job entrypoint command failed",
    "Error executing job with overrides",
    "INTERNAL ASSERT FAILED",
    "BAD TERMINATION OF ONE OF YOUR APPLICATION PROCESSES",
    "MPI_ABORT was invoked",
    "CUDA error (….h:#)",
    "The Kernel crashed while executing",
    "The kernel appears to have died",
    "sbatch: error:",
    "srun: error:",
    "slurmstepd: error:",
    "srun: Job step aborted",
    "crashed with exit code",
    "LLVM ERROR:",
    ".cpp:#: … Assertion … failed",
)
_C10D = re.compile("c10d|NCCL|TCPStore")
_FROM_THE_GROUP = ("[c10d]", "[PG ", "[Rank ", "Rank ")  # how torch's C++ starts its messages
# Many errors in a log are harmless, but not one that says that the run or a part of it is over.
_OVER = re.compile(
    r"\b(?:training|worker|rank|job|process|engine)\b(?: \S+)? (?:has )?(?:failed|crashed|died)\b"
    r"(?! to )",
    re.IGNORECASE,
)
_COMPLAINT = re.compile(r"what\(\):|NCCL WARN |\[?(?:[Ee]rror|FATAL)[]:]")
_LONGEST_COMPLAINT, _MOST_COMPLAINTS = 300, 50
_USAGE_ERROR = re.compile(
    r"^(?:\S+\.py|torchrun|accelerate|deepspeed): error: |^Error: No such (?:option|command)"
    r"|python[\d.]*: (?:can't open file|No module named)"
    r"|\b(?:torchrun|deepspeed|accelerate|python[\d.]*): (?:command )?not found"
)


def alarms(evidence: ParsedRun) -> list[int]:
    """The first line of each sort that says that something failed."""
    lines = evidence.log.lines
    # A download that is retried warns of a reset connection too.
    victim_lines = [
        i for i in evidence.victim_lines if not lines[i].warning or _C10D.search(lines[i].text)
    ]
    errors = (i for i, line in enumerate(lines) if line.logged and not line.warning)
    grave = [
        i
        for i in errors
        if lines[i].text.startswith(_FROM_THE_GROUP) or _OVER.search(lines[i].text)
    ]
    return [*victim_lines[:1], *evidence.saying(*_FAILURES)[:1], *grave[:1]]


def refusals(evidence: ParsedRun) -> list[int]:
    """The lines in which a shell or an argument parser refuses the command."""
    lines = enumerate(evidence.log.lines)
    return [
        i for i, line in lines if i not in evidence.sightings and _USAGE_ERROR.search(line.text)
    ]


def complaints(evidence: ParsedRun) -> list[int]:
    """The short errors from a logger, NCCL or C++ that no sign accounts for."""
    found = [
        index
        for index, line in enumerate(evidence.log.lines)
        if (line.logged and not line.warning) or _COMPLAINT.match(line.text)
        if len(line.text) < _LONGEST_COMPLAINT and not evidence.is_spoken_for(index)
    ]
    return found[-_MOST_COMPLAINTS:]
