"""The Python interface is what docs/reference.md says, and works through its own names alone."""

import inspect
import re
from pathlib import Path

import pytest

import nbdist
from nbdist.api.bisection import Bisection
from nbdist.api.state import Rank, Stage, State
from nbdist.api.timeline import Timeline
from nbdist.bisection.trial import Trial
from nbdist.diagnose import diff
from nbdist.estimation.workload import Estimate
from nbdist.operations.compare import Comparison, Difference, EqualRanks
from nbdist.operations.memory import MemoryReport
from nbdist.protocol.memory import Breakdown, Growth, RankReport
from nbdist.protocol.records import Frame, Stack
from tests.support import write_script

REFERENCE = Path(__file__).parents[2] / "docs" / "reference.md"
RECORDS = {
    "State": State,
    "A rank in a state": Rank,
    "A rank's stage": Stage,
    "Comparison": Comparison,
    "A group of equal ranks": EqualRanks,
    "A difference": Difference,
    "Diff": diff.Diff,
    "A difference between runs": diff.Difference,
    "Timeline": Timeline,
    "Memory report": MemoryReport,
    "A rank's memory": RankReport,
    "A breakdown": Breakdown,
    "Growth": Growth,
    "Stack": Stack,
    "A frame": Frame,
    "Trial": Trial,
    "Estimate": Estimate,
}
SCRIPT = """
    import os, time
    import nbdist
    rank = int(os.environ["RANK"])
    with nbdist.stage("one"):
        pass
    with nbdist.stage("two"):
        pass
    while True:
        time.sleep(0.05)
"""


def table(heading):
    """The cells of its rows, less the head."""
    section = REFERENCE.read_text().partition(f"### {heading}\n")[2].partition("\n#")[0]
    return [line[2:-2].split(" | ") for line in section.splitlines() if line.startswith("| ")][1:]


def quoted(cell):
    return re.findall("`([^`]+)`", cell)


def written(owner, name):
    """As the reference writes it: a call has its parameters, with no defaults or types."""
    member = getattr(owner, name)
    if not callable(member):
        return name
    bare = [
        inspect.Parameter(parameter.name, parameter.kind)
        for parameter in inspect.signature(member).parameters.values()
        if parameter.name != "self"
    ]
    return f"{name}{inspect.Signature(bare)}"


@pytest.mark.parametrize(
    ("heading", "owner", "apart"),
    [
        ("Calls", nbdist, {"Cluster", "NbdistError", "RankError", "Verdict"}),
        ("Cluster", nbdist.Cluster, set()),
        ("Search", Bisection, set()),
    ],
)
def test_the_public_names_are_those_of_the_reference(heading, owner, apart):
    public = {name for name in dir(owner) if not name.startswith("_")}
    listed = {entry for row in table(heading) for entry in quoted(row[0])}
    assert {written(owner, name) for name in public - apart} == listed


def test_results_have_the_attributes_of_the_reference():
    rows = dict(table("Results"))
    assert rows.keys() == RECORDS.keys()
    for title, record in RECORDS.items():
        listed = {name.removesuffix("()") for name in quoted(rows[title])}
        assert listed <= {*dir(record), *record.__annotations__}, title


def test_a_run_through_the_handle(tmp_path):
    with nbdist.launch([write_script(tmp_path, SCRIPT)], nproc=2, device="cpu") as cluster:
        assert cluster is nbdist.current()
        assert cluster.wait(120)
        held = cluster.state
        cluster.step()
        assert (held.stages, cluster.state.stages) == ([], ["one"])
        assert repr(cluster) == "<Cluster train.py: 2 ranks, paused>"
        last = cluster.state.ranks[1]
        assert (last.rank, last.step, last.stages[0].name) == (1, 0, "one")
        assert cluster.eval("os.getpid()", [1]) == [last.pid]
        assert Path(last.log).is_file()

        cluster.push([1], rank=7)
        assert cluster.execute("rank += 1; print(rank)") == ["1", "8"]
        with pytest.raises(nbdist.RankError, match="rank 0: ZeroDivisionError"):
            cluster.execute("1 / (rank - 1)")
        assert [group.ranks for group in cluster.compare("rank").groups] == [[0], [1]]
        assert list(cluster.memory([1]).ranks) == [1]
        assert cluster.stacks()[0][0].frames[0].user

        cluster.restart("two", env={"ADDED": "yes"})
        assert cluster.eval("os.environ['ADDED']") == ["yes"] * 2
        cluster.resume(wait=False)
        assert not cluster.wait(0.2)
        cluster.interrupt()
        assert "PAUSED" in nbdist.report(tmp_path / "run.md", cluster).read_text()
    assert (cluster.state.status, cluster.why().stages) == ("stopped", ["one", "two"])


def test_wrong_calls_are_named(tmp_path):
    with nbdist.launch([write_script(tmp_path, SCRIPT)], nproc=1, device="cpu") as cluster:
        calls = {
            "list of numbers": lambda: cluster.eval("1", 0),
            "not '0'": lambda: cluster.memory("0"),
            "by its name": lambda: cluster.step(3),
            "must be an int": lambda: cluster.resume(until_step=1e3),
            "one at a time": lambda: cluster.why(baseline=True, trace_nan=True),
            "string value": lambda: cluster.restart(env={"A": 1}),
        }
        for complaint, call in calls.items():
            with pytest.raises(nbdist.NbdistError, match=complaint):
                call()
        assert cluster.eval("1") == [1]
