"""The live side of a cluster: its nodes, the run that they carry, and waiting for it."""

import contextlib
import functools
import os
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Iterable

import msgspec
import psutil

from nbdist.cluster.preflight import check_beside
from nbdist.cluster.requests import OpenRequests, Request
from nbdist.cluster.sessions.base import BaseSession, Listener
from nbdist.cluster.sessions.breaks import Breaks
from nbdist.cluster.sessions.reviews import DECISIVE, Reviews
from nbdist.cluster.transport.hub import Arrival, Hub
from nbdist.common.log import describe_bug
from nbdist.launching import LaunchSpec, plan_ranks, shared_environment
from nbdist.launching.engines.base import Engine
from nbdist.launching.engines.local import LocalEngine
from nbdist.launching.sharing import sharing_notices
from nbdist.machine.outlasting import wait_as_launcher
from nbdist.machine.processes import with_kernel_named
from nbdist.protocol import commands as cmd
from nbdist.protocol import events as ev
from nbdist.protocol import run_events as run
from nbdist.protocol.run_events import Entry, NodeEnded
from nbdist.protocol.verdict import Verdict
from nbdist.state import new_state

NODE_SILENCE = 10.0  # a node that waits for its ranks still sends a sample every second

# The answers to these stay out of the state. A value goes to the user's own code as it is, and
# the Source pane masks a file in a way that keeps its code and its lines.
_UNMASKED = ("evaluate", "listing")

OutputListener = Callable[[int | None, ev.Output], None]  # None is the job


class Session(BaseSession):
    """Everything here is guarded by `lock`, which the hub's thread takes for each batch."""

    def __init__(
        self, spec: LaunchSpec, listeners: list[Listener], *, prewarm: bool, unattended: int | None
    ) -> None:
        """`unattended` is the descriptor for the output of ranks that outlive a failure of ours."""
        super().__init__(listeners)
        self._unattended = unattended
        self.abandoned = False  # such ranks are on their own now
        self.output_listeners: list[OutputListener] = []  # they get it as it was printed
        self.breaks = Breaks(self)
        self.lost = False  # the nodes are gone for good
        self.cleared = False
        self._prewarm = prewarm
        self._run = 0
        self._joined = False
        self._requests = OpenRequests()
        self._goal: cmd.Goal | None = None
        self._held: list[cmd.NodeCommand] = []  # until the node has joined
        self._hub, self._engine = self._connect(spec)
        self.start(spec, warm=bool(spec.options.warm))
        self._hub.start()

    def _connect(self, spec: LaunchSpec) -> tuple[Hub, Engine]:
        hub = Hub(self._receive)
        return hub, LocalEngine(hub.listen_privately(), hub.folder, self._unattended)

    def serves(self, spec: LaunchSpec) -> bool:
        """Whether these nodes can carry another run, of this launch."""
        return not self.lost and spec.remote is None

    def start(self, spec: LaunchSpec, *, warm: bool, notices: Iterable[str] = ()) -> None:
        """Begin a new run. The node first ends the ranks of the last one."""
        with self.lock:
            self._run += 1
            self.spec, self._began, self._goal, self.cleared = spec, time.monotonic(), None, False
            self.masker.begin(spec)
            self._reviews, self._concluded = Reviews(spec.options.hang_timeout), False
            self._ending: dict[int, float] | None = None  # awaited nodes, with their last news
            self.record(_run_started(spec))
            self.breaks.begin_run()
            for notice in (*spec.notices, *sharing_notices(spec), *notices):
                self.tell(notice)
            self._drop_requests()
            self._launch(spec, warm)
            self.masker.read_files(spec)

    def _launch(self, spec: LaunchSpec, warm: bool) -> None:
        environment = shared_environment(spec)
        interpreter = cmd.Interpreter(spec.python, spec.python_flags, spec.cwd, environment)
        plans, port = tuple(plan_ranks(spec)), spec.master_port
        start = cmd.Start(
            self._run, interpreter, plans, port, warm, self._prewarm, spec.sandbox, spec.grace
        )
        in_job = self.state.job is not None
        self._send(0, msgspec.structs.replace(start, pickled=spec.pickled, in_job=in_job))
        check_beside(spec, self.state, self.lock, functools.partial(self._checked, self._run))

    def _checked(self, number: int, warnings: list[Verdict]) -> None:
        if number == self._run:
            self.record(run.MachineChecked(warnings))

    def record(
        self, event: ev.Event | run.RunEvent, *, node: int = 0, rank: int | None = None
    ) -> None:
        """The only way in which the state changes, and so the one place that masks secrets."""
        with self.lock:
            masked = self.masker.mask(event, rank)
            if rank is not None and isinstance(masked, ev.Event):
                self._requests.hear(self.state.ranks[rank], masked)
            self._commit(masked, node, rank)
            self._mask_earlier_output()

    def _commit(self, event: ev.Event | run.RunEvent, node: int, rank: int | None) -> None:
        now = self.now()
        self._reviews.hear(event)
        if isinstance(event, run.RunStarted):
            self.state = new_state(event)
        else:
            if self.state.stopped:  # and so has its clock
                now = self.state.now
            self.state.apply(event, now, rank=rank, node=node)
        for listener in self.listeners:
            listener(Entry(now, node, rank, event))

    def _mask_earlier_output(self) -> None:
        for rank, correction in self.masker.corrections(self.state):
            self._commit(correction, 0 if rank is None else self.state.ranks[rank].node, rank)
            for request in self._requests:
                if rank is not None and (reply := request.replies.get(rank)):
                    reply.output.rewrite(self.masker.secrets.mask_known(reply.output.text()))

    def tell(self, notice: str, *, while_live: bool = False) -> None:
        with self.lock:
            if notice not in self.state.notices and not (while_live and self.state.stopped):
                self.record(ev.Notice(notice, while_live=while_live))

    def conclude(self, verdict: Verdict) -> None:
        """The verdict is final, though the ranks may go on."""
        with self.lock:
            self._concluded = True
            self.record(run.Judged(self.state.waits, verdict))

    def fail_launcher(self, text: str) -> bool:
        """Let a job go on after its ranks have failed. True if it has started more."""
        return False

    @property
    def gathering(self) -> bool:
        """Whether the ranks cannot start yet, for want of their nodes."""
        return False

    def forget_goal(self) -> None:
        self._goal = None

    def clear(self) -> None:
        self._send(0, cmd.Clear())

    def prepare_to_end(self, signal_number: int | None = None) -> None:
        """Wait until the ranks can be killed without loss. The verdict is final from here on.

        With a signal, they are ended as their launcher would end them. An interrupt kills them.
        """
        with self.lock, self.blocking():
            state, number = self.state, self._run
            if state.stopped or self.lost or not state.abilities.owns_ranks or self.spec.sandboxed:
                return
            self._review()
            if self._ending is None:
                self.breaks.end_run()
                begun = {r.node for r in state.ranks if r.alive and r.phase != "starting"}
                self._ending = dict.fromkeys(begun, time.monotonic())
                stuck = state.waiting if state.status in ("failed", "hung") else ()
                way_out = " An interrupt ends the ranks at once." if self._blocked_since else ""
                for node in begun:
                    self._send(node, cmd.PrepareToEnd(signal_number, tuple(stuck), way_out))
            try:
                self.lock.wait_for(lambda: number != self._run or self._ready_to_end())
            except BaseException:
                self.mark_stopped()
                self.clear()
                raise

    def _ready_to_end(self) -> bool:
        now, awaited = time.monotonic(), self._ending or {}
        return self.state.stopped or not any(
            self._reachable(node) and now - heard < NODE_SILENCE for node, heard in awaited.items()
        )

    def _reachable(self, node: int) -> bool:
        return not self.lost

    def release(self, timeout: float) -> None:
        """End the ranks, and wait until their memory is free."""
        with self.lock:
            number = self._run
            self.record(run.Releasing(under_way=True))
            try:
                self.mark_stopped()
                self.clear()
                self.lock.wait_for(lambda: self.cleared, timeout)
            finally:
                if number == self._run:
                    self.record(run.Releasing(under_way=False))

    def close(self) -> None:
        self.mark_stopped()
        self._engine.stop()
        self._hub.close()
        self._end_orphans()

    def give_up(self, problem: str | None) -> None:
        """nbdist itself has failed. None is for a failure that the state has already."""
        with self.lock:
            self.lost = True
            if self._unattended is not None:
                self.abandoned = True
                for node in self.state.nodes:
                    self._send(node, cmd.GoOnAlone())
            try:
                if problem is not None:
                    self.record(run.NodeLost(NodeEnded("exited", problem)))
                self.mark_stopped()
            except Exception as error:  # what has failed once may do so again
                self._stop_unjudged(problem or describe_bug("nbdist failed", error))

    def _stop_unjudged(self, problem: str) -> None:
        """Every wait ends, and the verdict is not `ok`, even if each listener raises."""
        verdict = Verdict(
            outcome="failed", cause="insufficient-evidence", confidence="unknown", summary=problem
        )
        with contextlib.suppress(Exception):
            self.conclude(verdict)
        with contextlib.suppress(Exception):
            self.record(run.Stopped())
        self._drop_requests()

    def wait_for_training(self) -> int:
        """For an abandoned run. Returns the exit status of this machine's part."""
        if (node := self._engine.node_pid) is not None:
            return wait_as_launcher([node], 2 * self.spec.grace)
        orphans = {child.pid for child in psutil.Process().children()}
        ranks = orphans.intersection(rank.pid for rank in self.state.ranks)
        return wait_as_launcher(ranks, self.spec.grace)

    def mark_stopped(self) -> None:
        """Keep what is known now: the deaths that follow are our own doing."""
        with self.lock:
            self._review()
            self.record(run.Stopped())
            self._drop_requests()

    def now(self) -> float:
        return time.monotonic() - self._began

    # Commands

    def move(self, ranks: Iterable[int], goal: cmd.Goal) -> Request:
        with self.lock:
            self._goal = goal
            request = self._open(ranks)
            request.moves = True
            self.breaks.before_move(request.pending)
            by_progress = defaultdict(list)
            for rank in request.pending:
                by_progress[len(self.state.ranks[rank].stages)].append(rank)
            for seen, members in by_progress.items():
                self._deliver(members, cmd.Resume(request.id, goal, seen))
            return request

    def request(self, ranks: Iterable[int], make: Callable[[int], cmd.RankCommand]) -> Request:
        with self.lock:
            request = self._open(ranks)
            command = make(request.id)
            request.exact = isinstance(command, cmd.Ask) and command.question in _UNMASKED
            self._deliver(request.pending, command)
            return request

    def dump_stacks(self, ranks: Iterable[int]) -> Request:
        with self.lock:
            request = self._open(ranks)
            for node, members in self._by_node(request.pending).items():
                self._send(node, cmd.DumpStacks(request.id, tuple(members)))
            return request

    def _open(self, ranks: Iterable[int]) -> Request:
        live = {rank for rank in ranks if self.state.ranks[rank].alive and not self.state.stopped}
        return self._requests.open(live)

    def _by_node(self, ranks: Iterable[int]) -> dict[int, list[int]]:
        members = defaultdict(list)
        for rank in ranks:
            members[self.state.ranks[rank].node].append(rank)
        return members

    def _deliver(self, ranks: Iterable[int], command: cmd.RankCommand) -> None:
        for node, members in self._by_node(ranks).items():
            self._send(node, cmd.Deliver(self._run, tuple(members), command))

    def _send(self, node: int, command: cmd.NodeCommand) -> None:
        if self._joined:
            self._hub.send(node, command)
        else:
            self._held.append(command)

    def _drop_requests(self) -> None:
        self._requests.drop_all()
        self.lock.notify_all()

    @property
    def moving(self) -> bool:
        """Whether an order to move has yet to reach some rank."""
        return any(request.moves for request in self._requests)

    # Events, on the hub's thread

    def _receive(self, arrivals: list[Arrival]) -> None:
        with self.lock:
            decisive = False
            for arrival in arrivals:
                self._take(arrival)
                decisive = decisive or isinstance(arrival.event, DECISIVE)
            if self._hub.bug and not self.lost:
                self.give_up(self._hub.bug)
            if not arrivals and not self.lost:
                self._check_node()
            if decisive or self._reviews.is_due(self.state, self.now()):
                self._review()
            self.breaks.review()
            self.lock.notify_all()

    def _take(self, arrival: Arrival) -> None:
        node, number, rank, event = arrival
        if not self._joined:
            self._joined = True
            for command in self._held:
                self._hub.send(node, command)
        if number != self._run:
            return
        event = _with_kernel_named(event)
        if isinstance(event, ev.Cleared):
            self.record(event, node=node)
            self.cleared = True
        elif self.state.stopped:
            return
        elif isinstance(event, ev.SecretsSeen):
            self.masker.secrets.add(event.values)
            self._mask_earlier_output()
        elif self._ending is not None or isinstance(event, ev.ReadyToEnd):
            self._take_while_ending(node, rank, event)
        elif isinstance(event, ev.WarmRefused):
            self._start_again_cold(event.reason)
        else:
            self._apply(node, rank, event)

    def _take_while_ending(self, node: int, rank: int | None, event: ev.Event) -> None:
        awaited = self._ending or {}
        if isinstance(event, ev.ReadyToEnd):
            awaited.pop(node, None)
        elif node in awaited:
            awaited[node] = time.monotonic()
        if isinstance(event, ev.Output | ev.Notice):
            self._apply(node, rank, event)

    def _apply(self, node: int, rank: int | None, event: ev.Event) -> None:
        if isinstance(event, ev.Output):
            for listener in self.output_listeners:
                listener(rank, event)
        if rank is not None and isinstance(event, ev.Answered):
            request = self._requests.get(event.request)
            if request is not None and request.exact:
                self.record(msgspec.structs.replace(event, value=None), node=node, rank=rank)
                request.replies[rank].value = event.value
                return
        self.record(event, node=node, rank=rank)
        if rank is not None:
            self.breaks.hear(rank, event)

    def _start_again_cold(self, reason: str) -> None:
        goal, notices = self._goal, [*self.state.notices, f"Started cold, because {reason}."]
        self.start(self.spec, warm=False, notices=notices)
        if goal is not None:
            self.move(range(self.spec.nproc), goal)

    def _check_node(self) -> None:
        if not self.state.stopped and (failure := self._engine.failure()):
            self.record(run.NodeLost(failure))
            if self._unattended is None:
                self._end_orphans()
            self.give_up(None)

    def _end_orphans(self) -> None:
        """A node that was killed could not end its ranks' children. Each rank leads a group."""
        if self._engine.killed:  # only ever our own child, whose ranks' pids are this machine's
            for rank in self.state.ranks:
                if rank.pid is not None and rank.exit is None:
                    with contextlib.suppress(ProcessLookupError, PermissionError):
                        os.killpg(rank.pid, signal.SIGKILL)
                    self.record(run.OrphanKilled(), node=rank.node, rank=rank.rank)

    def _review(self) -> None:
        state = self.state
        if state.stopped or self._concluded or self._ending is not None:
            return
        state.advance(self.now())
        found = self._reviews.review(state)
        verdict = self.masker.secrets.mask_all(self._standing(found.verdict))
        remarks = self.masker.secrets.mask_all(found.remarks)
        if (found.waits, verdict, remarks) != (state.waits, state.verdict, state.remarks):
            self.record(run.Judged(found.waits, verdict, remarks))
        for notice in self._reviews.new_bugs():
            self.tell(notice)

    def _standing(self, verdict: Verdict | None) -> Verdict | None:
        """The verdict that counts, given the latest one."""
        return verdict


def _run_started(spec: LaunchSpec) -> run.RunStarted:
    world_size = 0  # attached ranks are admitted one by one
    if spec.abilities.owns_ranks:
        world_size = spec.nproc
    shares_gpus, ignored = bool(spec.shared_gpus), spec.options.ignore
    return run.RunStarted(
        spec.title, spec.command, spec.device, world_size, spec.abilities, shares_gpus, ignored
    )


def _with_kernel_named(event: ev.Event) -> ev.Event:
    if isinstance(event, ev.Sampled):
        return msgspec.structs.replace(event, gpus=with_kernel_named(event.gpus))
    if isinstance(event, ev.Cleared) and event.sample:
        gpus = with_kernel_named(event.sample.gpus)
        return ev.Cleared(msgspec.structs.replace(event.sample, gpus=gpus))
    return event
