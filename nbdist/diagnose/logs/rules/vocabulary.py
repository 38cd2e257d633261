"""Reading an error by its vocabulary: every framework words the same complaint in its own way.

A rule holds when all its patterns match the message, in any order and whatever the case.
"""

import re

# The other types quote the user's keys, names and paths, which may hold any word.
_COMPLAINT = re.compile(
    r"[\w.]*(?:(?:Runtime|Value|Assertion|NotImplemented|Import|Environment)Error|Exception):"
)
_GPUS = r"(?:gpus?|cuda devices?)"
_RANKS = r"world.?size|\brank|processes|nproc|parallel.size|workers|requested"
_GPU_COUNT = (
    rf"(?:number of|available|visible|only [1-9]\d*) (?:\w+ )?(?:{_GPUS}|devices)\b"
    r"|(?:gpu|device).count"
)
_PRECISION = r"\b(?:bf16|bfloat16|tf32|fp8|flash.?att\w+)"
_DTYPE = r"(?:\b|cuda)(?:b?float\d*|half|double|long|[bf][fp](?:8|16|32))(?:\b|_|tensor|type)"
_FAILED = r"\b(?:fail|error|unable|cannot|could ?n.t|could not|not found)"

_RULES = (
    (
        "checkpoint-mismatch",
        r"checkpoint|ckpt|\bsaved\b|resum",
        r"world.?size|parallel|\b(?:[dtmp]p|ranks|shards|gpus|processes|topology|partitions)\b",
        r"\bbut\b|match|differ|!=|not equal|same|chang",
        r"^(?!.*(?:checkpointing|available|visible))",
    ),
    ("arch-unsupported", r"(?:compute|cuda|device) capabilit|dprops|\bis_sm\d| sm_?\d{2,3}a?\b"),
    ("arch-unsupported", r"(?:gpu|cuda) arch|requires? (?:an? )?[ah]100"),
    (
        "arch-unsupported",
        r"\b(?:ampere|hopper|turing|volta|blackwell)\b.{0,20}(?:gpu|newer|later|above|architect)",
    ),
    (
        "arch-unsupported",
        _PRECISION,
        r"(?:not|n't|un) ?support",
        r"\b(?:your|this|current) (?:\w+ )?(?:gpu|device|hardware|card|platform)",
    ),
    (
        "no-gpu-visible",
        r"\b(?:no|(?:not|n't|unable to) (?:find|detect)(?: an?y?)?) (?:\w+ )?"
        rf"{_GPUS}(?:[.,!]|$| (?:is|was|are|were|found|detected|available|on|or)\b)",
        r"^(?!.*only [1-9])",
    ),
    (
        "no-gpu-visible",
        r"(?:requires?|needs?|only (?:works|runs) on) (?:an? |at least (?:one|1) )?(?:\S+ )?"
        r"(?:gpus?\b(?! with| memory)|cuda(?:[.,!](?!\d)|$))",
    ),
    ("no-gpu-visible", r"\b(?:cuda|gpus?) (?:is |are )?(?:not available|unavailable|required)"),
    ("no-gpu-visible", r"\bcpu(?:-only)? training is not (?:allowed|supported)"),
    ("too-many-ranks", rf"(?:not enough|insufficient) (?:available )?{_GPUS}\b(?! memory)"),
    (
        "too-many-ranks",
        _RANKS,
        _GPU_COUNT,
        r"\b(?:less|fewer|more|greater|larger|exceed|only)|[<>]",
        r"^(?!.*(?:divisible|multiple of|batch))",
    ),
    (
        "too-many-ranks",
        r"(?:local.rank|device|gpu|cuda:)(?: id| index)? ?[1-9]\d*\)? is "
        r"(?:out of|not (?:available|recognized|valid))"
        r"|invalid (?:cuda\W+)?device(?: argument)? \d",
    ),
    ("device-not-bound", r"cuda:(\d+)\b.*cuda:(?!\1\b)\d"),
    # NCCL does without a network whose plugin fails to start.
    ("nccl-transport", r"^nccl warn net/", _FAILED, r"^(?!.*(?:initializ|plugin|closed by))"),
    ("device-oom", r"(?:not enough|insufficient|out of) (?:\w+ ){0,2}v?(?:memory|ram)", "gpu|cuda"),
    ("port-in-use", r"\b(?:port|address)\b.{0,30}(?:already in use|is in use|is occupied)"),
    ("extension-build-failed", r"\b(?:nvcc|ninja|compiler|compiling)\b|cuda_home", _FAILED),
    (
        "no-trainable-grad",
        r"\b(?:no|zero|any) trainable param|no param\w* (?:that )?requires?.grad",
    ),
    ("lora-target-missing", r"target.modules?|lora.target", r"not found|no \w+ (?:to|w)|not match"),
    ("index-out-of-range", r"vocab", r"\b(?:token|id|label)", r"out of|exceed|larger|<="),
    ("non-finite", r"\b(?:loss|grad\w*)\b", r"\b(?:inf|infinite|not finite|diverged)\b"),
    # A shard that is not gathered has no elements.
    ("sharded-param-access", r"weight|param", r"size[( ]\[0\]"),
    (
        "dtype-mismatch",
        r"(?<![a-z])(?:dtypes?|data ?types?|scalar.?types?|same type|floating point type)\b",
        r"\b(?:same|mismatch|match|must|should|expected|differ|only)",
    ),
    ("dtype-mismatch", rf"({_DTYPE}).*(?!\1){_DTYPE}", r"\b(?:but|mismatch|promote)\b|!="),
)


def cause_of_error(text: str) -> str | None:
    """The cause that an error's `Type: message` speaks of."""
    complaint = _COMPLAINT.match(text)
    if not complaint:
        return None
    return cause_of_message(text[complaint.end() :])


def cause_of_message(text: str) -> str | None:
    message = " ".join(text[:600].lower().split())
    for cause, *patterns in _RULES:
        if all(re.search(pattern, message) for pattern in patterns):
            return cause
    return None
