"""Puts the differences in order, the likeliest cause first."""

import re
from collections.abc import Iterable

from nbdist.diagnose.diff.result import Difference, Parting
from nbdist.diagnose.diff.steps import DATA, RATE

# What was changed comes before what follows from that.
_CHANGED = ("run", "command", "config", "code", "environment", "versions")
_SECTIONS = (*_CHANGED, "TrainingArguments", "DeepSpeed", "optimizer", "model", "torch", "data")
# The names of the settings that would make this measure part first.
_BEHIND = {
    DATA: re.compile(r"seed|batch|accum|shuffl|data|sampl|worker|len|token|pad|pack|ranks"),
    RATE: re.compile(r"(?<![a-z])lr|rate|warmup|sched|max.steps|epochs"),
}
_OF_REPORTING = re.compile(
    r"(?<![a-z])(?:log|logging|save|eval|report|wandb|tqdm|verbose|verbosity|debug|hub)(?![a-z])"
)
_OF_A_LIBRARY = re.compile(
    r"(?:CU|NCCL|GLOO|(?:PY)?TORCH|NVIDIA|HF|TRANSFORMERS|ACCELERATE|FSDP|DEEPSPEED|DS_|FLASH|BNB"
    r"|TRITON|PYTHONHASHSEED)"
)


def by_likelihood(
    differences: Iterable[Difference], partings: list[Parting], code: str
) -> list[Difference]:
    """`code` is the user's, in which a variable that matters is usually named."""
    first = [parting.measure for parting in partings if parting.step == partings[0].step]
    hints = [_BEHIND[measure] for measure in first if measure in _BEHIND]

    def key(difference: Difference) -> tuple[bool, bool, bool, int]:
        name = difference.name
        unlikely = not difference.patch and _OF_REPORTING.search(name.lower()) is not None
        if difference.section == "environment":
            unlikely |= not (_OF_A_LIBRARY.match(name) or f'"{name}"' in code.replace("'", '"'))
        text = f"{difference.a} {difference.b}" if difference.patch else name
        hinted = any(hint.search(text.lower()) for hint in hints)
        follows = difference.section not in _CHANGED
        return unlikely, follows, not hinted, _SECTIONS.index(difference.section)

    return sorted(differences, key=key)
