"""Errors about files and checkpoints, weighed by which ranks raised them, and when."""

import re

from nbdist.diagnose.logs.parse.frames import passes_through
from nbdist.diagnose.logs.parse.parsed_run import ParsedRun
from nbdist.diagnose.logs.parse.tracebacks import Raised
from nbdist.diagnose.logs.rules.finding import Finding
from nbdist.diagnose.shared.file_errors import Trouble, trouble_in

# What a run makes itself, as opposed to the data that it is given.
_MADE_BY_A_RUN = re.compile(
    r"checkpoint|ckpt|best|latest|last\b|epoch|cache|te?mp|output|result|pred|merged|\.lock"
    r"|Parent directory|\.(?:pth?|safetensors|bin)\b|config\.json",
    re.IGNORECASE,
)
_OF_A_PEER = re.compile(r"(?:rank|part|gpu|proc)[-_]?\d+[\w-]*\.(?:json|pkl|pth?|np[yz]|csv|txt)")
_CACHE = re.compile(
    r"/\.triton/|/torchinductor_|/transformers_modules/|/cache-\w+\.arrow|\.incomplete"
)
_IN_TRAINING = r":(?:_inner_training_loop|_maybe_log_save_evaluate|_?save_\w+|_load_best_model)$"
_READS_WEIGHTS = re.compile(r"PytorchStream|deserializing header|storage has wrong|unexpected EOF")
_OF_A_LAUNCHER = (
    "torch/distributed/",
    "torch.distributed",
    "ChildFailedError",
    "deepspeed",
    "multiprocessing/spawn.py",
    "accelerate",
    "local_rank",
    "NCCL",
    "ddp",
)

_INTERLEAVED = 12  # lines

_FIXES: dict[Trouble, str] = {
    "cut short": "Put a barrier between the write and the read, and let only one rank write.",
    "missing": "Put a barrier between one rank's write and the other ranks' use of the path. "
    "Across machines, it must also be on a file system that they share.",
    "taken": "Make folders with os.makedirs(path, exist_ok=True), and rename or delete them on one "
    "rank only, between barriers.",
    "vanished": "Rename or delete it on one rank only, between barriers.",
}


def cause_of_file_error(raised: Raised, evidence: ParsedRun) -> str | None:
    trouble = _trouble(raised, evidence)
    if trouble in ("missing shard", "does not fit"):
        return "checkpoint-mismatch"
    if trouble is None:
        return None
    alike = [other for other in evidence.tracebacks.raised[:200] if other.name == raised.name]
    ranks = {other.rank for other in alike} - {None}
    ranks = ranks or {exit.rank for exit in evidence.exits} - {None}
    spares_rank_0 = bool(ranks) and 0 not in ranks
    midway = evidence.progress.trained_before(raised.index)
    midway = midway or passes_through(raised.frames, _IN_TRAINING)
    several = len(ranks) > 0 or len(alike) > 1
    launched = several or bool(evidence.log.saying(*_OF_A_LAUNCHER))
    if trouble == "missing":
        suspect = spares_rank_0 or (midway and several)
        if _OF_A_PEER.search(raised.text) or (_CACHE.search(raised.text) and launched):
            return "file-race"
        return "file-race" if suspect and _MADE_BY_A_RUN.search(raised.text) else None
    if trouble != "cut short" or spares_rank_0 or midway:
        return "file-race"
    weights = _READS_WEIGHTS.search(raised.text) or passes_through(raised.frames, "serialization")
    if weights and (not launched or (0 in ranks and len(ranks) > 1)):
        return "checkpoint-incomplete"  # it was like that before the run began
    return "file-race" if launched else None


def advise_on_files(finding: Finding, evidence: ParsedRun) -> None:
    words = _whole(finding.words, finding.index, evidence)
    trouble = trouble_in(words, [f"{f.file}:{f.function}" for f in finding.frames])
    if finding.cause == "checkpoint-incomplete" and not evidence.saying("while saving"):
        finding.outcome = "failed"  # a paste may leave out the exception's own line
    if trouble == "cut short" and finding.cause == "checkpoint-incomplete":
        finding.summary = "The checkpoint is cut short or damaged, most likely as it was saved."
        finding.fixes += [
            "Resume from an earlier checkpoint. Save from one rank only, to a temporary name that "
            "is then renamed, and put a barrier between a save and any load of it."
        ]
        finding.usual_advice = False
    elif finding.cause == "file-race" and trouble in _FIXES:
        if "tmp-checkpoint-" in words:
            finding.fixes.append(
                "Upgrade transformers: in 4.36 to 4.38, Trainer's ranks race to rename the "
                "tmp-checkpoint folder."
            )
        finding.fixes.append(_FIXES[trouble])


def _whole(text: str, index: int, evidence: ParsedRun) -> str:
    """Ranks that fail at once come between an OSError's type and its message."""
    if "[Errno" in text or not text.startswith(("File", "OSError")):
        return text
    nearby = (line.text for line in evidence.log.lines[index : index + _INTERLEAVED])
    return " ".join([text, *[line for line in nearby if "[Errno" in line][:1]])


def _trouble(raised: Raised, evidence: ParsedRun) -> Trouble | None:
    frames = [f"{frame.file}:{frame.function}" for frame in raised.frames]
    return trouble_in(
        _whole(raised.text, raised.index, evidence),
        frames,
        " ".join(frame.code for frame in raised.frames[-1:]),
    )
