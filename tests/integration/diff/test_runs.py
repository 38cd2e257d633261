"""Pairs of real runs, each with one change."""

import json

import pytest
from IPython.core.interactiveshell import InteractiveShell

import nbdist
from nbdist.api.cluster import handle_for
from nbdist.cli import main
from nbdist.diagnose.diff import diff_runs
from nbdist.magics import register
from tests.support import CHOOSE_DEVICE, relaunch, rerun, shared_clusters, write_script

SCRIPT = f"""\
import argparse, json, os
import torch, torch.distributed as dist, torch._dynamo
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
for flag in ("--config", "--out", "--api-key"):
    parser.add_argument(flag)
config = json.load(open(parser.parse_args().config))
{CHOOSE_DEVICE}dist.init_process_group(backend)
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
data = TensorDataset(torch.randn(48, 8), torch.randn(48, 1))
model = nn.parallel.DistributedDataParallel(nn.Linear(8, 1).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"])
batches = DataLoader(data, 8 // world, sampler=DistributedSampler(data))
for step, (x, y) in enumerate(batches, 1):
    x, y = x.to(device), y.to(device)
    loss = nn.functional.mse_loss(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""
FORWARD = "    loss = "


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """Gives a device's cluster, and the state of its first run, which started cold."""
    folder = tmp_path_factory.mktemp("first")
    config = write_script(folder, '{"lr": 0.1, "port": 1}', "config.json")
    arguments = ("--config", config, "--out", folder, "--api-key", "a1b2c3d4e5")
    states = {}
    with shared_clusters(write_script(folder, SCRIPT), *arguments) as cluster_on:
        yield lambda device: (c := cluster_on(device), states.setdefault(device, c.state))


@pytest.fixture
def diff_with(first, device, tmp_path):
    cluster, before = first(device)

    def run(source=SCRIPT, lr=0.1, **options):
        config = write_script(tmp_path, f'{{"lr": {lr}, "port": 2}}', "config.json")
        arguments = ("--config", config, "--out", tmp_path, "--api-key", "f6g7h8i9j0")
        rerun(cluster, write_script(tmp_path, source), *arguments, **options)
        assert not [notice for notice in cluster.state.notices if "switched off" in notice]
        assert "f6g7h8i9j0" not in repr(cluster.state.settings)
        return diff_runs(before, cluster.state)

    return run


def test_a_warm_run_from_another_folder_is_the_same(diff_with):
    found = diff_with()
    assert (found.differences, found.same, found.first_step) == ([], True, None)
    assert not [note for note in found.notes if note.startswith("Not compared")]


def test_one_rank_gets_other_data_at_one_step(diff_with):
    edit = "    x = x + ((rank, step) == (1, 4))\n"
    found = diff_with(SCRIPT.replace(FORWARD, edit + FORWARD))
    assert [(p.measure, p.step, p.ranks) for p in found.partings] == [
        ("data", 4, [1]),
        ("loss", 4, [1]),
        ("gradient norm", 4, [0, 1]),
    ]
    assert found.ranks == [1]
    assert [(d.what, d.b) for d in found.causes] == [("code: train.py", edit.rstrip())]


@pytest.mark.exhaustive
def test_a_rate_in_a_config(diff_with):
    found = diff_with(lr=0.2)
    assert [(d.what, d.a, d.b) for d in found.causes] == [
        ("config: config.json lr", "0.1", "0.2"),
        ("optimizer: lr", "0.1", "0.2"),
    ]
    assert [(p.measure, p.step) for p in found.partings[:2]] == [("learning rate", 1), ("loss", 2)]


@pytest.mark.exhaustive
def test_one_rank_with_the_same_global_batch_trains_alike(diff_with):
    found = diff_with(nproc=1, env={"OMP_NUM_THREADS": "1"})  # as for two, so it starts warm
    assert (found.differences[0].what, found.first_step) == ("run: ranks", None)
    assert not [note for note in found.notes if note.startswith("Not compared")]
    assert "data: global batch" not in [difference.what for difference in found.differences]


@pytest.mark.exhaustive
def test_recordings_in_each_front_end(first, device, diff_with, tmp_path, capsys, monkeypatch):
    cluster, _ = first(device)
    a, b = str(tmp_path / "a.nbdist"), str(tmp_path / "b.nbdist")
    diff_with()
    handle_for(cluster).save(a)
    assert nbdist.diff(a, handle_for(cluster)).same
    diff_with(SCRIPT.replace(FORWARD, f"    assert step < 5\n    y = y + (step == 3)\n{FORWARD}"))
    handle_for(cluster).save(b)

    assert main(["diff", a, b, "--json", "--report", str(tmp_path / "diff.html")]) == 0
    printed = json.loads(capsys.readouterr().out)
    differences = printed.pop("differences")
    assert printed == {"schema": 1, "same": False, "first_step": 3, "ranks": [0, 1]}
    assert differences[-2] == {"what": "run: last step", "a": "6", "b": "4"}
    assert "Loss by step" in (tmp_path / "diff.html").read_text()

    monkeypatch.setattr("nbdist.api.runs._current", cluster)
    shell = InteractiveShell()
    register(shell)
    shell.run_line_magic("dist_diff", a)
    assert "+    assert step < 5" in capsys.readouterr().out

    cut = tmp_path / "cut.nbdist"
    cut.write_bytes((tmp_path / "a.nbdist").read_bytes()[:-1])
    assert nbdist.diff(a, cut).differences[-1].b == "suspect: insufficient-evidence"
    assert main(["diff", a, str(tmp_path / "train.py")]) == 2
    relaunch(cluster, tmp_path / "train.py")
    with pytest.raises(nbdist.NbdistError, match="Run B has not begun"):
        nbdist.diff(a)
