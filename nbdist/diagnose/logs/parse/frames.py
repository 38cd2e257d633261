"""What a stack says: the stage that it is in, and the user's own line."""

import re
from collections.abc import Mapping

from nbdist.diagnose.logs.text.syntax import Frame
from nbdist.protocol.stages import STAGES, LogPattern
from nbdist.protocol.verdict import Location

LIBRARIES = (
    "torch|torchvision|torchao|transformers|peft|accelerate|trl|deepspeed|datasets|diffusers"
    "|huggingface_hub|tokenizers|bitsandbytes|flash_attn|xformers|triton|vllm|sglang|ray|apex"
    "|pytorch_lightning|lightning|lightning_fabric|numpy|pydantic|unsloth|torchmetrics"
)
_LIBRARY_FILE = re.compile(
    r"(?:site|dist)-packages/|/lib(?:64)?/python\d|/Lib/|^<(?!ipython|stdin)|\.pyx$|\.pxi$"
    r"|/pydev/|/bin/[\w-]+$|transformers_modules/|torch/(?:nn|distributed|cuda|autograd|optim|utils)/"
    r"|src/(?:transformers|peft|accelerate|diffusers)/"
)


def by_priority(patterns: Mapping[str, LogPattern | None]) -> tuple[tuple[str, str], ...]:
    """Each stage with its regex, in the order in which they are tried."""
    given = {stage: pattern for stage, pattern in patterns.items() if pattern is not None}
    stages = sorted(given, key=lambda stage: -given[stage].priority)
    return tuple((stage, given[stage].regex) for stage in stages)


# In each, the first that matches `file:function` of any frame names the stage.
SET_UP = by_priority({s.name: s.in_stack for s in STAGES.values() if s.builds_the_run})
STEP = (
    ("training", r":(?:_?save_checkpoint|_maybe_log_save_evaluate|_?save_model)$"),
    *by_priority({s.name: s.in_stack for s in STAGES.values() if not s.builds_the_run}),
)


def is_library(frame: Frame) -> bool:
    return bool(_LIBRARY_FILE.search(frame.file))


def is_whole(frames: list[Frame]) -> bool:
    """Whether the stack starts where the program does."""
    return bool(frames) and frames[0].function in ("<module>", "_run_module_as_main")


def passes_through(frames: list[Frame], pattern: str) -> bool:
    """Whether any frame's `file:function` matches."""
    return any(re.search(pattern, f"{frame.file}:{frame.function}") for frame in frames)


def location(frames: list[Frame]) -> Location | None:
    for frame in reversed(frames):
        if frame.line is not None and not is_library(frame):
            return Location(frame.file, frame.line)
    return None


def in_step(frames: list[Frame]) -> bool:
    return any(passes_through(frames, pattern) for _, pattern in STEP)
