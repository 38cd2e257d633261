"""Decides whether a rank stops at a breakpoint."""

import functools
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from types import FrameType
from typing import Any

import msgspec

from nbdist.errors import NbdistError
from nbdist.machine.source_lines import find_file, locate
from nbdist.protocol import events as ev
from nbdist.protocol.breakpoints import Breakpoint, Hit, Kind, Line
from nbdist.protocol.records import Frame
from nbdist.protocol.user_code import is_plumbing
from nbdist.rank.breaks.compiled import CompiledLines
from nbdist.rank.breaks.conditions import Conditions
from nbdist.rank.breaks.evaluations import EvaluationWatch
from nbdist.rank.breaks.lines import LineWatch
from nbdist.rank.breaks.peers import Peers
from nbdist.rank.breaks.spikes import SpikeWatch
from nbdist.rank.core.dynamo import uncompiled
from nbdist.rank.core.hooks import order
from nbdist.rank.core.observer import Observer
from nbdist.rank.core.patching import wrap
from nbdist.rank.introspect.frames import user_frame

EARLY_STEPS, REVIEW_INTERVAL = 100, 20  # with `suspect`, the steps after which a rank waits

_OUR_OWN_WORK = ("notify", "emit", "facts_of", "_evaluate")


class Breakpoints(Observer):
    """Every rank watches every breakpoint, also another's, so as to stop at the same place."""

    def install(self) -> None:
        runtime = self.runtime
        self._ordered: tuple[Breakpoint, ...] = ()
        self._armed: tuple[Breakpoint, ...] = ()
        self._of_kind: dict[Kind, list[Breakpoint]] = {}
        self._at_line: dict[Line, list[Breakpoint]] = {}
        self._finding: tuple[str, int] | None = None  # with the step from which it counts
        self._spike: Hit | None = None
        self._left: tuple[FrameType | None, Frame | None] = (None, None)  # the latest pause
        self._reviewed = 0  # how many of our events the kernel is known to have judged
        self._saved_at: int | None = None  # the step
        self._patched = self._setting_mode = False
        self._conditions, self._peers = Conditions(runtime), Peers(runtime)
        self._compiled = CompiledLines(runtime)
        self._lines = LineWatch(self._reached_line, self._stepped, self._tell)
        self._spikes = SpikeWatch(runtime)
        self._evaluations = EvaluationWatch(runtime, lambda: self._reached("eval"))
        runtime.prepare_code = self._lines.prepare

    # The kernel's orders

    @order
    def set_breakpoints(self, breakpoints: list[Any]) -> None:
        ordered = msgspec.convert(breakpoints, tuple[Breakpoint, ...])
        if ordered != self._ordered:
            self._ordered = ordered
            self.runtime.pauses.nudge()

    @order
    def halt(self, hit: Any) -> None:
        """Another rank has stopped."""
        theirs, rank = msgspec.convert(hit, Hit), self.runtime.plan.rank
        self._finding = None  # the ranks stop for it only once
        is_own = any(p.number == theirs.number and p.applies_to(rank) for p in self._ordered)
        self._peers.halt(theirs, is_own=is_own)

    @order
    def suspect(self, summary: str, step: int) -> None:
        self._finding = summary, step

    @order
    def release(self) -> None:
        self._peers.release()

    # Arming

    def start(self) -> None:
        self._pid = os.getpid()

    def code_loaded(self) -> None:
        if self._armed:
            self._arm()

    def stopping(self) -> None:
        place = self.runtime.pauses.place
        self._left = (place.frame, place.where) if place else (None, None)
        self._finding = None
        self._peers.forget_halt()
        self._lines.end_step()
        self._lines.untrace()

    def resumed(self) -> None:
        frame, where = self._left
        self._left = None, where
        if mode := self.runtime.pauses.goal.line:
            self._lines.begin_step(mode, frame)
        self.free_to_trace()

    def free_to_trace(self) -> None:
        if not self.runtime.connected:
            self._ordered = ()
        if self._ordered != self._armed:
            self._arm()
        if self.runtime.pauses.goal.line is None:
            self._lines.end_step()
        self._lines.follow(sys._getframe(1))

    def _arm(self) -> None:
        self._armed = self._ordered
        of_kind, at_line, lines = defaultdict(list), defaultdict(list), defaultdict(set)
        for point in self._armed:
            of_kind[point.kind].append(point)
            if place := self._place_of(point):
                at_line[place].append(point)
                lines[place.file].add(place.line)
        if "spike" not in of_kind:
            self._spikes.forget_step()
        elif "spike" not in self._of_kind:
            self._spikes.begin()
        self._of_kind, self._at_line = dict(of_kind), dict(at_line)
        self._lines.watch({file: frozenset(numbers) for file, numbers in lines.items()})
        self._compiled.watch(self._at_line)
        calls = self.runtime.module_calls
        for kind, listener in (("eval", self._evaluations), ("spike", self._spikes)):
            if kind in of_kind:
                calls.listen(listener.forward)
            else:
                calls.stop(listener.forward)
        if not self._patched and ("eval" in of_kind or "spike" in of_kind):
            self._patched = True
            self.runtime.imports.when_imported("torch", self._patch, "Breakpoints")

    def _patch(self, torch: Any) -> None:
        wrap(torch.nn.Module, "train", self._set_mode)
        wrap(torch.amp.GradScaler, "update", self._update_scale)

    def _place_of(self, point: Breakpoint) -> Line | None:
        """The file may have been edited since the breakpoint was set."""
        if point.line is None:
            return None
        folder = os.path.dirname(self.runtime.plan.program.target)  # noqa: PTH120
        try:
            return locate(find_file(point.line.file, [folder]), point.line.line)
        except NbdistError as error:
            self._tell(f"Breakpoint {point.number} ({point.where}) is not in force. {error}")
            return None

    def _tell(self, text: str) -> None:
        self.runtime.emit(ev.Notice(text))

    # Places

    def _reached_line(self, frame: FrameType, file: str, line: int) -> None:
        points = self._at_line.get(Line(file, line), [])
        if self.runtime.observing and not _is_our_own_work(frame):
            self._pass(points, frame, line)
        elif points and os.getpid() != self._pid:
            _say_passed_in_worker(points[0])

    def _stepped(self, frame: FrameType, line: int) -> None:
        if self.runtime.in_script and not _is_our_own_work(frame):
            self.runtime.pauses.pause("line", frame, line=line, origin=self._left[1])

    @uncompiled
    def _reached(self, kind: Kind) -> None:
        self._pass(self._of_kind.get(kind, []), user_frame(sys._getframe()))

    def before_save(self, whole: bool) -> None:
        """Of a checkpoint's parts, only the first after each step counts."""
        if "save" in self._of_kind:
            earlier, self._saved_at = self._saved_at, self.runtime.stages.step
            if whole or earlier != self._saved_at:
                self._reached("save")

    def _set_mode(self, call: Callable[..., Any], /, module: Any, mode: bool = True) -> Any:
        if self._setting_mode or "eval" not in self._of_kind or not self.runtime.observing:
            return call(module, mode)
        self._setting_mode = True
        try:
            result = call(module, mode)
            self._evaluations.set_mode(module, mode)
        finally:
            self._setting_mode = False
        return result

    def _update_scale(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._spikes.forget_step()  # the scaler may have skipped it
        return call(*args, **kwargs)

    def before_backward(self, tensors: Any) -> None:
        """No peer can finish its backward without ours, so all hear of a spike in time."""
        self._evaluations.under_way = False
        if points := self._of_kind.get("spike"):
            detail = self._spikes.read(tensors)
            if detail and (hit := self._hit(points, user_frame(sys._getframe()), detail)):
                self._spike = msgspec.structs.replace(hit, passes=hit.passes + 1)
                self._peers.await_kernel(self._spike)

    def after_backward(self) -> None:
        if points := self._of_kind.get("spike"):
            hit, self._spike = self._spike, None
            if hit is None:
                self._spikes.await_gradients()
            self._peers.count(points)
            if hit or self._peers.has_caught_up():
                self._pause_for_spike(hit)

    def before_step(self, optimizer: Any) -> None:
        """For a script that averages its gradients itself, after backward."""
        if "spike" in self._of_kind:
            self._spikes.await_gradients()
            if self._peers.has_caught_up():
                self._pause_for_spike(None)

    def _pause_for_spike(self, hit: Hit | None) -> None:
        self.runtime.stages.objects.inputs = self._spikes.inputs
        self._pause(hit, user_frame(sys._getframe()))

    def after_step(self, optimizer: Any) -> None:
        """The pause comes when the step has been counted everywhere."""
        if not self._armed:
            return
        step, frame = self.runtime.stages.step, user_frame(sys._getframe())
        self._spikes.end_step()
        steps = [point for point in self._of_kind.get("step", ()) if point.step in (None, step)]
        suspects = self._of_kind.get("suspect", [])
        self._peers.count(steps + suspects)
        hit = self._hit(steps, frame)
        if suspects and hit is None and (summary := self._take_finding()):
            hit = self._hit(suspects, frame, summary)
        if hit is None:
            self._await_chosen_ranks(steps, frame)
        if hit is not None:
            self.runtime.pauses.pause_soon("breakpoint", hit)
        elif self._peers.has_caught_up():
            self.runtime.pauses.pause_soon("peer")

    def _take_finding(self) -> str | None:
        """The verdict comes by itself too, but quick steps would run far ahead of it."""
        step = self.runtime.stages.step
        is_due = step <= EARLY_STEPS or step % REVIEW_INTERVAL == 0
        if is_due or self._reviewed != self.runtime.emitted:
            self._peers.await_kernel(None)
            self._reviewed = self.runtime.emitted
        finding = self._finding
        if finding is None or step < finding[1]:
            return None
        self._finding = None
        return finding[0]

    # Stopping

    def _pass(
        self, points: list[Breakpoint], frame: FrameType | None, line: int | None = None
    ) -> None:
        self._peers.count(points)
        hit = self._hit(points, frame)
        if hit is None:
            self._await_chosen_ranks(points, frame)
        if hit or self._peers.has_caught_up():
            self._pause(hit, frame, line)

    def _await_chosen_ranks(self, points: list[Breakpoint], frame: FrameType | None) -> None:
        for point in points:
            is_anothers = not point.applies_to(self.runtime.plan.rank)
            if is_anothers and self._conditions.holds(point, frame):
                self._peers.await_halt(point)

    def _hit(self, points: list[Breakpoint], frame: FrameType | None, why: str = "") -> Hit | None:
        for point in points:
            if point.applies_to(self.runtime.plan.rank):
                met, problem = self._conditions.check(point, frame)
                if met:
                    step, passes = self._peers.moment(point.number)
                    return Hit(point.number, point.where, step, passes, problem or why)
        return None

    def _pause(self, hit: Hit | None, frame: FrameType | None, line: int | None = None) -> None:
        self.runtime.pauses.pause("breakpoint" if hit else "peer", frame, line=line, hit=hit)


@functools.cache
def _say_passed_in_worker(point: Breakpoint) -> None:
    """Once, and in its output, since it has no line to the kernel."""
    print(
        f"nbdist: breakpoint {point.number} ({point.where}) was passed in a worker process, which "
        "cannot stop. To stop there, give the DataLoader num_workers=0.",
        file=sys.stderr,
    )


def _is_our_own_work(frame: FrameType | None) -> bool:
    """A library's line may also run for one of nbdist's checks, or for a condition."""
    if threading.current_thread().name.startswith("nbdist-"):
        return True
    while frame is not None:
        if frame.f_code.co_name in _OUR_OWN_WORK and is_plumbing(frame.f_code.co_filename):
            return True
        frame = frame.f_back
    return False
