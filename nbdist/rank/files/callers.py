"""Who makes an access to a file, and what the user's source says about it."""

import ast
import functools
import linecache
import re
import sysconfig
from types import FrameType
from typing import Literal, NamedTuple

from nbdist.protocol.records import Frame
from nbdist.protocol.user_code import is_plumbing, is_users
from nbdist.rank.introspect.frames import user_frames
from nbdist.rank.introspect.syntax import around, depends_on_rank, mentions_rank

LONGEST_POLLING_LOOP = 15  # lines
LONGEST_GUARDED_BODY = 3  # statements, of a `try` that catches everything

_STANDARD_LIBRARY = (sysconfig.get_path("stdlib"), "<frozen ")
# They share their files between processes by design, with locks and renames of their own.
_KEEP_CACHES = re.compile(
    r"-packages/(?:datasets|huggingface_hub|evaluate|kernels|triton|wandb|mlflow|matplotlib|numba"
    r"|tensorboardX?|tiktoken|ray|torch/(?:_inductor|_dynamo|_functorch|hub\.py|utils/tensorboard"
    r"|utils/cpp_extension)|deepspeed/ops|transformers/dynamic_module_utils)\b"
)
_LOCKS = re.compile(r"-packages/(?:filelock|portalocker|fasteners|lockfile|flufl)/")
_ABOUT_FILES = re.compile(r"(?:OS|IO|FileNotFound|FileExists|Environment)Error")

Owner = Literal["user", "python", "nbdist", "import", "cache", "lock", "library"]


class Caller(NamedTuple):
    frame: FrameType  # the user's innermost
    through: set[Owner]  # the code between that frame and the access

    @property
    def direct(self) -> bool:
        return self.through <= {"python"}


def caller_of(frame: FrameType | None) -> Caller | None:
    """None for what nbdist does, what an import does, and a thread with none of the user's code."""
    through: set[Owner] = set()
    while frame is not None:
        owner = _owner_of(frame.f_code.co_filename)
        if owner == "user":
            return Caller(frame, through)
        if owner == "import" or (owner == "nbdist" and _is_own_access(frame, through)):
            return None
        if frame.f_code.co_name == "save_to_disk":  # of datasets, to a folder of the user's
            through.discard("cache")
            owner = "library"
        if owner != "nbdist":
            through.add(owner)
        frame = frame.f_back
    return None


def _is_own_access(frame: FrameType, through: set[Owner]) -> bool:
    """Else the frame is a wrapper of ours, which only passes the script's call on."""
    passes_on = "args" in frame.f_code.co_varnames
    return through <= {"python"} and not passes_on


@functools.cache
def _owner_of(file: str) -> Owner:
    if is_users(file):
        return "user"
    if file.startswith("<frozen importlib"):
        return "import"
    if is_plumbing(file):
        return "nbdist"
    if _KEEP_CACHES.search(file):
        return "cache"
    if _LOCKS.search(file):
        return "lock"
    if file.startswith(_STANDARD_LIBRARY) and "-packages/" not in file:
        return "python"
    return "library"


def is_guarded(frame: FrameType | None) -> bool:
    """Whether an `if` on the rank leads here."""
    return any(depends_on_rank(f.f_code.co_filename, f.f_lineno) for f in user_frames(frame))


def is_polling(frame: FrameType) -> bool:
    return any(_polls(f.f_code.co_filename, f.f_lineno) for f in user_frames(frame))


@functools.lru_cache(maxsize=1024)
def _polls(file: str, line: int) -> bool:
    """In the test of a `while`, or in a short loop that sleeps until it can leave."""
    loop = next((n for n in around(file, line) if isinstance(n, ast.While | ast.For)), None)
    if loop is None:
        return False
    if isinstance(loop, ast.While) and line < loop.body[0].lineno:
        return True
    short = (loop.end_lineno or 0) - loop.lineno < LONGEST_POLLING_LOOP
    leaves = any(isinstance(node, ast.Break | ast.Return) for node in ast.walk(loop))
    return short and (leaves or isinstance(loop, ast.While)) and "sleep(" in ast.unparse(loop)


@functools.lru_cache(maxsize=1024)
def locks_next(file: str, line: int) -> bool:
    """A file has to be open before `flock` can lock it."""
    lines = "".join(linecache.getline(file, number) for number in range(line, line + 5))
    return bool(re.search(r"\b(?:flock|lockf|portalocker\.lock)\(", lines))


@functools.lru_cache(maxsize=1024)
def catches_file_errors(file: str, line: int) -> bool:
    for node in around(file, line):
        if isinstance(node, ast.With):
            caught = [ast.unparse(item) for item in node.items if "suppress(" in ast.unparse(item)]
        elif isinstance(node, ast.Try) and line <= (node.body[-1].end_lineno or 0):
            caught = [ast.unparse(h.type or ast.Name("Exception")) for h in node.handlers]
        else:
            continue
        short = len(node.body) <= LONGEST_GUARDED_BODY
        if any(_ABOUT_FILES.search(kind) or (short and "Exception" in kind) for kind in caught):
            return True
    return False


@functools.lru_cache(maxsize=1024)
def is_decided_by(check: Frame, file: str, line: int) -> bool:
    """Whether the line is in a branch of the `if` that makes the check."""
    tests = (node for node in around(file, line) if isinstance(node, ast.If))
    return file == check.file and any(n.lineno <= check.line < n.body[0].lineno for n in tests)


@functools.lru_cache(maxsize=1024)
def may_pick_own_files(listing: Frame) -> bool:
    """Whether the code around a listing uses the rank, other than to run on one rank."""
    lines = (linecache.getline(listing.file, listing.line + ahead) for ahead in range(3))
    return mentions_rank(listing.file, listing.line, "".join(lines))
