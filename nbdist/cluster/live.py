"""A run whose nodes this process has started: moving its ranks, and asking them."""

import atexit
import contextlib
import functools
import signal
import threading
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import IO, Any, get_args

import msgspec

from nbdist.cluster import breakpoints, interrupts, planning
from nbdist.cluster.core import ClusterCore
from nbdist.cluster.frames import FrameReader
from nbdist.cluster.requests import Request
from nbdist.cluster.sessions.base import Listener
from nbdist.cluster.sessions.jobs import JobSession
from nbdist.cluster.sessions.local import OutputListener, Session
from nbdist.cluster.stage_names import check_stage
from nbdist.common.wording import ranks_that, sentence
from nbdist.diagnose.live import DISAGREEMENTS
from nbdist.errors import NbdistError
from nbdist.launching import LaunchOptions, LaunchSpec
from nbdist.launching.functions import cell_of, redefined
from nbdist.launching.jobs import whole_job
from nbdist.launching.resolution import with_options
from nbdist.protocol import commands as cmd
from nbdist.protocol.breakpoints import Line, LineMode
from nbdist.protocol.records import Stack
from nbdist.protocol.run_events import Entry, FramesRead, RecordingEnded
from nbdist.protocol.verdict import Verdict
from nbdist.recording.writing import Recorder

STACKS_DEADLINE = 1.0
RELEASE_DEADLINE = 30.0
LAST_READING_DEADLINE = 5.0  # for the GPU bars of a run that is stopped

_NO_COLLECTIVE = "This is only looked at, so it may not issue a collective."
SAME_TEXT = (
    "This is the %%dist_launch cell as it was when it was last run. If you have edited it, run the "
    "cell again, which is as fast."
)


class LiveCore(ClusterCore):
    _session: Session

    def __init__(
        self,
        spec: LaunchSpec,
        *,
        prewarm: bool = True,
        grace: float = 1.0,
        unattended: int | None = None,
    ) -> None:
        """With `unattended`, the training outlives a failure of nbdist and prints to that fd."""
        self._unattended = unattended
        self._prewarm = prewarm and spec.options.warm is not False
        self._grace = grace
        self._pause_id = 0
        self.recorder = Recorder(lambda: self.secrets, self.tell)
        self._frames = FrameReader(self, self._keep_frames)
        self._open_session(spec, [self.recorder.hear])

    def _open_session(self, spec: LaunchSpec, listeners: list[Listener]) -> None:
        self._session = _session_for(spec)(
            spec, listeners, prewarm=self._prewarm, unattended=self._unattended
        )
        self._closed = False
        self.recorder.start()
        atexit.register(self.stop)

    @property
    def pause_id(self) -> int:
        return self._pause_id

    def tell(self, notice: str, *, while_live: bool = False) -> None:
        self._session.tell(notice, while_live=while_live)

    def listen_to_output(self, listener: OutputListener) -> None:
        """Like `listen`, for what the ranks print, with nothing masked."""
        self._session.output_listeners.append(listener)

    # Moving

    def step(self, stage: str | None = None, *, wait: bool = True) -> None:
        check_stage(stage, self.spec, self.state)
        self._move(cmd.Goal(stage=stage, any_stage=stage is None), wait)

    def resume(self, *, wait: bool = True, until_step: int | None = None) -> None:
        planning.check_step(until_step)
        self._move(cmd.Goal(step=until_step), wait)

    def next(self, mode: LineMode = "over", *, wait: bool = True) -> None:
        if mode not in get_args(LineMode):
            raise NbdistError(f'mode must be "over", "into" or "out", not {mode!r}.')
        self._check_running()
        self._wait_until_started()
        with self.lock:
            planning.check_paused(self.state)
        self._move(cmd.Goal(line=mode), wait)

    def _move(self, goal: cmd.Goal, wait: bool) -> None:
        with self.lock:
            self._check_running()
            planning.check_movable(self.spec, self.state)
            self._session.move(planning.ranks_to_move(self.state, goal), goal)
            self._pause_id += 1
        if wait:
            self.wait()

    def wait(self, timeout: float | None = None) -> bool:
        session = self._session

        def settled() -> bool:
            state = session.state
            # One rank may fail before the order to move has even reached the others.
            overdue = any(
                state.now - state.ranks[r].phase_since > self._grace for r in state.failed_ranks
            )
            abrupt = overdue or any(node.failure for node in state.nodes.values())
            return bool(abrupt or not session.moving) and planning.is_settled(state, self._grace)

        with session.blocking():
            try:
                return session.wait(settled, timeout) or self.state.stopped
            except KeyboardInterrupt:
                self._pause_id += 1
                if self.state.abilities.can_pause:
                    interrupts.pause(session)
                raise

    def interrupt(self, *, wait: bool = True) -> None:
        self._check_running()
        if not wait:
            threading.Thread(
                target=self._interrupt_quietly, name="nbdist-pause", daemon=True
            ).start()
            return
        self._read_frames_if_broken()
        session, state = self._session, self.state
        self._pause_id += 1
        with session.blocking():
            if any(rank.cell is not None for rank in state.ranks):
                interrupts.interrupt_cells(session)
                return
            with self.lock:
                blocked_before = set(state.waiting)
                stuck = planning.is_settled(state, grace=float("inf"))
            if not stuck:
                interrupts.pause(session)
            if blocked_before & state.waiting or state.status == "hung":
                interrupts.free(session)

    def interrupt_cells(self) -> None:
        interrupts.interrupt_cells(self._session)

    def _interrupt_quietly(self) -> None:
        try:
            self.interrupt()
        except NbdistError as error:
            self._session.tell(str(error))

    def restart(
        self,
        stage: str | None = None,
        *,
        wait: bool = True,
        cold: bool = False,
        env: Mapping[str, str] | None = None,
        spec: LaunchSpec | None = None,
    ) -> None:
        same_text = spec is None and self.spec.program.kind == "cell"
        spec = spec or redefined(self.spec)
        check_stage(stage, spec, self.state)
        planning.check_ours(spec, "restart")
        with self.lock:
            self._session.breaks.rename_file(cell_of(self.spec), cell_of(spec))
        if env:
            spec = with_options(spec, LaunchOptions(env=dict(env)))
        if cold or spec.options.warm is False:
            spec = whole_job(spec)
        self._read_frames_if_broken()
        if not self._session.serves(spec):
            self.end()
        elif not self._closed:
            self._session.prepare_to_end()
        self._pause_id += 1
        if self._closed:
            breaks = self._session.breaks
            self._open_session(spec, self._session.listeners)
            with self.lock:
                self._session.breaks.take_over(breaks)
        elif cold:
            self._session.start(spec, warm=False)
        else:
            self._start_again(spec)
        if same_text:
            self._session.tell(SAME_TEXT)
        if stage is not None:
            self.step(stage, wait=wait)
        elif wait:
            self._wait_until_started()

    def fail_launcher(self, text: str) -> bool:
        """End failed ranks, and let their job go on. True if that has started more ranks."""
        self._read_frames_if_broken()
        return self._session.fail_launcher(text)

    def can_carry(self, spec: LaunchSpec) -> bool:
        return spec.remote is not None and not self._closed and self._session.serves(spec)

    def _start_again(self, spec: LaunchSpec) -> None:
        verdict = self.state.verdict
        if spec.options.warm is None and verdict is not None and verdict.cause in DISAGREEMENTS:
            why = "the ranks disagreed, and warm ranks share a hash seed that could hide the reason"
            self._session.start(spec, warm=False, notices=[f"Started cold, because {why}."])
        else:
            self._session.start(spec, warm=spec.options.warm is not False)

    def release(self) -> None:
        if not self._closed and not self._session.lost:
            self._read_frames_if_broken()
            self._session.prepare_to_end()
            self._session.release(RELEASE_DEADLINE)

    def stop(self) -> None:
        with self.lock:
            failed = self.state.status in ("failed", "hung")
        self.end(signal.SIGTERM if failed else None)

    def end(self, signal_number: int | None = None) -> None:
        with self.lock:
            closed, self._closed = self._closed, True
        if not closed:
            atexit.unregister(self.stop)
            self._pause_id += 1
            try:
                self._read_frames_if_broken()
                self._session.prepare_to_end(signal_number)
                if (
                    self.spec.device == "cuda"
                    and self.state.abilities.owns_ranks
                    and not self._session.lost
                ):
                    self._session.release(LAST_READING_DEADLINE)
            finally:
                self._session.close()
                self.recorder.conclude(self._ending())
                self.recorder.stop()

    def give_up(self, problem: str | None) -> None:
        self._session.give_up(problem)

    def wait_if_abandoned(self) -> int | None:
        """The training's exit status, if that has gone on without nbdist."""
        if not self._session.abandoned:
            return None
        with contextlib.suppress(Exception):  # what has failed once may do so again
            self.recorder.conclude(self._ending())
        return self._session.wait_for_training()

    # Recording

    def record_to(self, file: Path | None) -> None:
        """From the start of this run. An earlier file is finished."""
        if self.recorder.file is not None:
            self._read_frames_if_broken()
            self.recorder.conclude(self._ending())
            self.recorder.close_file()
            self.unlisten(self._frames.hear)
        if file is not None:
            self.recorder.write_to(file)
            self.listen(self._frames.hear)

    def conclude(self, verdict: Verdict) -> None:
        """With a verdict from outside. The recording is whole even if we are killed next."""
        self._session.conclude(verdict)
        if self.recorder.file is not None:
            self.recorder.conclude(self._ending())
            self._frames.read()
            self.recorder.flush()

    def write_recording(self, file: IO[bytes]) -> None:
        self._frames.read()
        self.recorder.save(file, self._ending())

    def _keep_frames(self, rank: int, frames: FramesRead) -> None:
        self._session.record(frames, node=self.state.ranks[rank].node, rank=rank)

    def _read_frames_if_broken(self) -> None:
        if self.recorder.file is not None and self.state.status in ("failed", "hung"):
            self._frames.read()

    def _ending(self) -> Entry:
        return Entry(self.state.now, 0, None, RecordingEnded(self.secrets.mask_all(self.why())))

    # Breakpoints

    def break_at(
        self, where: str, condition: str | None = None, ranks: Iterable[int] | None = None
    ) -> int:
        if self.spec.program.kind == "idle":
            raise NbdistError("These ranks have no script to stop in; run cells with %%dist.")
        condition = breakpoints.read_condition(condition)
        point = breakpoints.read_place(where, self.locate)
        with self.lock:
            chosen = breakpoints.read_ranks(ranks, self.state)
            point = msgspec.structs.replace(point, condition=condition, ranks=chosen)
            return self._session.breaks.add(point)

    def clear_breaks(self, number: int | None = None) -> None:
        with self.lock:
            self._session.breaks.remove(number)

    def locate(self, name: str, line: int) -> Line:
        """A rank knows best: it may have other folders, another Python or another machine."""
        if self.state.abilities.owns_ranks and not self._session.gathering:
            self._wait_until_started()
        found = self.ask_any("locate_line", Line, name=name, line=line)
        return found or breakpoints.locate_here(self.spec, name, line)

    # Asking

    def peek(
        self, question: str, ranks: Iterable[int], timeout: float, **arguments: Any
    ) -> Request:
        with self.lock:
            stalled = planning.is_stalled(self.state)
            request = self._session.request(
                ranks, lambda id: cmd.Ask(id, question, arguments, _NO_COLLECTIVE, stalled)
            )
        self._session.wait(lambda: not request.pending, timeout)
        return request

    def stacks(self) -> dict[int, list[Stack]]:
        session = self._session
        if self.state.ranks and not session.gathering:  # or they may take many minutes to come
            self._wait_until_started()
        ranks = self.state.ranks
        asked = session.request(range(len(ranks)), lambda id: cmd.Ask(id, "stacks"))
        session.wait(lambda: not asked.pending, STACKS_DEADLINE)
        dumped = session.dump_stacks(list(asked.pending))  # their GIL is held
        session.wait(lambda: not dumped.pending, 5 * STACKS_DEADLINE)
        with self.lock:
            stacks = {rank.rank: list(rank.last_stacks) for rank in ranks}
            for rank, reply in (*dumped.replies.items(), *asked.replies.items()):
                if reply.value:
                    stacks[rank] = msgspec.convert(reply.value, list[Stack])
        return stacks

    def request(
        self,
        question: str,
        arguments: dict[str, Any],
        ranks: Iterable[int] | None,
        progress: Callable[[Request], None] | None = None,
    ) -> Request:
        self._check_running()
        self._wait_until_started()
        session, state = self._session, self.state
        if state.job is not None and not state.ranks:
            raise NbdistError(f"There is no rank to run on. {self.why().summary}")
        chosen = planning.check_ranks(ranks, state)
        if session.gathering:
            raise NbdistError(f"The ranks have not started. {self.why().summary}")
        with self.lock:
            gone = [rank for rank in chosen if not state.ranks[rank].alive]
            if gone and (ranks is not None or gone == chosen):
                raise NbdistError(f"{sentence(ranks_that(gone, 'is', 'are'))} gone; see %dist_why.")
            planning.check_no_cell(state, chosen)
            planning.check_not_silent(state, chosen)
            make = functools.partial(
                cmd.Ask,
                question=question,
                arguments=arguments,
                refusal=planning.collective_refusal(state),
                stalled=planning.is_stalled(state),
            )
            request = session.request(chosen, make)

        def over() -> bool:
            return not request.pending or planning.cell_is_stuck(state, request.pending)

        with session.blocking():
            try:
                while not session.wait(over, 0.3) and not state.stopped:
                    if progress is not None:
                        with self.lock:
                            progress(request)
            except KeyboardInterrupt:
                interrupts.interrupt_cells(session)
                raise
            interrupts.clear_stale_calls(session)
        return request

    def _wait_until_started(self) -> None:
        session = self._session

        def started() -> bool:
            state = session.state
            if state.status in ("failed", "hung"):
                return True
            if state.job_goes_on and not state.ranks:
                return False
            return all(rank.phase != "starting" for rank in state.ranks)

        with session.blocking():
            session.wait(started)

    def _check_running(self) -> None:
        if self.state.stopped:
            raise NbdistError("The ranks have been stopped; %dist_restart starts them again.")


def _session_for(spec: LaunchSpec) -> type[Session]:
    if spec.remote is None:
        return JobSession
    # Late, so that a launch on one machine loads nothing that could listen to the network.
    from nbdist.cluster.sessions.attached import AttachedSession
    from nbdist.cluster.sessions.remote import RemoteSession

    if spec.attached:
        return AttachedSession
    return RemoteSession
