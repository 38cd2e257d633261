"""Lines of the user's source that may explain what the first steps showed."""

import ast
import functools
import linecache
import re
from collections.abc import Iterable, Iterator
from typing import Any

from nbdist.protocol.records import Frame
from nbdist.protocol.user_code import frame_at
from nbdist.rank.introspect.syntax import around, depends_on_rank, mentions_rank

_NO_SYNC = re.compile(r"\bno_sync\b|require_backward_grad_sync")
_SEED = re.compile(r"\b(manual_seed|set_seed|seed_everything)\(")
_TUNING = re.compile(
    r"(?i)(\b|_)(lr|learning_rate|weight_decay|momentum)\b['\"\]]*\s*[-+*/]?=[^=]|sched\w*\.step\("
    r"|opt\w*\.load_state_dict\("
)
_EDITING = re.compile(
    r"\b(?!requires_grad_)[a-z]\w*[a-z]_\(|load_state_dict\("
    r"|(\.(data|grad|weight|bias)|^(p|param))\b(\[.*\])?\s*[-+*/]?=[^=]"
    r"|\b(p|param|grad|weight|bias)\b(\[.*\])?\s*[-+*/]=[^=]"
)
_RESETTING = re.compile(r"\breset_parameters\(|\binit\.\w+_\(|\.apply\([\w.]*(init|reset)")
_ADDING = re.compile(r"\.requires_grad(\s*=(?!=|\s*False)|_\((?!False))|^\w+\s*=.*\bParameter\(")
_RETUNING = re.compile(r"""\[['"]lr['"]\]\s*[-+*/]?=[^=]|sched\w*\.step\(""")
_SETTING_UP = re.compile(r"\bself\.|\binit\.|\bgrad\b|_grad_norm_")
_STEPPING = re.compile(r"(?i)opt\w*\.step\(")
_UNWRAPPING = re.compile(r"^([\w.]+)\s*=.*(\b(unwrap|extract_model)\w*\(\1\b|\b\1\.module\b)")
_CHECKPOINTING = re.compile(r"gradient_checkpointing(_enable\(|\s*=\s*True)|\bcheckpoint\(")
_NOT_REENTRANT = re.compile(r"use_reentrant\W+False")
_DISABLING = re.compile(r"\b(merge_adapter|disable_adapter_layers|disable_adapters)\(")
_DETACHING = re.compile(r"\.detach\(\)(?!\.(item|cpu|float|clone))|\.data\b|\bno_grad\b")
_LEAVING_TORCH = re.compile(r"\.(tolist|numpy|detach)\(\)")
_HALF = re.compile(r"^(?!.*autocast).*(\.(half|bfloat16)\(\)|\btorch\.b?float16\b)")
_ABOUT_MODEL = re.compile(r"(?i)model|net\b|nn\.|dtype")
_READS_GRADIENTS = re.compile(r"\.grad\b")
_SETS_GRADIENTS = re.compile(r"\.grad(\.data)?\b(\s*\+?=(?!=|\s*None)|\.(copy|add)_\()")
_AVERAGING = re.compile(
    r"LocalSGD|Averager|average_(parameters|weights|model)"
    r"|all_reduce\(\s*(p|w|param\w*|weights?)(\.data)?\s*[,)]"
)


@functools.cache
def suspects(files: tuple[str, ...]) -> dict[str, Any]:
    """The fields of `Lines` that are read from the source."""
    lines = list(_code(files))
    by_rank = [line for line in lines if _about_rank(*line)]
    in_loop = [line for line in lines if not _SETTING_UP.search(line[2])]
    training = [line for line in lines if _RESETTING.search(line[2]) and _in_training_loop(*line)]
    forward = [line for line in lines if _LEAVING_TORCH.search(line[2]) and _in_forward(*line)]
    return {
        "no_sync": _only(_NO_SYNC, lines),
        "seed": _only(_SEED, lines),
        "tuning": _only(_TUNING, by_rank),
        "retuning": _only(_RETUNING, lines),
        "editing": _only(_EDITING, by_rank)
        or _only(_RESETTING, training)
        or _only(_EDITING, in_loop),
        "skipping": _only(_STEPPING, by_rank),
        "unwrapping": _only(_UNWRAPPING, lines),
        "checkpointing": None if _first(_NOT_REENTRANT, lines) else _first(_CHECKPOINTING, lines),
        "disabling": _first(_DISABLING, lines),
        "addition": _only(_ADDING, lines),
        "detaching": _only(_LEAVING_TORCH, forward) or _only(_DETACHING, lines),
        "precision": _first(_HALF, [line for line in lines if _ABOUT_MODEL.search(line[2])]),
    }


def averages_weights(files: Iterable[str]) -> bool:
    return any(_AVERAGING.search(text) for _, _, text in _code(files))


@functools.cache
def handles_gradients(files: tuple[str, ...]) -> tuple[bool, bool]:
    """Whether the source reads `.grad` somewhere, and whether it assigns to it."""
    texts = [text for _, _, text in _code(files)]
    return any(map(_READS_GRADIENTS.search, texts)), any(map(_SETS_GRADIENTS.search, texts))


def _code(files: Iterable[str]) -> Iterator[tuple[str, int, str]]:
    for file in files:
        for number, line in enumerate(linecache.getlines(file), 1):
            text = line.partition("#")[0].strip()
            if text and not text.startswith(("import ", "from ", '"', "'", "print(")):
                yield file, number, text


def _about_rank(file: str, number: int, text: str) -> bool:
    telling = any(pattern.search(text) for pattern in (_TUNING, _EDITING, _STEPPING))
    return telling and (mentions_rank(file, number, text) or depends_on_rank(file, number))


def _in_training_loop(file: str, number: int, _: str) -> bool:
    loops = (node for node in around(file, number) if isinstance(node, ast.For | ast.While))
    return any(_STEPPING.search(ast.unparse(loop)) for loop in loops)


def _in_forward(file: str, number: int, _: str) -> bool:
    return any(getattr(node, "name", "") == "forward" for node in around(file, number))


def _first(pattern: re.Pattern[str], lines: list[tuple[str, int, str]]) -> Frame | None:
    return next((frame_at(file, n, "") for file, n, text in lines if pattern.search(text)), None)


def _only(pattern: re.Pattern[str], lines: list[tuple[str, int, str]]) -> Frame | None:
    found = [(file, number) for file, number, text in lines if pattern.search(text)]
    if len(found) == 1:
        return frame_at(*found[0], "")
    return None
