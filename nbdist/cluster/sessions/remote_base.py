"""What sessions have in common whose nodes come over the network."""

from nbdist.cluster.sessions.local import Session
from nbdist.cluster.transport.hub import Arrival, Hub
from nbdist.cluster.transport.tcp import NetworkHub
from nbdist.launching import LaunchSpec
from nbdist.launching.engines.base import Engine
from nbdist.launching.spec import Remote
from nbdist.machine.addresses import Endpoint
from nbdist.protocol import commands as cmd
from nbdist.protocol import events as ev
from nbdist.protocol.nodes import Hello
from nbdist.protocol.run_events import NodeEnded, NodeLost, NodeReturned
from nbdist.protocol.version import __version__

QUIT_DEADLINE = 15.0
MOST_REFUSALS = 5  # that are shown, so that a port scan cannot fill the dashboard


class NetworkedSession(Session):
    def _connect(self, spec: LaunchSpec) -> tuple[Hub, Engine]:
        assert spec.remote is not None
        self._joined = True
        self._hellos: dict[int, Hello] = {}
        self._present: set[int] = set()
        self._out_of_reach: set[int] = set()  # lost nodes that may come back with their ranks
        self._refusals: set[str] = set()
        if spec.attached:
            expected = None
        else:
            expected = spec.machines
        hub = NetworkHub(self._receive, self, expected)
        try:
            self.address = hub.listen(spec.remote.listen)
            return hub, self._start_engine(spec, self.address, hub)
        except BaseException:
            hub.close()
            raise

    def _start_engine(self, spec: LaunchSpec, address: Endpoint, hub: Hub) -> Engine:
        raise NotImplementedError

    @property
    def _remote(self) -> Remote:
        assert self.spec.remote is not None
        return self.spec.remote

    def close(self) -> None:
        self.mark_stopped()
        with self.lock:
            for node in self._hellos:
                self._hub.send(node, cmd.Quit())
            self.lock.wait_for(lambda: not self._present, QUIT_DEADLINE + self._grace_left())
        super().close()

    def _grace_left(self) -> float:
        """A scheduler that ends the job signals the nodes, which then wait for their ranks."""
        return self.spec.grace if self.lost else 0.0

    def _reachable(self, node: int) -> bool:
        return node in self._present

    # Comings and goings, on the hub's thread

    def came(self, node: int, hello: Hello) -> None:
        with self.lock:
            self._hellos[node] = hello
            self._present.add(node)
            self._out_of_reach.discard(node)
            if not self.state.stopped and node not in self.state.lost_nodes:
                self._add_node(node)
            if self.state.verdict is not None:  # it may name this node as missing
                self._review()
            self.lock.notify_all()

    def _add_node(self, node: int) -> None:
        hello = self._hellos[node]
        self._apply(node, None, ev.Joined(hello.host, hello.pid, __version__))

    def went(self, node: int, reason: str) -> None:
        with self.lock:
            self._present.discard(node)
            self._check_node()
            if not self.state.stopped:
                self._lose(node, reason)
            self._changed()

    def _lose(self, node: int, reason: str) -> None:
        self._out_of_reach.add(node)
        self.record(NodeLost(NodeEnded("unreachable", reason)), node=node)
        self._requests.stop_waiting_for({r.rank for r in self.state.ranks if r.node == node})

    def returned(self, node: int) -> None:
        """Nothing that it sent meanwhile is lost, so the run goes on."""
        with self.lock:
            self._present.add(node)
            if not self.state.stopped:
                self._regain(node)
            self._changed()

    def _regain(self, node: int) -> None:
        if node in self._out_of_reach:
            self._out_of_reach.remove(node)
            self.record(NodeReturned(), node=node)
            self.tell(f"Node {node} ({self._hellos[node].host}) was out of reach, and is back.")

    def refused(self, notice: str) -> None:
        with self.lock:
            if len(self._refusals) < MOST_REFUSALS:
                self._refusals.add(notice)
                self.tell(notice)
                self.lock.notify_all()

    def _changed(self) -> None:
        self._review()
        self.lock.notify_all()

    def _take(self, arrival: Arrival) -> None:
        """A node speaks only of its own ranks, and no message of its can end the hub's thread."""
        node, run, rank, event = arrival
        ranks = self.state.ranks
        try:
            known = rank is None or (0 <= rank < len(ranks) and ranks[rank].node == node)
            if run == self._run and not known:
                raise ValueError(f"rank {rank} is not one of its ranks")
            super()._take(arrival)
        except (LookupError, ValueError, TypeError) as error:
            self.refused(f"{type(event).__name__} from node {node} was refused: {error}.")
