"""Tells the kernel of the script's accesses to files, each with its place among the collectives."""

import functools
import os
import re
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from nbdist.common.weight_names import series_of
from nbdist.protocol.files import CHANGES, Action, FileAccess
from nbdist.protocol.records import Collective, Frame
from nbdist.protocol.user_code import frame_at
from nbdist.rank.core.dynamo import uncompiled
from nbdist.rank.core.observer import Observer
from nbdist.rank.core.tensor_files import READERS, WRITERS
from nbdist.rank.files import callers
from nbdist.rank.files.callers import Caller, caller_of
from nbdist.rank.files.calls import Describe, Use, wrap_file_calls
from nbdist.rank.files.moments import Moments
from nbdist.rank.introspect.backends import C10D
from nbdist.rank.introspect.frames import user_frame

FEATURE = "Finding races on files"

# A line that loads samples may open files without end. Each line reports this many of one
# action, and then so many a second.
BURST, PER_SECOND = 100, 2
MOST_REMEMBERED = 4096  # paths

_NOT_THE_SCRIPTS = re.compile(
    r"/(?:proc|sys|etc|dev(?!/shm))/|.*(?:-packages/|/__pycache__/|\.py$)"
)
# Ways to wait for another rank that pass no collective.
_WAITS = (
    (C10D, "Store.wait"),
    (C10D, "Store.get"),
    ("multiprocessing.synchronize", "Event.wait"),
    ("multiprocessing.synchronize", "Barrier.wait"),
)
_ORDER_RANKS_UNSEEN = ("ray._private.worker", "mpi4py.MPI", "horovod")


@dataclass
class _SinceLastCall:
    """What the rank has done since its last collective."""

    call: Collective | None = None
    waited: bool = False
    checked: dict[str, Frame] = field(default_factory=dict)
    written: dict[str, FileAccess] = field(default_factory=dict)
    listed: dict[str, FileAccess] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.checked) + len(self.written) + len(self.listed)


class _Thread(threading.local):
    in_call = False


class FileWatch(Observer):
    def install(self) -> None:
        self._thread = _Thread()
        self._off = False
        self._moments = Moments(self.runtime.groups)
        self._recent = _SinceLastCall()
        self._folders: set[str] = set()  # that this rank has made, or has seen to exist
        self._allowances: dict[object, tuple[float, float]] = {}
        self._resting: dict[object, float] = {}  # until when
        wrap_file_calls(self._around)
        for module, name, argument in WRITERS:
            self._wrap_native(module, name, "write", 1, argument)
        for module, name, argument in READERS:
            self._wrap_native(module, name, "read", 0, argument)
        for module, name in _WAITS:
            self.runtime.patch(module, name, self._wait, FEATURE)

    def _wrap_native(self, module: str, name: str, action: Action, place: int, key: str) -> None:
        def describe(*args: Any, **kwargs: Any) -> list[Use]:
            return [Use(action, args[place] if len(args) > place else kwargs.get(key))]

        self.runtime.patch(module, name, functools.partial(self._around, describe), FEATURE)

    def before_collective(self, call: Collective, tensors: list[Any]) -> None:
        self._moments.passed(call)

    def _wait(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        caller = caller_of(sys._getframe())
        if caller is not None and caller.direct:
            self._since_last_call().waited = True
        return call(*args, **kwargs)

    def _around(
        self, describe: Describe, call: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        thread = self._thread
        if thread.in_call or self._off or not self.runtime.in_script:
            return call(*args, **kwargs)
        thread.in_call, failed = True, True
        accesses = []
        try:
            if not self._is_resting(describe):
                accesses = self._safely(self._before, describe, args, kwargs)
            result = call(*args, **kwargs)
            failed = False
            return result
        finally:
            for access in accesses:
                self._safely(self._after, access, failed)
            thread.in_call = False

    def _is_resting(self, describe: Describe) -> bool:
        """A line that reads one sample after another is passed at little cost."""
        resting = self._resting
        return bool(resting) and time.monotonic() < resting.get(_line_of(describe), 0.0)

    @uncompiled
    def _safely(self, method: Callable[..., Any], *args: Any) -> Any:
        try:
            return method(*args)
        except Exception as error:
            self.runtime.switch_off(FEATURE, error)
            self._off = True
            return []

    def _before(self, describe: Describe, args: Any, kwargs: Any) -> list[FileAccess]:
        try:
            uses = describe(*args, **kwargs)
            paths = [os.path.abspath(os.fsdecode(use.path)) for use in uses]  # noqa: PTH100
        except (TypeError, ValueError, OSError):  # no path, or one that the call itself refuses
            return []
        if not uses or _NOT_THE_SCRIPTS.match(paths[0]):
            return []
        if uses[0].action == "mkdir":
            self._know_folder(paths[0])
        elif uses[0].action == "read":
            self.runtime.notify("file_read", paths[0])
        caller = caller_of(sys._getframe(1))
        if caller is None:
            return []
        found = (self._access(use, path, caller) for use, path in zip(uses, paths, strict=True))
        accesses = [access for access in found if access is not None]
        if not accesses and uses[0].action == "read":
            self._resting[_line_of(describe)] = time.monotonic() + 1 / PER_SECOND
        return accesses

    def _access(self, use: Use, path: str, caller: Caller) -> FileAccess | None:
        if "cache" in caller.through and use.action in CHANGES:
            return None
        file, line = caller.frame.f_code.co_filename, caller.frame.f_lineno
        recent = self._since_last_call()
        tolerant = use.tolerant or callers.catches_file_errors(file, line)
        if not recent.waited and _waits(use, caller, tolerant):
            recent.waited = True
        if "lock" in caller.through:
            return None
        where = _frame_at(file, line, caller.frame.f_code.co_name)
        if use.action == "check" and caller.direct:
            recent.checked[path] = where
        if not self._is_allowed((where, use.action, caller.direct)):
            return None
        folder = os.path.dirname(path)  # noqa: PTH120
        decided_at = None
        if use.action == "read":
            tolerant |= path in recent.written or not {path, folder}.isdisjoint(recent.checked)
        elif use.action == "list":
            tolerant = not use.pattern and not _lists_for_all(caller, where)
        elif use.action in ("write", "mkdir", "delete") and (use.action == "write" or not tolerant):
            decided_at = _deciding_check(recent.checked.get(path), caller)
        return FileAccess(
            use.action,
            path,
            where,
            self._moments.now(),
            time.monotonic(),
            caller.direct,
            tolerant=tolerant,
            waited=recent.waited or self._has_unseen_order(),
            created=use.action == "mkdir" and not os.path.lexists(path),
            known_folder=self._known_folder(folder),
            pattern=use.pattern,
            decided_at=decided_at,
        )

    def _after(self, access: FileAccess, failed: bool) -> None:
        recent, send = self._recent, self.runtime.link.send
        if access.action == "list":
            if access.direct and not access.tolerant:
                recent.listed.setdefault(access.path, access)
            pattern = access.pattern or f"{access.path}/*"
            access = replace(access, tolerant=True, pattern=pattern)  # unless a read follows
        elif access.action == "read":
            for earlier in _led_to(access, recent):
                send(earlier)
        elif access.action in ("write", "publish") and not failed:
            recent.written[access.path] = access
        elif access.action == "check" and access.direct and not failed:
            self._know_folder(access.path)
        send(replace(access, failed=failed))

    def _since_last_call(self) -> _SinceLastCall:
        last = self._moments.last
        if self._recent.call is not last:
            self._recent = _SinceLastCall(last)
        elif len(self._recent) > MOST_REMEMBERED:
            self._recent = _SinceLastCall(last, self._recent.waited)
        return self._recent

    def _has_unseen_order(self) -> bool:
        c10d = sys.modules.get(C10D)
        attached_late = self._moments.last is None and bool(c10d and c10d.is_initialized())
        return attached_late or any(name in sys.modules for name in _ORDER_RANKS_UNSEEN)

    def _is_allowed(self, site: object) -> bool:
        now = time.monotonic()
        left, then = self._allowances.get(site, (BURST, now))
        left = min(BURST, left + (now - then) * PER_SECOND)
        allowed = left >= 1
        self._allowances[site] = (left - allowed, now)
        return allowed

    def _know_folder(self, path: str) -> None:
        if len(self._folders) > MOST_REMEMBERED:
            self._folders.clear()
        while path not in self._folders:
            self._folders.add(path)
            path = os.path.dirname(path)  # noqa: PTH120

    def _known_folder(self, folder: str) -> str:
        while folder and folder not in self._folders:
            folder = folder.rpartition("/")[0]
        return folder


_frame_at = functools.lru_cache(maxsize=1024)(frame_at)


def _line_of(describe: Describe) -> object:
    frame = user_frame(sys._getframe(1))
    return frame and (describe, frame.f_code.co_filename, frame.f_lineno)


def _waits(use: Use, caller: Caller, tolerant: bool) -> bool:
    """Whether the rank is taking a lock, or polling."""
    if "cache" in caller.through:
        return False
    if "lock" in caller.through:
        return True
    if use.action in ("check", "list") or tolerant or use.exclusive:
        claims = tolerant and use.exclusive and caller.direct
        return claims or callers.is_polling(caller.frame)
    return callers.locks_next(caller.frame.f_code.co_filename, caller.frame.f_lineno)


def _lists_for_all(caller: Caller, where: Frame) -> bool:
    return callers.is_guarded(caller.frame) or not callers.may_pick_own_files(where)


def _deciding_check(check: Frame | None, caller: Caller) -> Frame | None:
    """As in `if not exists(path): make(path)`, where every rank may get the same answer."""
    file, line = caller.frame.f_code.co_filename, caller.frame.f_lineno
    if check and callers.is_decided_by(check, file, line) and not callers.is_guarded(caller.frame):
        return check
    return None


def _led_to(read: FileAccess, recent: _SinceLastCall) -> list[FileAccess]:
    """Earlier accesses, as they look now that the rank goes on to read."""
    found = []
    write, check = recent.written.get(read.path), recent.checked.get(read.path)
    if write and check and (write.action == "write" or write.where.line < check.line):
        found.append(replace(write, decided_at=check))
    for folder in [folder for folder in list(recent.listed) if read.path.startswith(folder + "/")]:
        listing = recent.listed.pop(folder)
        name = read.path.removeprefix(folder + "/").partition("/")[0]
        series = series_of(name)
        found.append(replace(listing, pattern=listing.pattern or f"{folder}/{series}"))
    return found
