"""What the stack says about a new tensor: its line, its module and its likely part."""

import functools
import sys
from types import FrameType
from typing import NamedTuple

from nbdist.protocol.memory import Part
from nbdist.protocol.user_code import is_plumbing, is_users
from nbdist.rank.memory.live_storages import Site

_PARTS: dict[str, Part] = {
    "/torch/nn/parallel/": "DDP and FSDP buffers",
    "/torch/distributed/utils.py": "DDP and FSDP buffers",
    "/torch/distributed/fsdp/": "DDP and FSDP buffers",
    "/torch/optim/": "temporaries",
    "/torch/nn/utils/clip_grad.py": "temporaries",
}


class Origin(NamedTuple):
    site: Site | None
    module: int | None  # the id of the innermost module that is running
    part: Part | None  # if the library that made the tensor gives it away
    importing: bool  # a library made it while being imported


def origin_of(frame: FrameType | None) -> Origin:
    while frame is not None and _is_passage(frame.f_code.co_filename):
        frame = frame.f_back
    part = None
    if frame:
        part = _part_of(frame.f_code.co_filename)
    module_call = sys.modules["torch"].nn.Module._wrapped_call_impl.__code__
    site = module = None
    while frame is not None and (site is None or module is None):
        code = frame.f_code
        if code is module_call:
            module = module or id(frame.f_locals["self"])
        elif site is None and is_users(code.co_filename):
            site = (code.co_filename, frame.f_lineno, code.co_name)
        elif site is None and code.co_filename == "<frozen importlib._bootstrap>":
            return Origin(None, None, None, importing=True)
        frame = frame.f_back
    return Origin(site, module, part, importing=False)


@functools.cache
def _is_passage(file: str) -> bool:
    return is_plumbing(file) or file.endswith(("/torch/_ops.py", "/torch/storage.py"))


@functools.cache
def _part_of(file: str) -> Part | None:
    return next((part for folder, part in _PARTS.items() if folder in file), None)
