import dataclasses
import os

import pytest

from nbdist.errors import NbdistError
from nbdist.operations.pdb_prompt import converse_with_pdb
from nbdist.protocol.source import FrameKey, Variable
from nbdist.views.source.tables import grouped
from nbdist.views.text import step_text
from tests.support import cpu_only, marked_line

SCRIPT = """
def loss_of(model, batch):
    output = model(batch)  # <- forward
    return output.pow(2).mean()

def evaluate(model):
    with torch.no_grad():
        return loss_of(model, torch.ones(3, 4, device=device))

def main(micro_batches=1, bad_step=0):
    dist.init_process_group(backend)
    torch.manual_seed(0)
    model = DDP(nn.Linear(4, 2).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    for step in range(1, 21):
        for part in range(micro_batches):
            batch = torch.full((3, 4), 1.0 + rank / 100, device=device)
            if (step, part, rank) == (bad_step, 0, 1):
                batch *= 50
            loss = loss_of(model, batch)  # <- loss
            loss.backward()  # <- backward
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:  # <- branch
            role = "main"
        else:
            role = "other"
        dist.barrier()  # <- barrier
        if step % 8 == 0:
            evaluate(model.module)
            if rank == 0:
                torch.save(model.state_dict(), f"{__file__}.{step}")
                torch.save(optimizer.state_dict(), f"{__file__}.optimizer")
    return model.module.weight.sum().item()

result = main(*map(int, sys.argv[1:]))  # <- top
"""


def line(cluster, mark):
    return marked_line(cluster.spec.program.target, f"# <- {mark}")


def at(cluster, mark):
    return f"train.py:{line(cluster, mark)}"


def places(cluster):
    return [rank.pause and rank.where.line for rank in cluster.state.ranks]


def steps(cluster):
    return [rank.step for rank in cluster.state.ranks]


@pytest.fixture
def start(start, shared_cluster):
    yield start
    shared_cluster.clear_breaks()


@pytest.mark.nccl
def test_all_ranks_stop_at_a_line_walk_on_and_end_with_the_same_weights(start):
    cluster = start(SCRIPT)
    cluster.resume()
    undisturbed = cluster.eval("result")

    number = cluster.break_at(at(cluster, "forward"), "batch.requires_grad")
    cluster.break_at("step:3")
    cluster.restart()
    cluster.resume()
    assert steps(cluster) == [3, 3]
    assert f"paused on breakpoint {number + 1} (step:3)" in step_text(cluster.state)

    cluster.break_at(at(cluster, "loss"), "step == 5")  # in a function that is running
    cluster.resume()
    assert places(cluster) == [line(cluster, "loss")] * 2
    cluster.next("into")
    assert places(cluster) == [line(cluster, "forward")] * 2
    assert [r.output.lines() for r in cluster.execute("print(step)", up=1).replies.values()] == [
        ["5"]
    ] * 2
    assert "is too far" in cluster.problem_with(cluster.execute("0", up=3))
    cluster.next("out")
    assert places(cluster) == [line(cluster, "backward")] * 2
    assert not cluster.eval("loss.isnan().item()")[0]
    for _ in range(5):  # through the gradients' all-reduce
        cluster.next()
    branch = line(cluster, "branch")
    assert places(cluster) == [branch + 1, branch + 3]
    assert f"different branches at train.py:{branch}: rank 0 to" in step_text(cluster.state)
    cluster.next()
    cluster.next()
    assert places(cluster) == [line(cluster, "barrier") + 1] * 2

    cluster.resume()
    assert (cluster.state.status, cluster.why().outcome) == ("finished", "ok")
    assert cluster.eval("result") == undisturbed


@pytest.mark.nccl
def test_a_spike_stops_every_rank_before_its_update(start):
    cluster = start(SCRIPT, 2, 12)
    cluster.resume(until_step=11)
    cluster.break_at("spike")
    weights = cluster.eval("model.module.weight.sum().item()")
    cluster.resume()
    assert (steps(cluster), places(cluster)) == ([11, 11], [line(cluster, "backward")] * 2)
    assert [rank.pause.reason for rank in cluster.state.ranks] == ["peer", "breakpoint"]
    assert cluster.eval("model.module.weight.sum().item()") == weights
    assert cluster.eval("round(batch.max().item()), _stage.inputs[0] is batch") == [
        (1, True),
        (50, True),
    ]
    main = FrameKey(os.path.realpath(cluster.spec.program.target), "main", 0)
    rows = grouped(cluster.ask("variables", list[Variable], frame=main))
    assert [name for name, values in rows.items() if len(values) > 1] == ["batch", "loss", "role"]
    assert rows["batch"][1] == ([1], f"[3, 4] float32, 50.5 on {cluster.eval('str(device)')[1]}")
    cluster.resume()
    assert cluster.state.status == "finished"


def test_the_others_stop_with_a_chosen_rank_and_at_an_evaluation_and_a_save(start):
    cluster = start(SCRIPT)
    cluster.break_at(at(cluster, "branch"), "step == 2", ranks=[1])
    cluster.break_at("eval")
    cluster.break_at("save")
    cluster.resume()
    assert cluster.state.status == "paused"
    assert [bool(r.pause and r.pause.hit) for r in cluster.state.ranks] == [False, True]
    for step in (8, 16):
        cluster.resume()
        assert [r.where.function for r in cluster.state.ranks] == ["loss_of"] * 2
        assert steps(cluster) == [step] * 2
        cluster.resume()
        assert (cluster.state.status, cluster.state.ranks[0].pause.hit.where) == ("paused", "save")
        assert cluster.eval(f"os.path.exists(f'{{__file__}}.{step}')", [0]) == [False]
    cluster.resume()
    assert (cluster.state.status, cluster.why().outcome) == ("finished", "ok")


@cpu_only
def test_a_rank_that_waits_for_nobody_stops_too_when_one_is_set_during_the_run(start):
    cluster = start("""
        count = 0
        while True:
            count += 1  # <- loop
            time.sleep(0.01)
    """)
    cluster.resume(wait=False)
    cluster.wait_for(lambda state: all(r.phase == "running" and r.where for r in state.ranks))
    cluster.break_at(at(cluster, "loop"), ranks=[0])
    cluster.wait()
    assert [rank.pause.reason for rank in cluster.state.ranks] == ["breakpoint", "peer"]


@cpu_only
def test_a_silent_fault_stops_the_run_once(start):
    cluster = start(SCRIPT.replace("loss = loss_of(model,", "loss = loss_of(model.module,"))
    cluster.break_at("suspect")
    cluster.resume()
    assert (cluster.state.status, cluster.why().outcome) == ("paused", "suspect")
    assert "why" in step_text(cluster.state)
    assert max(steps(cluster)) < 20
    cluster.resume()
    assert cluster.state.status == "finished"


@cpu_only
def test_a_line_of_a_library_and_pdbs_own_command(start, monkeypatch, capsys):
    cluster = start(SCRIPT)
    cluster.resume(until_step=1)
    typed = iter(["b nn.Linear.forward", "b nowhere.py:3", "b 1000", "next", "q"])
    monkeypatch.setattr("builtins.input", lambda prompt: next(typed))
    converse_with_pdb(cluster, 0)
    shown = capsys.readouterr().out
    assert all(text in shown for text in (" at linear.py:", "no file nowhere.py", "no line 1000"))
    cluster.resume()
    assert cluster.eval("type(self).__name__, tuple(input.shape)") == [("Linear", (3, 4))] * 2
    assert not cluster.execute("output = batch", up=1).errors
    (point,) = cluster.state.breakpoints
    assert cluster.break_at(f"torch/nn/modules/linear.py:{point.line.line}") == point.number


@cpu_only
def test_wrong_breakpoints_are_named_and_do_no_harm(start):
    cluster = start(SCRIPT)
    for complaint, arguments in {
        "no file trian.py": ["trian.py:3"],
        "has no code to stop at": [f"train.py:{line(cluster, 'top') - 1}"],
        "did you mean spike": ["spikes"],
        "count from 1": ["step:0"],
        "not an expression": ["step", "loss >"],
        "no rank 2": ["step", None, [2]],
    }.items():
        with pytest.raises(NbdistError, match=complaint):
            cluster.break_at(*arguments)
    with pytest.raises(NbdistError, match="no breakpoint 999"):
        cluster.clear_breaks(999)
    cluster.break_at(at(cluster, "loss"), "los > 5")
    cluster.resume()
    assert "Its condition raised NameError" in step_text(cluster.state)
    cluster.resume()
    assert (cluster.state.status, cluster.why().outcome) == ("finished", "ok")
    with pytest.raises(NbdistError, match="No rank is paused"):
        cluster.next()


@cpu_only
def test_a_worker_says_that_it_cannot_stop(start):
    cluster = start("""
        def collate(rows):
            return rows  # <- collate
        batches = list(torch.utils.data.DataLoader(range(3), num_workers=1, collate_fn=collate))
    """)
    cluster.break_at(at(cluster, "collate"))
    cluster.resume()
    assert cluster.eval("batches") == [[[0], [1], [2]]] * 2
    assert cluster.wait_for(lambda state: "num_workers=0" in state.ranks[0].output.text(), 30)


@cpu_only
def test_a_rerun_passes_the_breakpoints(start):
    cluster = start("raise KeyError  # <- fault")
    cluster.break_at(at(cluster, "fault"))
    own = cluster.spec
    cluster.restart(spec=dataclasses.replace(own, sandboxed=True))
    cluster.resume()
    assert cluster.state.status == "failed"
    cluster.restart(spec=own)
    cluster.resume()
    assert places(cluster) == [line(cluster, "fault")] * 2


@cpu_only
def test_a_stage_that_never_comes_ends_the_step_when_training_begins(start):
    cluster = start(SCRIPT)
    cluster.step("lora_wrap")
    assert steps(cluster) == [1, 1]
    assert "begun to train without lora_wrap" in cluster.state.notices[-1]
    cluster.step("lora_wrap")
    assert cluster.state.status == "finished"


@cpu_only
def test_a_compiled_line_is_named_and_its_graph_is_not_broken(start):
    cluster = start(
        """
        def double(x):
            return x * 2  # <- compiled
        fast = torch.compile(double, backend="eager", fullgraph=True)
        result = fast(torch.ones(1)).item()
        double(0)
        """,
        nproc=1,
    )
    cluster.break_at(at(cluster, "compiled"))
    cluster.resume()
    assert cluster.eval("x, result") == [(0, 2)]
    assert f"torch.compile hides {at(cluster, 'compiled')}" in cluster.state.notices[-1]
