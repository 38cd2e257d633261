"""The record of a rank's collectives, with the line of the script that led to each."""

import contextlib
import functools
import os
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable
from types import FrameType
from typing import Any

from nbdist.protocol.crash_files import CollectiveLog
from nbdist.protocol.events import Unwinding
from nbdist.protocol.records import MEETINGS, MESSAGES, QUEUE_DEPTH, Collective, Drawn, Frame, Group
from nbdist.protocol.user_code import frame_at
from nbdist.protocol.zero import ZERO
from nbdist.rank.core.context import Context
from nbdist.rank.core.hooks import Hooks
from nbdist.rank.core.logged_metrics import LoggedMetrics
from nbdist.rank.core.route_book import RouteBook
from nbdist.rank.core.stages import Stages
from nbdist.rank.core.zero_calls import ZeroCalls
from nbdist.rank.introspect import fsdp
from nbdist.rank.introspect.frames import describe_error, main_frame
from nbdist.rank.introspect.handlers import caught_timeout
from nbdist.rank.introspect.routes import ORIGINS, Path, library_of, path_to
from nbdist.rank.introspect.signatures import Signature
from nbdist.rank.introspect.syntax import depends_on_rank
from nbdist.rank.introspect.tracing import is_tracing

UNSENT = 256  # between two reports; of a faster stream on gloo, only the latest calls are compared

# Seconds. A script that means to sit a timeout out chooses a shorter one than any of torch's own.
SHORT_TIMEOUT = 600.0

_REPORTED = "_nbdist_reported"

_IN_A_STEP = {*ORIGINS.values(), ZERO}  # no script goes on after a timeout in one of these


class Collectives(Hooks):
    def __init__(self, context: Context, stages: Stages) -> None:
        self._context, self._stages = context, stages
        self.unsent: deque[Collective] = deque(maxlen=QUEUE_DEPTH)
        self.last: Collective | None = None
        self.last_thread: int | None = None
        self.drawn: Drawn = (0, 0)
        self.admit: Callable[[Group, str], None] | None = None  # may raise, to keep a call back
        self._counts: Counter[tuple[Any, ...]] = Counter()
        self._zero_calls = ZeroCalls(context.emit)

    def install(self) -> None:
        self._metrics = LoggedMetrics(self._context)

    def start(self) -> None:
        self._log = CollectiveLog(self._context.assignment.folder, self._context.plan.rank)
        self._routes = RouteBook(self._context)

    def batch_drawn(self, rows: object) -> None:
        self.drawn = (self.drawn[0] + 1, self.drawn[1])

    def loader_ran_out(self) -> None:
        self.drawn = (self.drawn[0], self.drawn[1] + 1)

    def heartbeat(self) -> None:
        self._log.heartbeat()

    def restart_counts(self) -> None:
        self.forget()
        self._log.clear()

    def forget(self) -> None:
        self.unsent.clear()
        self._counts.clear()
        self.last = None
        self._context.device.queue.forget()

    def count_from(self, group: Group, earlier_calls: int) -> None:
        self._counts[group.key,] = earlier_calls

    def record_meeting(self, group: Group, op: str) -> None:
        """Making a group waits for its members, just as a collective does."""
        self.record(group, Signature(op, asynchronous=False))

    def record(self, group: Group, signature: Signature) -> Collective | None:
        if signature.tensors and signature.tensors[0].is_meta:
            return None
        op, stages = signature.op, self._stages
        peer = signature.peer
        if peer is not None and 0 <= peer < len(group.ranks):
            peer = group.ranks[peer]
        on_nccl = signature.gpu is not None and group.backend != "gloo"
        tag = 0 if on_nccl else signature.tag  # NCCL pairs messages by their order alone
        lane = (group.key, op, peer, tag) if op in MESSAGES else (group.key,)
        self._counts[lane] += 1
        here = sys._getframe(1)  # our own frame would be a cycle that keeps the callers' tensors
        origin, entry = _origin(here)
        subject = ""
        if origin == "deepspeed":
            origin, subject = self._zero_calls.describe(here)
        elif origin == "FSDP":
            subject = fsdp.module_in(here)
        path = self._metrics.path_for(here, path_to(here) or path_to(main_frame()))
        where, guarded = _call_site(path)
        asynchronous = signature.asynchronous
        if asynchronous is None:
            asynchronous = _called_asynchronously(entry)
        position, gives_up_after, in_script = "", None, self._context.in_script
        if in_script:
            position = stages.position()
            if not stages.in_backward and origin not in _IN_A_STEP and op not in MEETINGS:
                timeout = signature.timeout or group.timeout
                gives_up_after = _gives_up_after(path, timeout, asynchronous, on_nccl)
        call = Collective(
            group.key,
            self._counts[lane],
            op,
            signature.shapes,
            signature.dtype,
            signature.reduce,
            peer,
            tag,
            enqueued=on_nccl,
            asynchronous=asynchronous,
            origin=origin or ("backward" if stages.in_backward else ""),
            where=where,
            guarded=guarded,
            position=position,
            gives_up_after=gives_up_after,
            subject=subject,
            route=self._routes.key_of(path) if in_script else 0,
            drawn=self.drawn,
        )
        self._log.write(call)
        self.unsent.append(call)
        thread = None if stages.in_backward else threading.get_ident()
        self.last, self.last_thread = call, thread
        if in_script and (stages.in_backward or not is_tracing()):
            self._note_exception(call)
            self._context.notify("before_collective", call, signature.tensors)
        return call

    def _note_exception(self, call: Collective) -> None:
        """`finally: dist.barrier()` turns a crash into a hang, and hides the traceback."""
        error = sys.exc_info()[1]
        if isinstance(error, Exception) and not hasattr(error, _REPORTED):
            with contextlib.suppress(AttributeError, TypeError):  # a frozen exception
                setattr(error, _REPORTED, True)  # a reference would keep its frames' tensors
            self._context.emit(Unwinding(describe_error(error), self._stages.position(error), call))


def _origin(caller: FrameType | None) -> tuple[str, FrameType | None]:
    """The library that issued a collective, and the torch.distributed function it called."""
    entry = None
    while caller is not None:
        origin = library_of(caller.f_code.co_filename)
        if origin is not None:
            name = entry.f_code.co_name if entry else ""
            return origin or (name if "object" in name else ""), entry
        if caller.f_code.co_filename.endswith("/distributed_c10d.py"):
            entry = caller
        caller = caller.f_back
    return "", entry


def _called_asynchronously(entry: FrameType | None) -> bool:
    """For the operators that do not say: send, recv, and all of them in older versions of torch."""
    if entry is None or entry.f_code.co_name in ("isend", "irecv", "batch_isend_irecv"):
        return True
    return "async_op" in entry.f_code.co_varnames and bool(entry.f_locals.get("async_op"))


@functools.lru_cache(maxsize=1024)
def _call_site(path: Path) -> tuple[Frame | None, bool]:
    """The user's innermost line, and whether an `if` on the rank leads to it."""
    if not path:
        return None, False
    return frame_at(*path[0][:3]), any(depends_on_rank(file, line) for file, line, *_ in path)


@functools.lru_cache(maxsize=1024)
def _gives_up_after(path: Path, timeout: float, asynchronous: bool, on_nccl: bool) -> float | None:
    # On NCCL a timeout normally ends the process, from the watchdog's thread.
    raises = not on_nccl or os.environ.get("TORCH_NCCL_BLOCKING_WAIT") == "1"
    expires = raises and timeout < SHORT_TIMEOUT
    if not path or not (expires or asynchronous):
        return None
    caught = caught_timeout([(file, line) for file, line, *_ in path], asynchronous)
    if caught and expires:
        return timeout
    if caught == "wait":
        return SHORT_TIMEOUT  # at the most: what `wait` will be given is not known
    return None
