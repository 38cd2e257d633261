"""Tells the kernel where the rank is, and whether it stands still."""

import sys
import threading
import time
from types import FrameType

from nbdist.protocol.events import SILENT_AFTER, STEADY_AFTER, RankStatus
from nbdist.protocol.records import MEETINGS, Collective
from nbdist.rank.core.collectives import UNSENT, Collectives
from nbdist.rank.core.context import Context
from nbdist.rank.core.groups import Groups
from nbdist.rank.core.stages import Stages
from nbdist.rank.introspect.frames import describe, other_threads_frames, outwards, user_frame
from nbdist.rank.introspect.waits import is_wait

IDLE_CPU = 0.002  # seconds of a thread's own CPU time between two beats
CALLS_PER_BEAT = 4096  # of all ranks together; the kernel has to read each
STEADY_INTERVAL = 1.0  # seconds between the reports of a rank that trains on and on

_WAITS_FOR_PEERS = ("/torch/distributed/", "/torch/nn/parallel/", "/torch/autograd/", "/_ops.py")
_WAITS_FOR_THREADS = ("/threading.py", "/selectors.py", "/queue.py", "/ray/_private/worker.py")


class StatusReporter:
    def __init__(
        self, context: Context, stages: Stages, collectives: Collectives, groups: Groups
    ) -> None:
        self._context, self._stages = context, stages
        self._collectives, self._groups = collectives, groups
        self._lock = threading.RLock()
        self._sent: RankStatus | None = None
        self._spot: tuple[object, ...] = ()
        self._cpu = self._sent_at = self._beat_at = 0.0
        self._last_call: Collective | None = None

    @property
    def interval(self) -> float:
        """Many ranks beat more slowly, to spare the kernel."""
        return min(1.0, max(0.2, self._context.plan.world_size / 400))

    def heartbeat(self) -> None:
        """Show the node that Python can still run here."""
        self._collectives.heartbeat()

    def beat(self) -> None:
        with self._lock:
            if time.monotonic() > self._beat_at + SILENT_AFTER / 2:
                self._sent = None  # the node may have answered for this rank meanwhile
            self._beat_at = time.monotonic()
            self._context.notify("beating")
            if not self._can_wait():
                self._send(blocked=self._blocked())

    def _can_wait(self) -> bool:
        """Each report wakes the node and the kernel, which may have no core to spare."""
        calls = self._collectives
        flowing, self._last_call = calls.last is not self._last_call, calls.last
        steady = self._sent and self._sent.step > STEADY_AFTER and not self._sent.blocked
        recent = time.monotonic() < self._sent_at + STEADY_INTERVAL
        return bool(flowing and steady and recent and len(calls.unsent) < UNSENT // 4)

    def flush(self) -> None:
        """Send what is new now, so that the event that follows is judged on whole records."""
        with self._lock:
            if threading.current_thread().name.startswith("nbdist-"):  # the script has not moved
                self._send(blocked=self._sent is not None and self._sent.blocked)
            else:
                self._spot = ()
                self._send(blocked=False)

    def await_beat(self) -> None:
        """While a beat looks at the script's frames, their tensors cannot be freed."""
        with self._lock:
            pass

    def _send(self, blocked: bool) -> None:
        context, unsent = self._context, self._collectives.unsent
        context.notify("reporting")
        calls = tuple(unsent.popleft() for _ in range(len(unsent)))
        if calls and not calls[-1].enqueued:  # on NCCL, the GPU may be stuck in the oldest
            calls = thinned(calls, UNSENT)
        calls = thinned(calls, max(4, CALLS_PER_BEAT // context.plan.world_size))
        blocked = blocked and not calls
        unfinished = None
        if blocked:
            unfinished = context.device.queue.unfinished()
        failed = unfinished is not None and self._groups.any_has_failed()
        where = describe(user_frame(sys._current_frames().get(_main_ident())) or _worker_frame())
        step, drawn = self._stages.step, self._collectives.drawn
        report = RankStatus(
            where, step, context.memory(), calls, blocked, unfinished, failed, drawn
        )
        if report != self._sent:
            self._sent, self._sent_at = report, time.monotonic()
            context.link.send(report)

    def _blocked(self) -> bool:
        collectives, frames = self._collectives, other_threads_frames()
        last, main = collectives.last, _main_ident()
        if collectives.last_thread in frames:
            thread = collectives.last_thread
        else:
            thread = main
        top = _top(frames.get(thread))
        if last is None:
            return False
        spot, cpu = (id(top), top and top.f_lasti, id(last)), _cpu_time(thread)
        still, idle = spot == self._spot, cpu - self._cpu < IDLE_CPU
        self._spot, self._cpu = spot, cpu
        if thread != main and not _only_waits_for_threads(_top(frames.get(main))):
            return False
        if not still:
            return False
        # After an NCCL call Python runs on, then spins in whichever line needs the result.
        queue = self._context.device.queue
        if queue.holds_up_script() or (not idle and queue.busy()):
            return True
        spins = last.enqueued or last.op in MEETINGS  # NCCL does, also while it connects
        return _may_wait_for_peers(frames.get(thread)) and (idle or spins)


def thinned(calls: tuple[Collective, ...], room: int) -> tuple[Collective, ...]:
    """Only the latest calls, and the last of each group and peer for its count."""
    if len(calls) <= room:
        return calls
    last = {(call.group, call.op, call.peer, call.tag): call for call in calls[:-room]}
    later = {(call.group, call.op, call.peer, call.tag) for call in calls[-room:]}
    kept = {id(call) for kind, call in last.items() if kind not in later}
    return (*(call for call in calls[:-room] if id(call) in kept), *calls[-room:])


def _main_ident() -> int:
    return threading.main_thread().ident or 0


def _worker_frame() -> FrameType | None:
    """In a Ray actor, the user's code may run on any thread but the main one."""
    return next(filter(None, map(user_frame, sys._current_frames().values())), None)


def _top(frame: FrameType | None) -> FrameType | None:
    return next(outwards(frame), None)


def _may_wait_for_peers(frame: FrameType | None) -> bool:
    if is_wait(frame):
        return True
    top = _top(frame)
    return top is not None and any(part in top.f_code.co_filename for part in _WAITS_FOR_PEERS)


def _only_waits_for_threads(frame: FrameType | None) -> bool:
    return frame is None or frame.f_code.co_filename.endswith(_WAITS_FOR_THREADS)


def _cpu_time(thread: int) -> float:
    # Asking about a thread that has just ended is undefined, so only the main one is asked about.
    if thread != _main_ident() or not hasattr(time, "pthread_getcpuclockid"):
        return 0.0
    return time.clock_gettime(time.pthread_getcpuclockid(thread))
