"""The magics, in a real kernel."""

import subprocess
import sys
import textwrap

import IPython
import pytest

from tests.kernel import Kernel
from tests.support import write_script

LOOP = """
    import itertools, pathlib, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    weight = torch.nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([weight])
    for step in itertools.count():
        weight.sum().backward()
        dist.all_reduce(weight.grad, dist.ReduceOp.MIN)
        optimizer.step()
        if step == 20:
            pathlib.Path("training").touch()
"""
NESTED = """
    def inner(depth):
        "Goes in."
        rare = {"a": "text"}
        return rare
    def outer():
        for round_ in range(3):
            inner(round_)
    outer()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("notebook")


@pytest.fixture(scope="module")
def kernel(folder):
    with Kernel(folder) as kernel:
        kernel.check("%load_ext nbdist")
        assert "Nothing has been launched yet" in kernel.run("%dist_step").error
        yield kernel
        assert kernel.check("import sys; 'torch' in sys.modules") == "False\n"


def test_breakpoints_completion_and_help(kernel):
    kernel.check(f"%%dist_launch --replace -n 2 --device cpu\n{textwrap.dedent(NESTED).strip()}")
    kernel.check("limit, rare_in_the_kernel = 1, 0")
    assert kernel.check("%dist_break cell.py:4 -r 0-1 if depth > {limit}") == (
        "Breakpoint 1 at cell.py:4 on ranks 0-1 if depth > 1\n"
    )
    assert "Ranks 0-1 paused on breakpoint 1 (cell.py:4)" in kernel.check("%dist_continue")
    assert kernel.check("%%dist --up 1\nround_") == "[ranks 0-1]\n2\n"
    if IPython.version_info >= (8, 6):
        check_completion_from_the_ranks(kernel)
    assert kernel.complete("%dist_break sp") == ["%dist_break spike"]
    assert "Signature: (depth)" in kernel.check("%%dist\ninner?")
    assert "return rare" in kernel.check("%%dist\ninner??")
    assert "for round_ in" in kernel.check("%dist_next --out")

    kernel.check("%dist_restart")
    assert "breakpoint 1" in kernel.check("%dist_continue")
    assert "follows `if`" in kernel.run("%dist_break step depth > 1").error
    assert "cannot come to step 0" in kernel.run("%dist_continue --until-step 0").error
    assert kernel.check("%dist_break --clear 1") == "No breakpoint is set.\n"
    assert "finished" in kernel.check("%dist_continue --until-step 3")


def check_completion_from_the_ranks(kernel):
    assert kernel.complete("%%dist\nprint(rar") == ["%%dist\nprint(rare"]
    assert kernel.complete("%%dist --up 1\nround_") == ["%%dist --up 1\nround_"]
    assert kernel.complete("%%dist -r 1\nrare['a'].star") == ["%%dist -r 1\nrare['a'].startswith"]
    assert kernel.complete("%dist_compare rare.pope") == []
    assert kernel.complete("%dist_compare rare.popi") == ["%dist_compare rare.popitem"]


def test_idle_ranks_run_cells_and_an_interrupt_frees_them(kernel, folder):
    kernel.check("%dist_launch --replace -n 2 --device cpu")
    total = "%%dist\nt = torch.tensor(rank + 1); dist.all_reduce(t); t.item(), world_size"
    assert kernel.check(total) == "[ranks 0-1]\n(3, 2)\n"

    error = kernel.run("%%dist\ndef f(): 1 / (1 - rank)\nf()").error
    assert all(text in error for text in ("[rank 1]", "def f(): 1 / (1 - rank)", "ZeroDivision"))
    assert "nbdist/" not in error

    stuck = kernel.run("%%dist -r 0\ndist.barrier()")
    assert "collective-mismatch" in stuck.text
    assert "%dist_interrupt" in stuck.error
    assert "dist.barrier()" in kernel.check("%dist_stacks")
    assert "rebuilt" in kernel.check("%dist_interrupt")
    assert kernel.check(total) == "[ranks 0-1]\n(3, 2)\n"

    slow = """%%dist
import time
kept = rank
if rank == 0:
    work = dist.all_reduce(torch.tensor(100), async_op=True)
    open("waiting", "w").close()
    work.wait()
open("sleeping", "w").close()
time.sleep(1000)"""

    def both_are_inside():
        return (folder / "waiting").exists() and (folder / "sleeping").exists()

    assert "Interrupted" in kernel.run(slow, interrupt_on=both_are_inside).error
    assert kernel.check(total) == "[ranks 0-1]\n(3, 2)\n"
    assert kernel.check("import nbdist; nbdist.current().eval('kept')") == "[0, 1]\n"


def test_an_interrupt_pauses_training_and_a_launch_does_not_end_it_unasked(kernel, folder):
    write_script(folder, LOOP, "loop.py")
    kernel.check("%dist_launch --replace -n 2 --device cpu loop.py")
    assert "paused after init_process_group" in kernel.check("%dist_step")
    interrupted = kernel.run("%dist_continue", interrupt_on=(folder / "training").exists)
    assert "paused" in interrupted.text
    assert interrupted.error == "KeyboardInterrupt: The run is paused."  # so Run All stops
    assert kernel.check("%%dist\nstep").startswith("[ranks 0-1]")
    assert "20 = 20" in kernel.check("%dist_debug 1", typed=["print('20 =', min(step, 20))", "q"])

    kernel.check("%dist_continue --background")
    kernel.check(
        "import nbdist; nbdist.api.runs.launched().wait_for(lambda s: s.status == 'running')"
    )
    assert "add --replace" in kernel.run("%dist_launch loop.py").error
    kernel.check("%dist_interrupt")
    launched = kernel.check("%%dist_launch -n 1 --device cpu\nraise KeyError('{from a cell}')")
    assert "Replaced the paused run of loop.py" in launched
    assert "KeyError: '{from a cell}'" in kernel.check("%dist_continue")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("%dist_launch missing.py", "missing.py"),
        ("%dist_launch --nporc 2", "--nporc"),
        ("%dist_launch -n 0", "0"),
        ("%dist_launch accelerate launch --config_file broken.yaml plain.py", "broken.yaml"),
        ("%dist_step nowhere", "nowhere"),
        ("%dist_stop now", "now"),
        ("%%dist -r 7\n1", "rank 7"),
        ("%%dist -r one\n1", "one"),
    ],
)
def test_a_wrong_call_gets_one_sentence_and_the_ranks_are_untouched(kernel, folder, line, cause):
    write_script(folder, "", "plain.py")
    write_script(folder, "num_processes: [", "broken.yaml")
    kernel.check("%dist_launch --replace -n 1 --device cpu plain.py")
    kernel.check("%%dist\nmarker = 1")
    error = kernel.run(line).error
    assert cause in error
    assert "\n" not in error
    assert kernel.check("%%dist\nmarker") == "[rank 0]\n1\n"


def test_only_a_variables_name_in_braces_is_filled_in(kernel, folder):
    write_script(folder, "import sys", "plain.py")
    kernel.check("size = 8")
    kernel.check("""%dist_launch --replace -n 1 plain.py {size} '{"size": 1}' {other}""")
    kernel.check("%dist_continue")
    assert """['8', '{"size": 1}', '{other}']""" in kernel.check("%%dist\nsys.argv[1:]")


def test_help_and_completion(kernel):
    assert "example: %dist_launch" in kernel.check("%dist_launch --help")
    documentation = kernel.client.inspect("%dist_launch", reply=True)["content"]["data"]
    assert "--memory-limit" in documentation["text/plain"]
    assert "%dist_step" in kernel.complete("%dist_st")
    assert kernel.complete("%dist_step first_f") == ["%dist_step first_forward"]
    assert kernel.complete("%dist_launch --hang") == ["%dist_launch --hang-timeout"]
    assert kernel.complete("%dist_launch --device cp") == ["%dist_launch --device cpu"]


def test_tab_after_a_magics_whole_name_raises_nothing():
    code = "get_ipython().complete(None, '%dist_step', 10)[1]"
    command = [sys.executable, "-m", "IPython", "--HistoryManager.enabled=False", "--ext=nbdist"]
    done = subprocess.run([*command, "-c", code], capture_output=True, text=True, check=True)
    assert "['%dist_step']" in done.stdout
    assert "IndexError" not in done.stdout + done.stderr
