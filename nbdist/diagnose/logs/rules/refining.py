"""Second looks at causes that share their words with another cause."""

import re
from collections.abc import Callable

from nbdist.diagnose.causes.removals import successor
from nbdist.diagnose.logs.parse.frames import is_library, passes_through
from nbdist.diagnose.logs.parse.parsed_run import ParsedRun
from nbdist.diagnose.logs.rules.files import advise_on_files
from nbdist.diagnose.logs.rules.finding import Finding, Priority
from nbdist.diagnose.logs.rules.memory import weigh_memory
from nbdist.diagnose.logs.rules.timeouts import weigh_timeout
from nbdist.diagnose.shared.minority import minority

_DUPLICATE = r"duplicategpudetected:rank(\d{1,6})andrank(\d{1,6})bothoncudadevice"
_COUNTS = r"rank(\d{1,6})has(\d{1,9})params,whilerank(\d{1,6})hasinconsistent(\d{1,9})params"
_LOOKUP = re.compile(r"gather|scatter|index_select|one_hot|embed|label")
_REMOVED = (
    r"'(?P<owner>[\w.]+)' (?:object )?has no attribute '(?P<name>\w+)'",
    r"cannot import name '(?P<name>\w+)' from '(?P<owner>[\w.]+)'",
    r"No module named '(?P<owner>[\w.]+)\.(?P<name>\w+)'",
    r"(?P<owner>\w+)\.__init__\(\) got an unexpected keyword argument '(?P<name>\w+)'",
)


def refine(finding: Finding, evidence: ParsedRun) -> None:
    if look := _LOOKS.get(finding.cause):
        look(finding, evidence)


def _weigh_devices(finding: Finding, evidence: ParsedRun) -> None:
    if passes_through(finding.frames, r"accelerate/hooks\.py:"):
        finding.cause = "device-map-with-ddp"
        finding.notes.append("accelerate's hooks are on the stack, so the model has a device_map.")
        return
    pairs = {frozenset(map(int, match.groups())) for _, match in evidence.log.matches(_DUPLICATE)}
    # Unbound ranks all sit on rank 0's GPU. Surplus ranks wrap around, and share in pairs.
    if pairs and not any(pair == {0, 1} for pair in pairs):
        gaps = {max(pair) - min(pair) for pair in pairs}
        if len(gaps) == 1 and (len(pairs) > 1 or min(map(min, pairs)) > 0):
            finding.cause = "too-many-ranks"
            finding.notes.append(f"Ranks that are {gaps.pop()} apart share a GPU.")


def _weigh_space(finding: Finding, evidence: ParsedRun) -> None:
    """Python's locks and shared arrays are files in /dev/shm, and its errors do not say so."""
    if passes_through(finding.frames[-1:], r"multiprocess\w*/(?:synchronize|shared_memory|heap)"):
        finding.cause, finding.proven = "shm-exhausted", False
        finding.notes.append("The file that did not fit was a lock or a block of shared memory.")


def _weigh_shared_memory(finding: Finding, evidence: ParsedRun) -> None:
    if not finding.proven and evidence.saying("shm_open failed : Permission denied"):
        finding.cause = "nccl-transport"
        finding.fixes.append("Let the job's user write to /dev/shm, or set NCCL_SHM_DISABLE=1.")


def _weigh_host_memory(finding: Finding, evidence: ParsedRun) -> None:
    """Ranks that are out of step read each other's bytes as an object's length."""
    absurd = re.search(r"allocate \d{13,} bytes", finding.words)
    if absurd and passes_through(finding.frames, r"c10d\.py:\w+_object"):
        finding.cause, finding.proven = "collective-mismatch", False


def _weigh_gpu_count(finding: Finding, evidence: ParsedRun) -> None:
    if re.search(r"available GPUs \(?0\b|device_count\(\) is 0", finding.words):
        finding.cause = "no-gpu-visible"


def _weigh_parameter_counts(finding: Finding, evidence: ParsedRun) -> None:
    """When the exchange of the counts times out, each rank reads the others' as 0."""
    counted_none = re.search(r"inconsistent0params", evidence.log.squashed)
    if counted_none and (waits := evidence.saying("Watchdog caught collective operation timeout")):
        finding.cause = "collective-timeout"
        finding.lines, finding.offset, finding.words = [waits[0], *finding.lines], None, ""
        finding.notes.append("The count of 0 parameters comes from an aborted collective.")
        weigh_timeout(finding, evidence)
    elif not counted_none:
        counts: dict[int, int] = {}
        for _, match in evidence.log.matches(_COUNTS):
            rank, count, other, others_count = map(int, match.groups())
            counts |= {rank: count, other: others_count}
        finding.ranks = minority(counts) or finding.ranks
        finding.proven = finding.proven or bool(counts)


def _weigh_index(finding: Finding, evidence: ParsedRun) -> None:
    """The script's own subscript is an ordinary mistake, unless it is a model's or a label's."""
    frames = finding.frames
    if "out of bounds for dimension" not in finding.words or not frames:
        return
    in_model = passes_through(frames, r":(?:forward|_call_impl|compute_loss)$")
    in_dataset = passes_through(frames, r":__getitems?__$") and not in_model
    if in_dataset or not (in_model or is_library(frames[-1]) or _LOOKUP.search(frames[-1].code)):
        finding.cause = "user-error"
        finding.standing = max(finding.standing, Priority.ERROR)


def _weigh_sharding(finding: Finding, evidence: ParsedRun) -> None:
    generating = passes_through(finding.frames, r":generate$")
    if generating and not passes_through(finding.frames, r"fully_sharded_data_parallel"):
        finding.notes.append("generate() reached the layer with no FSDP wrapper on the stack.")


def _name_successor(finding: Finding, evidence: ParsedRun) -> None:
    for pattern in _REMOVED:
        match = re.search(pattern, finding.words)
        if match and (new := successor(match["owner"], match["name"])):
            finding.fixes.append(f"{match['name']} was removed: use {new}.")
            return


_LOOKS: dict[str, Callable[[Finding, ParsedRun], None]] = {
    "version-mismatch": _name_successor,
    "device-oom": weigh_memory,
    "gpu-occupied": weigh_memory,
    "host-oom": _weigh_host_memory,
    "shm-exhausted": _weigh_shared_memory,
    "disk-full": _weigh_space,
    "collective-timeout": weigh_timeout,
    "too-many-ranks": _weigh_gpu_count,
    "device-not-bound": _weigh_devices,
    "model-mismatch-across-ranks": _weigh_parameter_counts,
    "index-out-of-range": _weigh_index,
    "sharded-param-access": _weigh_sharding,
    "file-race": advise_on_files,
    "checkpoint-incomplete": advise_on_files,
}
