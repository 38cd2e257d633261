"""What only importing torch can tell. The import happens in a fresh process."""

import difflib
import importlib
import types
from collections.abc import Iterable, Mapping

import msgspec

from nbdist.machine.isolated import NoAnswer, ask_fresh_process
from nbdist.protocol.records import Record

TIME_LIMIT = 180.0  # from a network file system, a first import takes minutes
# Their members come and go with the build or with other packages, not with torch's version.
_OPEN_ENDED = ("_C", "classes", "ops", "hpu", "mlu", "mtia", "musa", "npu", "sdaa", "xla", "xpu")
_BUILD_DEPENDENT = ("NCCL", "XCCL", "UCC", "MPI")
_ABSENT = object()


class MissingName(Record, frozen=True):
    name: str  # up to the first part that is missing
    similar: str | None = None


class TorchImport(Record, frozen=True):
    error: str | None = None
    architectures: tuple[str, ...] = ()  # such as sm_80 and compute_90
    missing: dict[str, MissingName] = msgspec.field(default_factory=dict)  # by the name asked for


def try_torch(python: str, env: Mapping[str, str], names: Iterable[str]) -> TorchImport:
    function = "torch_probe.import_torch"
    try:
        return ask_fresh_process(python, env, function, TorchImport, TIME_LIMIT, *sorted(names))
    except NoAnswer as silence:
        return TorchImport(f"`import torch` {silence}")


def import_torch(*names: str) -> TorchImport:
    torch = importlib.import_module("torch")
    # Unlike torch.cuda.get_arch_list(), this answers without a working GPU.
    flags = getattr(torch._C, "_cuda_getArchFlags", str)() or ""
    missing = {name: found for name in names if (found := _first_missing(torch, name))}
    return TorchImport(None, tuple(flags.split()), missing)


def _first_missing(torch: types.ModuleType, name: str) -> MissingName | None:
    parent, path = torch, "torch"
    for part in name.split(".")[1:]:
        if part in _OPEN_ENDED or part.endswith(_BUILD_DEPENDENT):
            return None
        try:
            member = _member(parent, part)
        except Exception:  # it is there, and needs something else, as tensorboard does
            return None
        if member is _ABSENT:
            similar = difflib.get_close_matches(part, set(dir(parent)) - {part}, n=1, cutoff=0.8)
            suggestion = None
            if similar:
                suggestion = f"{path}.{similar[0]}"
            return MissingName(f"{path}.{part}", suggestion)
        if not isinstance(member, types.ModuleType):
            return None
        parent, path = member, f"{path}.{part}"
    return None


def _member(module: types.ModuleType, name: str) -> object:
    if hasattr(module, name):
        member = getattr(module, name)
        # torch.eig and its like are still there, only to say that they were removed.
        stub = getattr(member, "__module__", None) == "torch._linalg_utils"
        if stub and module.__name__ == "torch":
            return _ABSENT
        return member
    try:
        return importlib.import_module(f"{module.__name__}.{name}")
    except ModuleNotFoundError as error:
        if error.name == f"{module.__name__}.{name}":
            return _ABSENT
        raise
