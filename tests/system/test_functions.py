"""Functions and classes of a notebook, on the ranks."""

import threading

import pytest

import nbdist
from tests.kernel import Kernel

DEFINITIONS = """\
import os, torch
import torch.distributed as dist

WIDTH = 8

class Net(torch.nn.Linear):
    def forward(self, rows):
        return super().forward(rows)
"""
MAIN = """\
def main(backend, device):
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(backend)
    model = Net(WIDTH, 1).to(device)
    model(torch.ones(4, WIDTH{fault}, device=device)).sum().backward()
    torch.save(model, os.devnull)
"""


@pytest.mark.exhaustive
def test_a_function_of_a_cell_is_launched_diagnosed_and_redefined(tmp_path, device):
    backend = {"cpu": "gloo", "cuda": "nccl"}[device]
    with Kernel(tmp_path) as kernel:
        kernel.check("%load_ext nbdist\nimport nbdist")
        kernel.check(DEFINITIONS)
        kernel.check(f"torch.ones(1, device={device!r});")  # after which a fork could not use CUDA
        kernel.check(MAIN.format(fault=" - dist.get_rank()"))
        kernel.check(
            f"run = nbdist.launch(main, args=({backend!r}, {device!r}), nproc=2, device={device!r})"
        )
        told = kernel.check("%dist_continue")
        assert "rank 1 · in first_forward · <cell In[2]>:8" in told
        assert "return super().forward(rows)" in told
        assert "<cell In[4]>:6" in kernel.check("%dist_stacks")

        kernel.check("def describe(rows):\n    return f'{rows.shape[1]} of {WIDTH}'")
        kernel.check("run.push([1], describe=describe)")
        assert "7 of 8" in kernel.check("%%dist -r 1\ndescribe(rows)")

        kernel.check("%dist_break In[4]:7")  # it follows the function to its new cell
        kernel.check(MAIN.format(fault="") + "WIDTH = 3")
        kernel.check("%dist_restart first_forward")
        assert "[3, 3]" in kernel.check("run.eval('model.in_features')")
        assert "line  torch.save(model" in kernel.check("%dist_continue")
        assert "Ranks 0-1 finished" in kernel.check("%dist_continue")


def test_an_edited_cell_starts_warm_and_a_restart_says_which_text_it_runs(tmp_path):
    cell = "%%dist_launch -n 1 --device cpu\nimport msgspec.json\nraise KeyError({!r})"
    with Kernel(tmp_path) as kernel:
        kernel.check("%load_ext nbdist\nimport nbdist")
        kernel.check(cell.format("first"))
        assert "KeyError: 'first'" in kernel.check("%dist_continue")
        assert "as it was when it was last run" in kernel.check("%dist_restart")
        kernel.check(cell.format("second"))
        assert "KeyError: 'second'" in kernel.check("%dist_continue")
        assert "True" in kernel.check("nbdist.api.runs.launched().state.ranks[0].warm")


def test_what_cannot_be_sent_is_named():
    settings = {"lr": 1, "guard": threading.Lock()}

    def helper():
        return settings

    def main(_):
        helper()

    path = r"`main`, which uses `helper`, which uses `settings`, which uses `\['guard'\]`, a lock"
    with pytest.raises(nbdist.NbdistError, match=path):
        nbdist.launch(main, args=(1,), device="cpu")
    with pytest.raises(nbdist.NbdistError, match=r"`args\[0\]`, a generator, cannot be sent"):
        nbdist.launch(print, args=((row for row in ()),), device="cpu")
    with pytest.raises(nbdist.NbdistError, match="args is for a function"):
        nbdist.launch("train.py", args=(1,))
