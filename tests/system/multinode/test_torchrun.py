"""Two machines, each started with the very line that the notebook shows."""

import contextlib
import shutil

import pytest

import nbdist
from nbdist.api.cluster import core_of
from nbdist.views.text import status_text
from tests.support import BIN, need_gpus
from tests.system.multinode import drills
from tests.system.multinode.drills import eventually, until

# Each machine gets two of the four GPUs, and NCCL learns of a dead peer as it does over a network.
HARDWARE = {
    "cpu": [{}, {}],
    "cuda": [{"CUDA_VISIBLE_DEVICES": gpus, "SIMGPU_NETWORK": "1"} for gpus in ("0,1", "2,3")],
}


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    return drills.write_train(tmp_path_factory.mktemp("project"))


@contextlib.contextmanager
def launched(network, command, **options):
    try:
        with core_of(nbdist.launch(command, listen=network.notebook.address, **options)) as cluster:
            yield cluster
    finally:
        for host in network.workers:
            host.end_processes()


def join(cluster, host, index, extra="", **variables):
    """Without torchrun, which takes seconds to start."""
    address = cluster.state.join_status.address
    return host.start(f"{BIN}/nbdist node {address} --node-rank {index} {extra}", **variables)


def test_a_pasted_line_is_debugged_on_two_machines(network, script, key, device):
    need_gpus(device, 4, shared=False)
    line = f"torchrun --nnodes 2 --nproc-per-node 2 --node-rank 0 --master-addr alpha {script}"
    with launched(network, line, warm=True) as cluster:
        lines = list(cluster.state.join_status.lines)
        shown = status_text(cluster.state)
        assert all(line in shown and "torchrun" in line for line in lines)
        assert key.read_text().strip() not in shown
        engines = [
            host.start(line, **variables)
            for host, line, variables in zip(network.workers, lines, HARDWARE[device], strict=True)
        ]
        drills.steps(cluster)
        assert cluster.spec.device == device
        nodes = {index: node.pid for index, node in cluster.state.nodes.items()}
        drills.fails_on_a_remote_rank(cluster, script)
        drills.hangs(cluster, script)

        drills.trains(cluster)
        if device == "cpu":  # simulated GPUs send nothing over the network
            with network.workers_apart():
                until(cluster, lambda state: state.status == "hung")
                assert "Nodes 0-1 (alpha, beta) cannot reach each other" in cluster.why().summary
            until(cluster, lambda state: state.status == "running")

        with network.unplugged(network.beta):
            until(cluster, lambda state: state.lost_nodes)
            assert cluster.why().summary.startswith("Node 1 (beta), with ranks 2-3, is lost")
        until(cluster, lambda state: state.status == "running")
        calls = cluster.state.ranks[3].collectives[-1].seq
        until(cluster, lambda state: all(r.collectives[-1].seq > calls + 2 for r in state.ranks))
        assert cluster.why().outcome == "ok", cluster.why().summary
        assert nodes == {index: node.pid for index, node in cluster.state.nodes.items()}

        drills.loses_a_node(cluster)
        assert engines[1].wait(drills.PATIENCE) != 0
        cluster.restart(wait=False)
        assert cluster.state.join_status.lines == lines[1:]
        cluster.stop()
        assert engines[0].wait(drills.PATIENCE) == 0
        eventually(lambda: not any(host.processes() for host in network.workers))


def test_a_node_that_never_comes_is_named_and_a_different_one_is_told(network, script, tmp_path):
    stale = shutil.copy(script, tmp_path / "stale.py")
    stale.write_text(stale.read_text() + "# an older copy\n")
    with launched(network, [script], nnodes=2, nproc=1, hang_timeout=1) as cluster:
        join(cluster, network.alpha, 0, NCCL_DEBUG="INFO")
        until(cluster, lambda state: state.nodes and state.status == "hung")
        verdict = cluster.why()
        assert (verdict.cause, verdict.ranks) == ("rendezvous-failed", [1])
        assert "Node 1 did not join" in verdict.summary
        assert "Waiting for node 1; node 0 (alpha) joined" in status_text(cluster.state)
        with pytest.raises(nbdist.NbdistError, match="have not started"):
            cluster.eval("1")

        network.beta.run("mount", "--bind", stale, script)
        try:
            join(cluster, network.beta, 1, NCCL_P2P_DISABLE="1")
            until(cluster, lambda state: state.status == "paused")
        finally:
            network.beta.run("umount", script)
        verdict = cluster.why()
        assert (verdict.outcome, verdict.cause) == ("suspect", "env-mismatch")
        assert verdict.summary == "The machines differ in NCCL_P2P_DISABLE, the script."
        assert any("NCCL_DEBUG is INFO on node 0 (alpha)" in n for n in cluster.state.notices)
        assert cluster.eval("__import__('os').environ['GLOO_SOCKET_IFNAME']") == ["eth0"] * 2


def test_a_node_ends_itself_without_the_notebook(network, script):
    with launched(network, [script], nproc=1) as cluster:
        node = join(cluster, network.alpha, 0, "--patience 4")
        until(cluster, lambda state: state.status == "paused")
        with network.unplugged(network.alpha):
            said, _ = node.communicate(timeout=drills.PATIENCE)
            assert (node.returncode, network.alpha.processes()) == (1, set())
            assert "has been gone for 4.0 s" in said


def test_bisection_runs_on_the_nodes_that_have_joined(network, script, tmp_path, monkeypatch):
    source = script.read_text().replace("step = 0", "step, sgd = 0, torch.optim.SGD([weight])")
    (trained := tmp_path / "train.py").write_text(
        source.replace("step += 1", "step += 1; sgd.step(); open(__file__, 'w')")
    )
    (private := tmp_path / "tmp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(private))
    network.beta.run("mount", "-t", "tmpfs", "none", private)  # it shares no temporary folder
    command = [trained, "--batch-size", "4", "--output-dir", tmp_path / "out"]
    with launched(
        network, command, nnodes=2, nproc=1, memory_limit={1: "1MiB", 0: "8MiB"}
    ) as cluster:
        for index, host in enumerate(network.workers):
            join(cluster, host, index)
        until(cluster, lambda state: len(state.nodes) == 2)
        nodes = [node.pid for node in cluster.state.nodes.values()]
        search = nbdist.bisect("batch_size=1..256")
        assert search.fails == search.fits + 1
        assert 60 < search.fits < 130  # two or three copies of 4 KiB for each row
        until(cluster, lambda state: state.status == "paused")
        assert sorted(node.pid for node in cluster.state.nodes.values()) == sorted(nodes)
        assert not cluster.spec.sandboxed
    assert "sgd.step()" in trained.read_text()  # which each trial has emptied
