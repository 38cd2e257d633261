"""Real Ray actors. Ray probes cloud addresses, so it only ever runs where there is no route out."""

import importlib.util
import shlex
import sys
import tempfile

import nbdist
from nbdist.api.cluster import core_of
from nbdist.views.text import status_text
from tests.support import marked_line, write_script
from tests.system.multinode.drills import PATIENCE, until
from tests.system.multinode.hosts import unavailable

# A trainer hands weights to an inference engine, which has switched NCCL_CUMEM_ENABLE off.
JOB = """
    import asyncio
    import os
    import sys
    import time
    from datetime import timedelta

    import ray

    @ray.remote(num_cpus=0)
    class Worker:
        async def connect(self, position, engine):
            import torch.distributed as dist
            from torch.distributed.distributed_c10d import _new_process_group_helper, _world

            if engine:
                os.environ["NCCL_CUMEM_ENABLE"] = "0"
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            store = dist.TCPStore("127.0.0.1", 29777, 2, position == 0)
            self.group, _ = _new_process_group_helper(
                2, position, [], "gloo", store, group_name="weights", timeout=timedelta(minutes=5)
            )
            _world.pg_group_ranks[self.group] = {0: 0, 1: 1}

        async def receive(self):
            import torch.distributed as dist

            await asyncio.to_thread(lambda: dist.barrier(group=self.group))  # <- here

        async def load(self):
            raise KeyError("lm_head.weight")

    def wait_for(cue):
        while not os.path.exists(os.path.join(sys.argv[1], cue)):
            time.sleep(0.05)

    del os.environ["PYTHONPATH"]  # as in a cluster that is already up, only the hook gets there
    ray.init(num_cpus=1, include_dashboard=False, object_store_memory=80 * 2**20)
    trainer, engine = Worker.remote(), Worker.remote()
    ray.get([trainer.connect.remote(0, False), engine.connect.remote(1, True)])
    ray.get([trainer.receive.remote(), engine.receive.remote()])
    wait_for("hang")
    pending = engine.receive.remote()
    wait_for("fail")
    try:
        ray.get(trainer.load.remote())
    except KeyError:
        wait_for("end")
    ray.get([pending, trainer.receive.remote()])
    print("the job ended well")
"""


def test_actors_that_disagree_and_call_a_barrier_from_a_thread(network, tmp_path):
    if importlib.util.find_spec("ray") is None:
        unavailable("Ray is not installed; it is in the extra cluster-tests")
    script, host = write_script(tmp_path, JOB, "job.py"), network.alpha
    assert "default" not in host.run("ip", "route").stdout
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    with tempfile.TemporaryDirectory(prefix="ray") as short:  # Ray keeps its sockets there
        variables = {
            "HOME": str(tmp_path),
            "RAY_TMPDIR": short,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        try:
            with core_of(nbdist.watch(listen=network.notebook.address, hang_timeout=2)) as cluster:
                command = shlex.join([sys.executable, str(script), str(tmp_path)])
                line = cluster.state.join_status.lines[0].replace("COMMAND", command)
                job = host.start(line, **variables)
                watch(cluster, script, tmp_path)
            (tmp_path / "end").touch()
            job.wait(PATIENCE)
        finally:
            host.end_processes()
    assert job.returncode == 0 and "the job ended well" in job.stdout.read()


def watch(cluster, script, cues):
    until(cluster, lambda state: state.verdict and "Ranks 0-1 call" in str(state.verdict.evidence))
    with cluster.lock:
        verdict, shown = cluster.why(), status_text(cluster.state)
    (engine,), line = verdict.ranks, marked_line(script)
    assert (len(cluster.state.ranks), verdict.cause) == (2, "env-mismatch")
    assert f"'0' on rank {engine}" in verdict.evidence[0] and "NCCL_CUMEM_ENABLE" in shown
    assert f"Ranks 0-1 call barrier at job.py:{line} from a worker thread (asyncio)" in shown

    (cues / "hang").touch()
    until(cluster, lambda state: state.status == "hung")
    assert (cluster.why().cause, cluster.why().ranks) == ("collective-timeout", [1 - engine])
    blocked = [stack for stack in cluster.stacks()[engine] if stack.thread.startswith("asyncio")]
    assert any(frame.line == line and frame.user for stack in blocked for frame in stack.frames)

    (cues / "fail").touch()
    until(cluster, lambda state: state.failed_ranks)
    assert cluster.state.ranks[1 - engine].failure.error.type == "KeyError"
