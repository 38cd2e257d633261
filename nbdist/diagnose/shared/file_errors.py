"""What an error says went wrong with a file or a checkpoint, in a log or in a live rank."""

import re
from collections.abc import Sequence
from typing import Literal

from nbdist.diagnose.causes.phrase import says, squash

# `taken` and `vanished` are what the second of two ranks gets for making or removing one path.
Trouble = Literal["cut short", "taken", "vanished", "missing", "missing shard", "does not fit"]

_CUT_SHORT = (
    "Ran out of input",
    "pickle data was truncated",
    "UnpicklingError: invalid load key",
    "PytorchStreamReader failed",
    "unexpected EOF, expected",
    "storage has wrong size",
    "storage has wrong byte size",
    "Error while deserializing header",
    "BadZipFile",
    "No data left in file",
    "Failed to read all data for array",
    "mmap length is greater than file size",
    "cannot mmap an empty file",
    "Compressed file ended before",
    "No columns to parse from file",
    "is not a valid JSON file",
    "Tried reading schema message, was null or length 0",
    "Parquet magic bytes not found",
    "Parquet file size is 0 bytes",
    "Unable to … open file (truncated file",
)
_TAKEN = (
    "FileExistsError",
    "Directory not empty",
    "Destination path … already exists",
    "Device or resource busy: ….nfs",
    "unable to lock file, errno = 11",
)
_MISSING = (
    "FileNotFoundError",
    "No such file or directory",
    "Parent directory … does not exist",
    "does not appear to have a file named",
    "Error no file named",
    "Can't find a valid checkpoint at",
    "Can't find 'adapter_config.json' at",
    "Should have a model_type key in its config.json",
)
_READS_A_FILE = re.compile(r"json/__init__\.py:load$|torch/serialization\.py:_?load$")
_OF_A_PARTIAL_READ = re.compile(r"JSONDecodeError|EOFError|\[Errno 22\]")
_REMOVES = re.compile(r":(?:_?rmtree\w*|unlink|rename|move)$|\b(?:remove|unlink|rename|rmtree)\(")
_RENAME = re.compile(r"' -> '")
_OTHER_RANKS_SHARD = re.compile(
    r"(?:ckpt|checkpoint|model|optim|state|zero)\S*rank[-_]?0*[1-9]|shard[-_]?0*[1-9]\d*\.(?:pt|bin)"
    r"|__[1-9]\d*_\d+\.distcp|world_size_\d+_rank|(?:optimizer|_states?)_[1-9]\d*\.(?:bin|pth?|pkl)"
)
# These read from a pipe, or the bytes of a collective.
_NO_FILES = re.compile(
    r"multiprocess\w*/(?!spawn|process|pool|errors|api)|multiprocess\w*/spawn\.py:_main|c10d\.py"
)
_RESTORES = re.compile(
    r"(?:deepspeed|fsdp|megatron|checkpoint)/.*:_?(?:load_\w*(?:checkpoint|state_dict)\w*|restore_\w+"
    r"|\w*_load_state_dict|get_all_zero_checkpoint\w*)$|cuda/random\.py:set_rng_state_all"
)
_UPDATES = re.compile(r"torch/optim/\w+\.py:_(?:single_tensor|multi_tensor|fused)_")
_SIZES_DIFFER = re.compile(
    r"size of tensor a|doesn't match the broadcast shape|must have same size"
)
_DOES_NOT_FIT = re.compile(r"(?:Assertion|Index|Key)Error|size|shape|length")


def trouble_in(text: str, frames: Sequence[str], source: str = "") -> Trouble | None:
    """`frames` are `file:function`, and `source` is the line that raised."""
    squashed = squash(text[:1000])

    def passes(pattern: re.Pattern[str]) -> bool:
        return any(map(pattern.search, frames))

    if any(map(_NO_FILES.search, frames[-2:])):
        return None
    if says(squashed, *_CUT_SHORT) or (passes(_READS_A_FILE) and _OF_A_PARTIAL_READ.search(text)):
        return "cut short"
    if says(squashed, *_TAKEN):
        return "taken"
    if says(squashed, *_MISSING):
        if _RENAME.search(text) or passes(_REMOVES) or _REMOVES.search(source):
            return "vanished"
        return "missing shard" if _OTHER_RANKS_SHARD.search(text) else "missing"
    if passes(_RESTORES) and _DOES_NOT_FIT.search(text):
        return "does not fit"
    # An optimizer's state has other shapes than its parameters only if it was loaded so.
    if passes(_UPDATES) and _SIZES_DIFFER.search(text):
        return "does not fit"
    return None
