"""A program written against release 76adf55, with only what its docs/reference.md lists.

Never edit this file to make it pass: a failure means that users' programs break too.
"""

import inspect
import json
import subprocess
import sys
from pathlib import Path

import pytest

import nbdist

COMMAND = Path(sys.executable).with_name("nbdist")
SCRIPT = """\
import argparse, os, torch, torch.distributed as dist
import nbdist
parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=2)
parser.add_argument("--fail", action="store_true")
args = parser.parse_args()
rank = int(os.environ["RANK"])
dist.init_process_group("gloo")
with nbdist.stage("data"):
    batch = torch.ones(args.batch_size, 2**18)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2**18, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-9)
for step in range(3):
    model(batch * (rank + 1)).sum().backward()
    optimizer.step()
    if args.fail and rank == 1:
        raise ValueError("a bad batch")
"""
LOG = """\
[rank1]: Traceback (most recent call last):
[rank1]:   File "train.py", line 17, in <module>
[rank1]: ValueError: a bad batch
"""
STAGES = ["init_process_group", "data", "distribute", "first_forward", "first_backward"]
VERDICT = "schema outcome cause confidence ranks stage location summary evidence fixes stages also"
CALLS = {
    "launch": "command nproc device env memory_limit track_memory hang_timeout warm nnodes listen "
    "engine srun",
    "watch": "nproc listen hang_timeout",
    "current": "",
    "bisect": "span command cell steps background replace nproc device env memory_limit",
    "estimate": "model nproc batch_size seq_len dtype lora_r lora_targets checkpointing quantize "
    "strategy gpu_memory device",
    "doctor": "command nproc device env collectives hang_timeout",
    "explain": "files text",
    "report": "file cluster",
    "attach": "address rank",
    "stage": "name",
}
MAGICS = (
    "launch step continue interrupt restart stop status why stacks compare debug memory bisect "
    "estimate doctor explain attach report"
)


@pytest.fixture
def script(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    return tmp_path / "train.py"


def command(*words):
    return subprocess.run([COMMAND, *map(str, words)], capture_output=True, text=True)


def has(record, names):
    return all(hasattr(record, name) for name in names.split())


@pytest.mark.parametrize("name", CALLS)
def test_a_call_takes_its_arguments(name):
    parameters = inspect.signature(getattr(nbdist, name)).parameters
    assert set(CALLS[name].split()) <= parameters.keys()


def test_stepping_asking_and_restarting(script, tmp_path):
    options = {"nproc": 2, "device": "cpu", "env": {"COLOUR": "red"}, "track_memory": True}
    with nbdist.launch([str(script), "--fail"], **options) as cluster:
        assert nbdist.current() is cluster
        assert isinstance(cluster, nbdist.Cluster)
        cluster.step("first_backward", wait=False)
        assert cluster.wait(timeout=120)
        state = cluster.state
        assert (state.status, state.stages) == ("paused", STAGES)
        assert has(state.ranks[1], "rank pid step stages log")
        assert has(state.ranks[1].stages[0], "name seconds")

        cluster.push([0, 1], offset=10)
        assert cluster.eval("rank + offset") == [10, 11]
        assert cluster.eval("_stage.name", [1]) == ["first_backward"]
        assert cluster.execute("print(os.environ['COLOUR'])", [0]) == ["red"]
        with pytest.raises(nbdist.RankError):
            cluster.execute("1 / 0")
        with pytest.raises(nbdist.NbdistError):
            cluster.step("no_such_stage")

        assert cluster.compare("model").same
        comparison = cluster.compare("batch[0, :4] * rank")
        assert has(comparison, "expression errors notes")
        assert [group.ranks for group in comparison.groups] == [[0], [1]]
        assert has(comparison.groups[1], "summary devices nans infs")
        assert comparison.groups[1].largest_difference == 1
        assert has(comparison.groups[1].differences[0], "path value expected largest")

        memory = cluster.memory([0]).ranks[0]
        assert has(memory, "peak stages peak_bytes limit growth")
        assert memory.now.total == sum(memory.now.parts.values()) > 2**21
        assert has(memory.now, "position")
        stack = cluster.stacks()[0][0]
        assert has(stack, "thread")
        assert has(stack.frames[0], "file line function code user")

        cluster.resume()
        verdict = cluster.why()
        assert isinstance(verdict, nbdist.Verdict)
        assert (verdict.outcome, verdict.cause, verdict.ranks) == ("failed", "user-error", [1])
        assert (verdict.stage, verdict.location.line) == ("training", 17)
        assert set(VERDICT.split()) <= verdict.to_dict().keys()
        assert "a bad batch" in Path(nbdist.report(tmp_path / "run.html", cluster)).read_text()

        script.write_text(SCRIPT.replace("args.fail and", "False and"))
        cluster.restart("data", env={"COLOUR": "blue"})
        assert cluster.eval("os.environ['COLOUR']") == ["blue", "blue"]
        cluster.resume(until_step=2)
        assert [rank.step for rank in cluster.state.ranks] == [2, 2]
        cluster.resume()
    assert (cluster.state.status, cluster.why().outcome) == ("finished", "ok")


def test_a_search(script):
    options = {"nproc": 1, "device": "cpu", "memory_limit": "16MiB", "steps": 1}
    search = nbdist.bisect("batch_size=1..16", [str(script)], **options)
    assert (search.status, search.fails) == ("done", search.fits + 1)
    assert has(search, "recommended verdict pause resume stop try_value wait open")
    assert has(search.trials[0], "value outcome peak_bytes seconds stage ranks verdict")
    assert search.findings()
    assert {"schema", "name", "fits", "fails", "trials", "status"} <= search.to_dict().keys()


def test_the_commands(script, tmp_path):
    failed = command("run", "--json", "--device", "cpu", "-n", 2, script, "--fail")
    verdict = json.loads(failed.stdout)
    assert (failed.returncode, verdict["schema"], verdict["ranks"]) == (1, 1, [1])
    assert verdict["location"] == {"file": str(script), "line": 17}

    (tmp_path / "train.log").write_text(LOG)
    explained = command("explain", "--json", tmp_path / "train.log")
    assert (explained.returncode, json.loads(explained.stdout)["cause"]) == (1, "user-error")
    assert nbdist.explain(text=LOG).ranks == [1]
    assert command("explain", tmp_path / "absent.log").returncode == 2
    assert set(VERDICT.split()) <= json.loads(command("doctor", "--json").stdout).keys()
    for name in ("bisect", "estimate", "attach", "node", "demo"):
        assert command(name, "--help").returncode == 0


def test_the_magics(script):
    program = f"""
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
shell.user_ns["path"] = {str(script)!r}
for cell in (
    "%load_ext nbdist",
    "%dist_launch -n 2 --device cpu {{path}}",
    "%dist_step data",
    "%%dist -r 1\\nprint('rank is', rank)",
    "%dist_compare rank",
    "%dist_continue",
    "%dist_why --json",
    "%dist_stop",
):
    shell.run_cell(cell).raise_error()
assert all(shell.find_line_magic(f"dist_{{name}}") for name in {MAGICS!r}.split())
assert all(map(shell.find_cell_magic, ["dist", "dist_launch", "dist_bisect", "dist_explain"]))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "rank is 1" in done.stdout
    assert '"outcome": "ok"' in done.stdout
