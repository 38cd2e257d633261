"""Moving a run's ranks, and asking them."""

import atexit
import functools
import signal
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, get_args

import msgspec

from nbdist.cluster import breakpoints, interrupts, planning
from nbdist.cluster.lock import StateLock
from nbdist.cluster.requests import Request
from nbdist.cluster.sessions.jobs import JobSession
from nbdist.cluster.sessions.local import Listener, OutputListener, Session
from nbdist.cluster.stage_names import check_stage
from nbdist.common.grouping import group_by_value
from nbdist.common.secrets import Secrets
from nbdist.common.wording import name_ranks, ranks_that, sentence
from nbdist.diagnose.live import DISAGREEMENTS, verdict_so_far
from nbdist.errors import NbdistError, RankError
from nbdist.launching import LaunchOptions, LaunchSpec
from nbdist.launching.functions import cell_of, dumps, redefined
from nbdist.launching.jobs import whole_job
from nbdist.launching.resolution import with_options
from nbdist.protocol import commands as cmd
from nbdist.protocol.breakpoints import Line, LineMode
from nbdist.protocol.records import Stack
from nbdist.protocol.values import unpack
from nbdist.protocol.verdict import Verdict
from nbdist.state import RunState

Answer = TypeVar("Answer")

STACKS_DEADLINE = 1.0
PEEK_DEADLINE = 15.0
RELEASE_DEADLINE = 30.0
LAST_READING_DEADLINE = 5.0  # for the GPU bars of a run that is stopped

_NO_COLLECTIVE = "This is only looked at, so it may not issue a collective."
SAME_TEXT = (
    "This is the %%dist_launch cell as it was when it was last run. If you have edited it, run the "
    "cell again, which is as fast."
)


class ClusterCore:
    """What nbdist itself works with. Users get a `Cluster`, which describes the shared calls."""

    def __init__(self, spec: LaunchSpec, *, prewarm: bool = True, grace: float = 1.0) -> None:
        self._prewarm = prewarm and spec.options.warm is not False
        self._session = _open_session(spec, prewarm=self._prewarm)
        self._grace = grace
        self._closed = False
        self.pause_id = 0  # changes whenever the ranks are moved
        atexit.register(self.stop)

    def __enter__(self) -> "ClusterCore":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def spec(self) -> LaunchSpec:
        return self._session.spec

    @property
    def state(self) -> RunState:
        return self._session.state

    @property
    def lock(self) -> StateLock:
        """Hold it while reading `state` of ranks that may be running."""
        return self._session.lock

    @property
    def waiting(self) -> bool:
        """Whether a call on the kernel's main thread is waiting for the ranks."""
        return self._session.blocks_kernel

    def listen(self, listener: Listener) -> None:
        """Call `listener` with every change of the run, on another thread and under the lock."""
        self._session.listeners.append(listener)

    def listen_to_output(self, listener: OutputListener) -> None:
        """Like `listen`, for what the ranks print, with nothing masked."""
        self._session.output_listeners.append(listener)

    @property
    def secrets(self) -> Secrets:
        return self._session.masker.secrets

    def unlisten(self, listener: Listener) -> None:
        with self.lock:
            self._session.listeners.remove(listener)

    # Moving

    def step(self, stage: str | None = None, *, wait: bool = True) -> None:
        check_stage(stage, self.spec, self.state)
        self._move(cmd.Goal(stage=stage, any_stage=stage is None), wait)

    def resume(self, *, wait: bool = True, until_step: int | None = None) -> None:
        if until_step is not None and type(until_step) is not int:
            raise NbdistError(f"until_step must be an int, not {until_step!r}.")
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
            self.pause_id += 1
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
                self.pause_id += 1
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
        session, state = self._session, self.state
        self.pause_id += 1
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
        """With `spec`, these nodes carry another launch, if they can."""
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
        if not self._session.serves(spec):
            self.end()
        elif not self._closed:
            self._session.prepare_to_end()
        self.pause_id += 1
        if self._closed:
            listeners, breaks = self._session.listeners, self._session.breaks
            self._session, self._closed = _open_session(spec, prewarm=self._prewarm), False
            self._session.listeners = listeners
            with self.lock:
                self._session.breaks.take_over(breaks)
            atexit.register(self.stop)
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
        return self._session.fail_launcher(text)

    def can_carry(self, spec: LaunchSpec) -> bool:
        """Whether nodes on other machines have joined that a restart as `spec` would keep."""
        return spec.remote is not None and not self._closed and self._session.serves(spec)

    def _start_again(self, spec: LaunchSpec) -> None:
        verdict = self.state.verdict
        if spec.options.warm is None and verdict is not None and verdict.cause in DISAGREEMENTS:
            why = "the ranks disagreed, and warm ranks share a hash seed that could hide the reason"
            self._session.start(spec, warm=False, notices=[f"Started cold, because {why}."])
        else:
            self._session.start(spec, warm=spec.options.warm is not False)

    def release(self) -> None:
        """End the ranks and wait until their memory is free. A restart is still warm."""
        if not self._closed and not self._session.lost:
            self._session.prepare_to_end()
            self._session.release(RELEASE_DEADLINE)

    def stop(self) -> None:
        """A job that has failed ends as under its launcher: with SIGTERM, and time to handle it."""
        with self.lock:
            failed = self.state.status in ("failed", "hung")
        self.end(signal.SIGTERM if failed else None)

    def end(self, signal_number: int | None = None) -> None:
        """Without a signal, the ranks are killed as soon as none is in the middle of a write."""
        with self.lock:
            closed, self._closed = self._closed, True
        if not closed:
            atexit.unregister(self.stop)
            self.pause_id += 1
            try:
                self._session.prepare_to_end(signal_number)
                if (
                    self.spec.device == "cuda"
                    and self.state.abilities.owns_ranks
                    and not self._session.lost
                ):
                    self._session.release(LAST_READING_DEADLINE)
            finally:
                self._session.close()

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
        """Ask without being noticed as a cell. Ranks that take longer are left out."""
        with self.lock:
            stalled = planning.is_stalled(self.state)
            request = self._session.request(
                ranks, lambda id: cmd.Ask(id, question, arguments, _NO_COLLECTIVE, stalled)
            )
        self._session.wait(lambda: not request.pending, timeout)
        return request

    def ask_any(self, question: str, kind: type[Answer], **arguments: Any) -> Answer | None:
        """What one rank says, by choice a paused one. None if no rank can answer."""
        with self.lock:
            awake = [r for r in self.state.ranks if r.alive and not (r.silent or r.suspended)]
            first = sorted(awake, key=lambda rank: rank.busy)[:1]
        request = self.peek(question, [rank.rank for rank in first], PEEK_DEADLINE, **arguments)
        for reply in request.replies.values():
            if reply.error is not None:
                raise NbdistError(reply.error.message)
            if reply.answered:
                return msgspec.convert(reply.value, kind)
        return None

    def why(self) -> Verdict:
        with self.lock:
            return verdict_so_far(self.state)

    def execute(
        self,
        code: str,
        ranks: Iterable[int] | None = None,
        *,
        progress: Callable[[Request], None] | None = None,
        up: int = 0,
    ) -> Request:
        """Run statements in each rank's paused frame. What they print and raise is in `replies`."""
        return self.request("cell", {"code": code, "up": up}, ranks, progress)

    def eval(self, expression: str, ranks: Iterable[int] | None = None) -> list[Any]:
        values = self.ask("evaluate", Any, ranks, code=expression)
        return [unpack(value) for value in values.values()]

    def push(self, ranks: Iterable[int] | None = None, /, **variables: Any) -> None:
        self.ask("assign", type(None), ranks, pickled=dumps(variables, variables))

    def ask(
        self,
        question: str,
        kind: type[Answer],
        ranks: Iterable[int] | None = None,
        **arguments: Any,
    ) -> dict[int, Answer]:
        """Call a rank-side `question`. Raises `RankError` unless every rank answers it."""
        request = self.request(
            question, msgspec.to_builtins(arguments, builtin_types=[bytes]), ranks
        )
        if problem := self.problem_with(request):
            raise RankError(problem)
        if question == "evaluate":
            for caveat in request.caveats:
                warnings.warn(caveat, RuntimeWarning, stacklevel=4)  # the caller of Cluster.eval
        replies = sorted(request.replies.items())
        return {rank: msgspec.convert(reply.value, kind) for rank, reply in replies}

    def problem_with(self, request: Request) -> str | None:
        """In one line, why a request did not end well."""
        with self.lock:
            errors = {rank: f"{e.type}: {e.message}" for rank, e in request.errors.items()}
            silent = [rank for rank, reply in request.replies.items() if not reply.answered]
            if errors:
                return "; ".join(
                    f"{name_ranks(r)}: {text}" for text, r in group_by_value(errors).items()
                )
            if silent and self.state.status in ("hung", "failed"):
                return self.why().summary
            if not silent:
                return None
            return f"{sentence(name_ranks(silent))} did not answer."

    def first_notices(self, timeout: float | None = None) -> list[str] | None:
        """What the nodes said before they started the ranks. None if that takes longer."""

        def spawned(state: RunState) -> bool:
            if state.status != "starting":
                return True
            if state.job is not None and not state.ranks:
                return bool(state.notices)
            return all(rank.pid for rank in state.ranks)

        with self.lock:
            if self.wait_for(spawned, timeout) or self.state.stopped:
                return list(self.state.notices)
        return None

    def wait_for(
        self, condition: Callable[[RunState], object], timeout: float | None = None
    ) -> bool:
        """Wait until `condition(state)` holds. False after a timeout or a stop."""
        return self._session.wait(lambda: condition(self.state), timeout)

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
            stacks = {rank.rank: list(rank.exit.stacks if rank.exit else ()) for rank in ranks}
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
        """Put a question, and wait until it is answered or the ranks in it are stuck."""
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


def _open_session(spec: LaunchSpec, *, prewarm: bool) -> Session:
    if spec.remote is None:
        return JobSession(spec, prewarm=prewarm)
    # Late, so that a launch on one machine loads nothing that could listen to the network.
    from nbdist.cluster.sessions.attached import AttachedSession
    from nbdist.cluster.sessions.remote import RemoteSession

    if spec.attached:
        return AttachedSession(spec, prewarm=prewarm)
    return RemoteSession(spec, prewarm=prewarm)
