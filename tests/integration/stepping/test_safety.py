import ipaddress
import os
import signal
import socket
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import nbdist
from tests.integration.stepping.conftest import TRAINING
from tests.ports import free_port
from tests.support import launch, write_script

WITH_A_CHILD = """
    import ctypes, subprocess
    subprocess.Popen(["sleep", "1000"])
    print("ready")
    while True: ctypes.PyDLL(None).sleep(1000)
"""

OWNER = """
    import sys, nbdist
    from nbdist.api.cluster import core_of
    cluster = core_of(nbdist.launch([sys.argv[1]], nproc=2, device="cpu"))
    cluster.resume(wait=False)
    cluster.wait_for(lambda state: all(rank.output.lines() for rank in state.ranks))
    print(cluster.state.ranks[0].log, flush=True)
    sys.stdin.read()
"""


def survivors(processes):
    _, alive = psutil.wait_procs(processes, timeout=20)
    return [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]


def test_nothing_outlives_a_killed_kernel(tmp_path):
    command = [write_script(tmp_path, OWNER, "owner.py"), write_script(tmp_path, WITH_A_CHILD)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *command], **pipes) as owner:
        log = Path(owner.stdout.readline().strip())
        family = psutil.Process(owner.pid).children(recursive=True)
        owner.kill()
    assert len(family) >= 5
    assert survivors(family) == []
    assert not log.parents[1].exists()


def test_a_killed_node_takes_its_ranks_along_and_is_reported(tmp_path):
    with launch(write_script(tmp_path, WITH_A_CHILD)) as cluster:
        cluster.resume(wait=False)
        cluster.wait_for(lambda state: all(rank.output.lines() for rank in state.ranks))
        node = psutil.Process(cluster.state.nodes[0].pid)
        family = node.children(recursive=True)
        os.kill(node.pid, signal.SIGKILL)
        cluster.wait()
        assert cluster.why().outcome == "failed"
        assert survivors(family) == []


@pytest.mark.exhaustive
def test_a_run_listens_only_on_loopback_and_in_a_private_folder(start):
    cluster = start(TRAINING, 1)
    cluster.step("first_backward")
    node = psutil.Process(cluster.state.nodes[0].pid)
    pids = {process.pid for process in (node, *node.children(recursive=True))}
    links = [link for link in psutil.net_connections() if link.pid in pids]
    addresses = {link.laddr.ip for link in links if link.status == psutil.CONN_LISTEN}
    assert addresses
    assert all(ipaddress.ip_address(address).is_loopback for address in addresses)
    folder = Path(cluster.state.ranks[0].log).parents[1]
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_two_clusters_run_side_by_side(tmp_path):
    script = write_script(tmp_path, "import os; port = os.environ['MASTER_PORT']")
    with launch(script) as first, launch(script) as second:
        first.resume()
        second.resume()
        assert len({*first.eval("port"), *second.eval("port")}) == 2


@pytest.mark.parametrize("held", [False, True])
def test_the_users_own_port_is_used_or_reported_busy(tmp_path, held):
    script = write_script(tmp_path, "import os; port = os.environ['MASTER_PORT']")
    port = free_port()
    with socket.create_server(("127.0.0.1", port)) as holder:
        if not held:
            holder.close()
        line = ["torchrun", "--nproc-per-node", "2", "--master-port", str(port), str(script)]
        with nbdist.launch(line, device="cpu") as cluster:
            cluster.resume()
            if held:
                assert cluster.why().cause == "port-in-use"
            else:
                assert cluster.eval("port") == [str(port)] * 2


@pytest.mark.exhaustive
def test_a_signal_handlers_error_reaches_the_script_from_within_a_hook(start):
    cluster = start(
        """
        import signal
        from nbdist.rank.core.runtime import Runtime

        class Alarm:
            def before_backward(self, tensors):
                signal.raise_signal(signal.SIGALRM)

        def time_is_up(*_):
            raise TimeoutError

        signal.signal(signal.SIGALRM, time_is_up)
        Runtime.current.listeners["before_backward"].append(Alarm())
        caught = 0
        for _ in range(2):
            try:
                torch.ones(1, requires_grad=True).sum().backward()
            except TimeoutError:
                caught += 1
        """,
        nproc=1,
    )
    cluster.resume()
    assert cluster.eval("caught") == [2]
    assert not any("switched off" in notice for notice in cluster.state.notices)
