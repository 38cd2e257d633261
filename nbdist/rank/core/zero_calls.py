"""Finds out from the stack what a collective of DeepSpeed's is for."""

import zlib
from collections.abc import Callable
from types import FrameType
from typing import Any

from nbdist.protocol.user_code import is_users
from nbdist.protocol.zero import ALL_RANK_CALLS, GATHER, ZERO, GradientBucket
from nbdist.rank.introspect.zero import name_of

MOST_BUCKETS = 512

_REDUCTIONS = ("reduce_ipg_grads", "__reduce_and_partition_ipg_grads")


class ZeroCalls:
    def __init__(self, emit: Callable[[GradientBucket], object]) -> None:
        self._emit = emit
        self._buckets: dict[tuple[int, ...], str] = {}  # subjects, by the ids of the parameters

    def describe(self, frame: FrameType | None) -> tuple[str, str]:
        """The origin and the subject of the collective that is issued in `frame`."""
        origin, subject = "deepspeed", ""
        while frame is not None and not is_users(file := frame.f_code.co_filename):
            function = frame.f_code.co_name
            if file.endswith("/deepspeed/runtime/engine.py") and function in ALL_RANK_CALLS:
                return function, ""
            if "/deepspeed/runtime/zero/" in file and origin != GATHER:
                origin, subject = ZERO, subject or self._subject(frame)
                if function in ("__enter__", "__exit__") and _class_of_self(frame) == GATHER:
                    origin = GATHER
            frame = frame.f_back
        return origin, subject

    def _subject(self, frame: FrameType) -> str:
        if frame.f_code.co_name == "fetch_sub_module":
            return name_of(frame.f_locals.get("current_submodule"))
        if frame.f_code.co_name in _REDUCTIONS:
            return self._bucket(_parameters_in_bucket(frame.f_locals))
        return ""

    def _bucket(self, parameters: list[Any]) -> str:
        """A bucket may hold hundreds of modules, so their names are sent only once."""
        key = tuple(map(id, parameters))
        if key and key not in self._buckets and len(self._buckets) < MOST_BUCKETS:
            names = map(name_of, parameters)
            modules = tuple(sorted({name.rpartition(".")[0] or name for name in names}))
            self._buckets[key] = f"bucket {zlib.crc32(repr(modules).encode()):x}"
            self._emit(GradientBucket(self._buckets[key], modules))
        return self._buckets.get(key, "")


def _class_of_self(frame: FrameType) -> str:
    return type(frame.f_locals.get("self")).__name__


def _parameters_in_bucket(variables: dict[str, Any]) -> list[Any]:
    """ZeRO-3 lists the parameters themselves, and ZeRO-1 and 2 their places in the groups."""
    listed = list(getattr(variables.get("bucket"), "params", ()))
    if not listed or not isinstance(listed[0], tuple):
        return listed
    groups = variables["self"].bit16_groups
    return [groups[group][place] for group, place, *_ in listed]
