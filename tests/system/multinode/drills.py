"""What must work on several machines, whichever engine starts the nodes."""

import dataclasses
import os
import signal
import textwrap
import time

from tests.support import CHOOSE_DEVICE, marked_line, write_script

PATIENCE = 120

TRAIN = f"""
    import argparse
    import os
    import time

    import torch
    import torch.distributed as dist

    parser = argparse.ArgumentParser()
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--output-dir")
    args = parser.parse_args()
    fault = os.environ.get("FAULT")
{textwrap.indent(CHOOSE_DEVICE, "    ")}
    dist.init_process_group(backend)
    rank, last = dist.get_rank(), dist.get_world_size() - 1
    weight = torch.ones(1024, device=device, requires_grad=True)
    step = 0
    while step < 3 or fault == "endless":
        loss = (weight.new_full([args.batch_size, 1024], rank + step + 1.0) * weight).sum()
        if fault == "raise" and rank == last:
            raise ValueError("a bad batch")  # <- raises
        if fault == "hang" and rank == last:
            dist.barrier()  # <- hangs
        loss.backward()
        dist.all_reduce(weight.grad)
        weight.grad[0].item()
        step += 1
        time.sleep(0.1 * (fault == "endless"))
"""


def write_train(folder):
    return write_script(folder, TRAIN)


def eventually(condition, timeout=PATIENCE):
    give_up = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < give_up, "it never happened"
        time.sleep(0.05)
    return result


def until(cluster, condition):
    cluster.wait_for(condition, PATIENCE)
    with cluster.lock:
        assert condition(cluster.state), cluster.why()


def again(cluster, fault):
    spec = dataclasses.replace(cluster.spec, env={"FAULT": fault})
    cluster.restart(spec=spec, wait=False)
    cluster.resume(wait=False)


def steps(cluster):
    cluster.step()
    assert cluster.state.common_stages == ["init_process_group"], cluster.why()
    hosts = cluster.eval("__import__('socket').gethostname()")
    assert hosts == ["alpha", "alpha", "beta", "beta"]
    places = cluster.eval("[os.environ[name] for name in ('RANK', 'LOCAL_RANK', 'GROUP_RANK')]")
    assert ["".join(place) for place in places] == ["000", "110", "201", "311"]
    cluster.execute("total = torch.tensor(dist.get_rank(), device=device); dist.all_reduce(total)")
    assert cluster.eval("int(total)") == [6] * 4
    cluster.resume()
    assert (cluster.state.status, cluster.why().outcome) == ("finished", "ok"), cluster.why()


def fails_on_a_remote_rank(cluster, script):
    again(cluster, "raise")
    until(
        cluster, lambda state: state.failed_ranks and state.common_stages
    )  # NCCL waits for no peer
    verdict = cluster.why()
    assert (verdict.cause, verdict.ranks) == ("user-error", [3])
    assert verdict.location.line == marked_line(script, "# <- raises")
    assert cluster.eval("fault", ranks=[3]) == ["raise"]
    assert all(rank.warm for rank in cluster.state.ranks)


def hangs(cluster, script):
    again(cluster, "hang")
    until(cluster, lambda state: state.status == "hung" and len(state.stuck) == 4)
    verdict = cluster.why()
    assert (verdict.cause, verdict.ranks) == ("collective-mismatch", [3])
    assert verdict.location.line == marked_line(script, "# <- hangs")
    assert any("barrier" in frame.code for frame in cluster.stacks()[3][0].frames)


def trains(cluster):
    again(cluster, "endless")
    until(cluster, lambda state: all(len(rank.collectives) > 3 for rank in state.ranks))


def loses_a_node(cluster):
    trains(cluster)
    os.kill(cluster.state.nodes[1].pid, signal.SIGKILL)
    until(cluster, lambda state: state.lost_nodes)
    verdict = cluster.why()
    assert (verdict.outcome, verdict.cause, verdict.ranks) == ("failed", "external-signal", [2, 3])
    assert "Node 1 (beta)" in verdict.summary
    assert cluster.eval("rank", ranks=[0, 1]) == [0, 1]
