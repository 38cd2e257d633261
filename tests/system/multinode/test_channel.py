"""What the notebook's port lets in, on loopback. A launch with a real node runs throughout."""

import contextlib
import os
import socket
import subprocess
import threading

import psutil
import pytest
import zmq

import nbdist
from nbdist.api.cluster import core_of
from nbdist.launching import LaunchOptions, resolve
from nbdist.machine.addresses import parse_endpoint
from nbdist.machine.keys import KEY_VARIABLE, load_keys
from nbdist.protocol import framing, wire
from nbdist.protocol.events import Resumed
from nbdist.protocol.nodes import Hello
from nbdist.protocol.version import __version__
from nbdist.views.dashboard.controls import Controls
from tests.support import BIN, launch, run_command, write_script
from tests.system.multinode.drills import PATIENCE, eventually, until


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    return write_script(tmp_path_factory.mktemp("project"), "print('hello')")


@pytest.fixture(scope="module")
def running(key, script):
    with launch(script, engine="torchrun", nproc=1) as cluster:
        node = subprocess.Popen([BIN / "nbdist", "node", cluster.state.join_status.address])
        until(cluster, lambda state: state.status == "paused")
        yield cluster
    assert node.wait(PATIENCE) == 0


@pytest.fixture
def cluster(running):
    """Whatever a test sends, the run is as it was afterwards."""
    yield running
    assert running.eval("6 * 7") == [42]
    assert (running.state.status, running.why().outcome) == ("paused", "ok")


@pytest.fixture
def connect():
    context, opened = zmq.Context(), []

    def connect(cluster, pair=None):
        keys, dealer = load_keys(), context.socket(zmq.DEALER)
        dealer.curve_serverkey, dealer.rcvtimeo = keys.notebook.public, PATIENCE * 1000
        dealer.curve_publickey, dealer.curve_secretkey = pair or (
            keys.node.public,
            keys.node.secret,
        )
        monitor = dealer.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        dealer.connect(f"tcp://{cluster.state.join_status.address}")
        opened.extend([dealer, monitor])
        return dealer, monitor

    yield connect
    context.destroy(linger=0)


def hello(version=__version__, **fields):
    return [wire.HELLO, version.encode(), framing.encode(Hello("elsewhere", 1, **fields))]


def told(cluster, words):
    until(cluster, lambda state: any(words in notice for notice in state.notices))


def test_it_listens_on_loopback_and_keeps_its_key_private(cluster, key):
    port = parse_endpoint(cluster.state.join_status.address).port
    own = [link for link in psutil.net_connections("tcp") if link.pid == psutil.Process().pid]
    assert {link.laddr.ip for link in own if link.laddr.port == port} == {"127.0.0.1"}
    assert key.stat().st_mode & 0o777 == 0o600
    node = psutil.Process(cluster.state.nodes[0].pid)
    assert key.read_text().strip() not in f"{node.cmdline()} {node.environ()} {cluster.state}"


def test_a_node_with_another_key_is_refused(cluster, tmp_path):
    (other := tmp_path / "key").touch(0o600)
    other.write_text("0" * 64)
    env = {**os.environ, KEY_VARIABLE: str(other)}
    done = run_command("node", cluster.state.join_status.address, env=env)
    assert done.returncode == 2 and f"does not accept the key {other}" in done.stderr
    told(cluster, "another key")


def test_knowing_the_notebooks_public_key_is_not_enough(cluster, connect):
    dealer, closed = connect(cluster, zmq.curve_keypair())
    with contextlib.suppress(zmq.Again):  # once refused, it has nowhere to send
        dealer.send_multipart(hello(), zmq.NOBLOCK)
    assert closed.poll(PATIENCE * 1000) and not dealer.poll(0)


@pytest.mark.parametrize(
    ("greeting", "reason"),
    [
        (hello("0.0.0"), f"it has nbdist 0.0.0 and the notebook {__version__}"),
        (hello(index=0), "node rank 0 is taken"),
        (hello(index=7), "its node rank is 7"),
        (hello(attaching=True), "%dist_attach"),
        (hello(returning=True), "an earlier launch"),
    ],
)
def test_a_node_that_does_not_belong_is_told_why(cluster, connect, greeting, reason):
    dealer, _ = connect(cluster)
    dealer.send_multipart(greeting)
    kind, why = dealer.recv_multipart()
    assert kind == wire.REFUSED and reason in why.decode()


def test_what_is_not_a_message_disturbs_nothing(cluster, connect):
    with socket.create_connection(parse_endpoint(cluster.state.join_status.address)) as plain:
        plain.sendall(b"GET / HTTP/1.0\r\n\r\n")
    dealer, closed = connect(cluster)
    for frames in ([wire.HELLO], [wire.HELLO, __version__.encode(), b"\xc1"], [b""]):
        dealer.send_multipart(frames)
    assert dealer.recv_multipart()[0] == wire.REFUSED
    dealer.send(bytes(2 * wire.MAX_FRAME))
    assert closed.poll(PATIENCE * 1000)


def test_a_joined_nodes_bad_messages_are_refused_one_by_one(script, connect, monkeypatch):
    monkeypatch.setattr(wire, "MAX_BODY", 1000)
    with core_of(nbdist.launch([script], nnodes=2, nproc=1)) as cluster:
        (dealer, _), line = connect(cluster), wire.Wire()
        dealer.send_multipart(hello(index=1))
        assert dealer.recv_multipart() == [wire.WELCOME, b"1"]
        of_another = framing.encode([(1, 0, Resumed())])
        for body, words in (
            (b"\xc1", "malformed"),
            (bytes(2000), "over the limit"),
            (of_another, "rank 0 is not one of its ranks"),
        ):
            dealer.send_multipart(line.wrap(body))
            told(cluster, words)
        assert [rank.phase for rank in cluster.state.ranks] == ["starting"] * 2
        dealer.close(linger=0)
        told(cluster, "Node 1 (elsewhere) left again")
        assert cluster.state.join_status.awaited == [0, 1]


def test_a_broken_connection_loses_and_repeats_nothing():
    ours, theirs = wire.Wire(), wire.Wire()
    bodies = [b"first", os.urandom(3 * wire.MAX_FRAME), b"third"]
    first, _swallowed, third = map(ours.wrap, bodies)
    heard = [theirs.unwrap(frames) for frames in (first, third, *ours.again())]
    assert list(filter(None, heard)) == bodies
    ours.unwrap(theirs.beat())
    assert (ours.again(), ours.backlog) == ([], 0)


class Tunnel:
    """Passes one connection at a time on to the notebook, as ssh would."""

    def __init__(self, target):
        self.listener, self.target = socket.create_server(("127.0.0.1", 0)), parse_endpoint(target)
        self.listener.settimeout(PATIENCE)

    def open(self):
        self.ends = self.listener.accept()[0], socket.create_connection(self.target)
        for pair in (self.ends, self.ends[::-1]):
            threading.Thread(target=self._pump, args=pair, daemon=True).start()

    def _pump(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                sink.sendall(data)

    def drop(self):
        for end in self.ends:
            end.shutdown(socket.SHUT_RDWR)


def test_a_run_outlives_a_broken_tunnel_with_nothing_lost(tmp_path):
    source = f"""
        import os, time
        while not os.path.exists("{tmp_path}/go"):
            time.sleep(0.01)
        print("said while cut off")
        open("{tmp_path}/said", "w")
    """
    with core_of(
        nbdist.launch([write_script(tmp_path, source)], engine="torchrun", nproc=1)
    ) as cluster:
        tunnel = Tunnel(cluster.state.join_status.address)
        mouth = f"127.0.0.1:{tunnel.listener.getsockname()[1]}"
        node = subprocess.Popen([BIN / "nbdist", "node", mouth])
        tunnel.open()
        cluster.resume(wait=False)
        until(cluster, lambda state: state.status == "running")
        tunnel.drop()
        until(cluster, lambda state: state.status == "failed")
        assert cluster.why().summary.endswith("is lost: its connection closed.")
        (tmp_path / "go").touch()
        eventually((tmp_path / "said").exists)
        tunnel.open()
        until(cluster, lambda state: state.status == "finished")
        assert cluster.state.ranks[0].output.lines() == ["said while cut off"]
        assert cluster.eval("'x' * 3 * 2**20") == ["x" * 3 * 2**20]
    assert node.wait(PATIENCE) == 0


def test_a_key_that_others_can_read_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, str(tmp_path / "key"))
    with pytest.raises(nbdist.NbdistError, match="copy it from the notebook's machine"):
        load_keys()
    load_keys(create=True).file.chmod(0o644)
    with pytest.raises(nbdist.NbdistError, match="chmod 600"):
        load_keys()


def test_a_report_and_the_buttons_do_not_wait_for_missing_nodes(script, tmp_path):
    with nbdist.launch([script], nnodes=2, nproc=1, hang_timeout=30) as cluster:
        assert "Waiting for nodes 0-1" in nbdist.report(tmp_path / "run.md").read_text()
        assert cluster.state.status == "starting"
        assert Controls(core_of(cluster), lambda: None).view()["enabled"] == ["restart", "stop"]


def test_a_port_that_is_taken_is_named(cluster, script):
    with pytest.raises(nbdist.NbdistError, match="give --listen another port"):
        nbdist.launch([script], listen=cluster.state.join_status.address)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"nnodes": 0}, "--nnodes must be"),
        ({"listen": "a b; c"}, "is not an address"),
        ({"listen": "127.0.0.1:70000"}, "is not an address"),
        ({"engine": "pbs"}, "torchrun or slurm"),
        ({"engine": "torchrun", "srun": "-p gpu"}, "--srun is for Slurm"),
        ({"srun": "--ntasks-per-node=8"}, "leave --ntasks-per-node=8 out"),
        ({"srun": "-N 3", "nnodes": 2}, "--srun asks for 3"),
    ],
)
def test_wrong_options_are_refused(script, options, words):
    with pytest.raises(nbdist.NbdistError, match=words):
        resolve([script], LaunchOptions(**options))
