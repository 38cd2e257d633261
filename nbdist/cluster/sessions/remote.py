"""A launch on other machines: gather the nodes, ask what they have, then start the ranks."""

import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import msgspec

from nbdist.cluster.requests import Request
from nbdist.cluster.sessions.remote_base import NetworkedSession
from nbdist.cluster.transport.hub import Arrival, Hub
from nbdist.diagnose.live.nodes import harmless_differences
from nbdist.launching import LaunchSpec, plan_ranks
from nbdist.launching.engines.base import Engine
from nbdist.launching.engines.same_line import SameLineEngine
from nbdist.launching.engines.slurm import SlurmEngine
from nbdist.launching.engines.torchrun import TorchrunEngine
from nbdist.launching.environment import default_variables, own_variables
from nbdist.launching.multinode import settled
from nbdist.launching.sharing import sharing_notices
from nbdist.machine.addresses import Endpoint, is_loopback
from nbdist.protocol import commands as cmd
from nbdist.protocol import events as ev
from nbdist.protocol import run_events as run
from nbdist.protocol.nodes import RemoteStart, Survey, Surveyed
from nbdist.protocol.trials import WITHIN_WHAT_IS_FREE

ENGINE_INTERVAL = 0.25
MOST_SCRATCH_BYTES = 2**20  # for each file: edited configs, not what a trial has saved


class RemoteSession(NetworkedSession):
    def _start_engine(self, spec: LaunchSpec, address: Endpoint, hub: Hub) -> Engine:
        assert spec.remote is not None
        if spec.remote.engine == "slurm":
            return SlurmEngine(address, spec.remote, hub.folder)
        if spec.remote.own_node is not None:
            return SameLineEngine(*spec.remote.own_node, self._unattended or 1)
        return TorchrunEngine(address)

    def serves(self, spec: LaunchSpec) -> bool:
        ours, theirs = self._remote, spec.remote
        if theirs is None or self.lost or (ours.engine == "slurm" and self.state.lost_nodes):
            return False
        return all(
            getattr(ours, name) == getattr(theirs, name)
            for name in ("engine", "listen", "machines", "srun")
        )

    def _launch(self, spec: LaunchSpec, warm: bool) -> None:
        remote = self._remote
        self._warm, self._engine_checked = warm, 0.0
        self._surveys: dict[int, Surveyed] | None = None  # None until every node is there
        self._started = False
        self._clearing: set[int] = set()
        self._out_of_reach.clear()
        self._place_ranks(spec)
        self.record(run.Listening(str(self.address), remote.machines, remote.join_timeout))
        self._queue: str | None = None
        self._record_awaited()
        for node in sorted(self._present):
            if len(self._present) < remote.machines:
                self._send(node, cmd.Clear())  # or the last run's ranks would live on meanwhile
            self._add_node(node)

    def _place_ranks(self, spec: LaunchSpec) -> None:
        self.spec = spec
        self.record(run.RanksPlaced(spec.device, spec.nproc, spec.machines, bool(spec.shared_gpus)))

    # Gathering

    def _add_node(self, node: int) -> None:
        self._record_awaited()
        super()._add_node(node)
        if self._surveys is None and len(self.state.nodes) == self._remote.machines:
            self._surveys, survey = {}, self._survey()
            for index in self._present:
                self._send(index, msgspec.structs.replace(survey, serves_store=index == 0))

    def _record_awaited(self) -> None:
        awaited = [node for node in range(self._remote.machines) if node not in self._present]
        self.record(run.NodesAwaited(awaited, self._engine.instructions(awaited)))

    def _lose(self, node: int, reason: str) -> None:
        if self._surveys is None:
            self.record(run.NodeLeft(), node=node)
            self.tell(f"Node {node} ({self._hellos[node].host}) left again: {reason}.")
            self._record_awaited()
        else:
            super()._lose(node, reason)

    def _regain(self, node: int) -> None:
        if self._surveys is None:
            self._add_node(node)
        else:
            super()._regain(node)

    def went(self, node: int, reason: str) -> None:
        with self.lock:
            self._clearing.discard(node)
            self.cleared = self.cleared or (self.state.stopped and not self._clearing)
            super().went(node, reason)

    def _survey(self) -> Survey:
        spec, remote = self.spec, self._remote
        scratch = None
        if spec.sandbox is not None:
            scratch = Path(spec.sandbox.scratch).parent
        static = spec.rendezvous.backend == "static"  # another backend's endpoint is not the store
        master_address = None
        if static:
            master_address = spec.rendezvous.address
        if scratch:
            scratch_files = _files_in(scratch)
        else:
            scratch_files = {}
        return Survey(
            run=self._run,
            interpreter=self._interpreter(spec.env),
            program=spec.program,
            nproc=remote.nproc,
            cpu_chosen=remote.device == "cpu",
            machines=remote.machines,
            alone=len({node.host for node in self.state.nodes.values()}) == 1,
            master_address=master_address,
            master_port=spec.master_port if static else None,
            serves_store=False,
            scratch=str(scratch) if scratch else None,
            files=scratch_files,
            outward=self._outward_address(),
        )

    def _outward_address(self) -> str | None:
        """This machine's own name may lead to loopback here, as on Debian."""
        if self._remote.own_node is None:
            return None
        dialled = (hello.dialled for hello in self._hellos.values())
        return next((address for address in dialled if not is_loopback(address)), None)

    def _interpreter(self, env: dict[str, str]) -> cmd.Interpreter:
        spec = self.spec
        if spec.python == sys.executable:
            python = ""
        else:
            python = spec.python
        return cmd.Interpreter(python, spec.python_flags, spec.cwd, env)

    # Starting

    def _apply(self, node: int, rank: int | None, event: ev.Event) -> None:
        if isinstance(event, ev.Joined) and node in self.state.nodes:
            return
        super()._apply(node, rank, event)
        if isinstance(event, Surveyed) and self._surveys is not None and not self._started:
            self._surveys[node] = event
            if len(self._surveys) == self._remote.machines:
                self._settle(self._surveys)

    def _settle(self, surveys: dict[int, Surveyed]) -> None:
        gpus = [survey.gpus for survey in surveys.values()]
        self._place_ranks(settled(self.spec, gpus))
        for notice in (*sharing_notices(self.spec), *harmless_differences(self.state)):
            self.tell(notice)
        if (self.spec.device, self._remote.device) == ("cpu", "auto") and surveys[0].obstacle:
            why = surveys[0].obstacle
            if why.cause == "no-gpu-visible":
                absent = "no node has a GPU for them."
            else:
                absent = why.summary
            self.tell(f"The ranks run on the CPU: {absent}")
        self._leave_room(surveys)
        failures = {node: self._obstacle(node, survey) for node, survey in surveys.items()}
        for node, failure in failures.items():
            if failure is not None:
                self._apply(node, None, failure)
        if not any(failures.values()):
            self._start_ranks(surveys[0].store)

    def _leave_room(self, surveys: dict[int, Surveyed]) -> None:
        if self._remote.fills_memory and self.spec.device == "cuda":
            for node, survey in surveys.items():
                if survey.occupant:
                    host, self.spec = self._hellos[node].host, replace(self.spec, leave_room=True)
                    self.tell(f"On {host}, {survey.occupant}, {WITHIN_WHAT_IS_FREE}")

    def _obstacle(self, node: int, survey: Surveyed) -> ev.LaunchFailed | None:
        spec, host, limits = self.spec, self._hellos[node].host, self.spec.options.memory_limits
        if spec.device == "cuda" and not spec.shared_gpus and (found := survey.obstacle):
            words = [f"On {host}:", found.summary, *(f"{e}." for e in found.evidence), *found.fixes]
            return ev.LaunchFailed(found.cause or "no-gpu-visible", " ".join(words))
        ranks = (rank.rank for rank in self.state.ranks if rank.node == node)
        if not self._remote.fills_memory or None in limits or all(r in limits for r in ranks):
            return None
        way_out = "say how much the search may take with --memory-limit."
        if spec.device == "cpu":
            return ev.LaunchFailed("user-error", f"CPU ranks would exhaust {host}'s RAM: {way_out}")
        if spec.shared_gpus:
            return ev.LaunchFailed("user-error", f"The ranks share {host}'s GPUs: {way_out}")
        return None

    def _start_ranks(self, store: tuple[str, int] | None) -> None:
        assert store is not None, "node 0 always opens it"
        spec, (address, port) = self.spec, store
        plans = [
            msgspec.structs.replace(plan, env=plan.env | {"MASTER_ADDR": address})
            for plan in plan_ranks(spec)
        ]
        interpreter = self._interpreter(own_variables(spec))
        for node, members in self._by_node(range(spec.nproc)).items():
            own = tuple(plans[rank] for rank in members)
            start = cmd.Start(
                self._run,
                interpreter,
                own,
                port,
                self._warm,
                self._prewarm,
                spec.sandbox,
                spec.grace,
                spec.pickled,
            )
            self._send(node, RemoteStart(start, default_variables(spec)))
        self._started = True
        if self._goal is not None:
            self.move(range(spec.nproc), self._goal)

    def _open(self, ranks: Iterable[int]) -> Request:
        return super()._open(ranks if self._started else ())

    @property
    def gathering(self) -> bool:
        return not self._started

    def clear(self) -> None:
        with self.lock:
            if self._surveys is None:
                self._clearing = set()
            else:
                self._clearing = set(self._present)
            self.cleared = not self._clearing
            for node in self._clearing:
                self._send(node, cmd.Clear())

    def _take(self, arrival: Arrival) -> None:
        if isinstance(arrival.event, ev.Cleared):
            if arrival.run == self._run:
                self.record(arrival.event, node=arrival.node)
                self._clearing.discard(arrival.node)
                self.cleared = not self._clearing
            return
        if isinstance(arrival.event, ev.Exited):
            self._check_node()  # Slurm signals the ranks too, and says why beforehand
        super()._take(arrival)

    # The engine

    def _receive(self, arrivals: list[Arrival]) -> None:
        with self.lock:
            if self.now() - self._engine_checked >= ENGINE_INTERVAL:
                self._check_node()
            super()._receive(arrivals)

    def _check_node(self) -> None:
        self._engine_checked = self.now()
        if self.lost:
            return
        if ending := self._engine.failure():
            self.lost = True
            if not self.state.stopped:
                self.record(run.AllNodesEnded(ending))
                self.mark_stopped()
        elif not self.state.stopped and (queue := self._engine.queue()) != self._queue:
            self._queue = queue
            self.record(run.QueueChanged(queue))


def _files_in(folder: Path) -> dict[str, bytes | None]:
    return {
        str(path.relative_to(folder)): path.read_bytes() if path.is_file() else None
        for path in sorted(folder.rglob("*"))
        if path.is_dir() or (path.is_file() and path.stat().st_size <= MOST_SCRATCH_BYTES)
    }
