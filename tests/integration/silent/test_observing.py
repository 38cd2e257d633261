"""The checks change nothing in the run that they watch."""

import json
import os
import subprocess
import sys

import pytest
import torch

from nbdist.rank.silent import async_reader
from tests.integration.silent.scripts import BARE, script, verdict_on
from tests.support import write_script

RECORDING = {
    "steps": 14,
    "model": "net = nn.Sequential(nn.Linear(8, 16), nn.Dropout(), nn.Linear(16, 4))",
    "before": "losses = []",
    "after": "losses.append(loss.item().hex())",
}


@pytest.mark.exhaustive
def test_losses_are_the_same_bit_for_bit(cluster, device, tmp_path):
    source = script(init="", wrap=BARE, **RECORDING, end="import json; print(json.dumps(losses))")
    verdict_on(cluster, tmp_path, source)
    env = {**os.environ, "RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    if device == "cpu":
        env["CUDA_VISIBLE_DEVICES"] = ""
    plain = subprocess.run(
        [sys.executable, write_script(tmp_path, source)],
        env=env,
        capture_output=True,
        check=True,
    )
    assert cluster.eval("losses")[1] == json.loads(plain.stdout)


def test_no_collective_is_added_and_no_hook_or_tensor_stays(cluster, tmp_path):
    source = script(
        steps=12,
        wrap=BARE,
        before="import weakref; alive = []",
        prepare="optimizer.zero_grad(); x = x.clone()",
        after="""
            gone = [weakref.ref(t) for t in (x, loss, net[0].weight.grad)]
            del x, loss; optimizer.zero_grad()
            alive += [ref for ref in gone if ref() is not None]
        """,
        end="unhooked = vars(nn.Module)['_compiled_call_impl'] is None",
    )
    verdict_on(cluster, tmp_path, source)
    assert cluster.eval("unhooked, len(alive)") == [(True, 0)] * 2
    assert [call.op for call in cluster.state.ranks[0].collectives] == ["init_process_group"]


def test_a_fault_shows_at_the_first_pause_and_the_run_goes_on(cluster, tmp_path):
    verdict_on(cluster, tmp_path, script(forward="loss = F.mse_loss(net(x), y)"))
    cluster.restart("optimizer_step")
    assert (cluster.why().cause, cluster.state.status) == ("replicas-diverged", "paused")
    cluster.resume()
    assert [rank.step for rank in cluster.state.ranks] == [4, 4]


class Arrival:
    """Stands in for a CUDA event, which has no way to wait here."""

    done = False

    def query(self):
        return self.done


def test_readings_from_a_gpu_come_later_and_in_order(monkeypatch):
    arrival, seen, queue = Arrival(), [], async_reader.AsyncReader()
    monkeypatch.setattr(
        async_reader, "send_home", lambda scalars: (torch.ones(len(scalars)), arrival)
    )
    queue.take([torch.empty((), device="meta"), None], seen.append)
    queue.take([], seen.append)
    queue.poll()
    assert seen == []
    arrival.done = True
    queue.poll()
    assert seen == [[1.0, None], []]
