"""`%dist_why --baseline` and `--trace-nan`."""

import json

import pytest
from IPython.core.interactiveshell import InteractiveShell

from nbdist.errors import NbdistError
from nbdist.magics import register
from nbdist.operations.baseline import with_baseline
from nbdist.operations.nan_trace import with_nan_trace
from nbdist.operations.reruns import has_room
from nbdist.protocol.events import Sampled
from nbdist.protocol.records import Gpu, RankMemory
from nbdist.state import RankState, RunState
from nbdist.state.run import NodeState
from tests.integration.silent.scripts import script, verdict_on
from tests.support import cpu_only, marked_line

GIB = 2**30


def test_baseline_shows_the_first_fact_that_differs(cluster, tmp_path, capsys, monkeypatch):
    saved, late = tmp_path / "model.pt", tmp_path / "late"
    source = script(
        before=f"if world == 1: torch.save(net.state_dict(), {str(saved)!r})",
        prepare="x, y = x[: 6 // world], y[: 6 // world]",
        after="assert len(x) == 6 or step < 1",
        end=f"open({str(late)!r}, 'w')",
    )
    verdict_on(cluster, tmp_path, source)
    monkeypatch.setattr("nbdist.api.runs._current", cluster)
    shell = InteractiveShell()
    register(shell)
    shell.run_line_magic("dist_why", "--baseline --json")
    verdict = json.loads(capsys.readouterr().out)
    assert verdict["evidence"][-3:] == [
        "One rank alone completes step 3, and nothing looks wrong",
        "data: inputs: [3, 8] float32 on 2 ranks, but [6, 8] float32 alone",
        "The runs part at step 1, in their data, loss and gradient norm",
    ]
    assert not saved.exists()
    assert not late.exists()
    assert cluster.eval("step") == [1, 1]


@pytest.mark.exhaustive
def test_baseline_says_when_one_rank_fails_too(cluster, tmp_path):
    verdict_on(cluster, tmp_path, script(forward="loss = model(y).sum()"))
    assert "fails in the same way" in with_baseline(cluster).evidence[-1]


@pytest.mark.parametrize(("free", "expected"), [(40 * GIB, True), (30 * GIB, False), (None, False)])
def test_ranks_keep_their_gpus_only_where_a_rerun_fits_beside_them(free, expected):
    ranks = [RankState(r, memory=RankMemory(gpu=f"GPU-{r}", reserved=30 * GIB)) for r in range(2)]
    gpus = (Gpu(0, "GPU-0", free=free), Gpu(1, "GPU-1", free=GIB))
    node = NodeState("host", 1, Sampled(64 * GIB, 32 * GIB, {}, gpus))
    state = RunState("train.py", "train.py", "cuda", ranks, {0: node})
    assert has_room(state, 1) == expected
    assert not has_room(state, 2)


@pytest.mark.parametrize(
    ("operation", "story"),
    [
        pytest.param(
            "(x * 0 + scale).log() * 0",
            "the first inf was made by log in 1 (Risky), at train.py",
            marks=pytest.mark.exhaustive,
        ),
        ("(x * x * scale).sqrt()", "the backward of an operation (SqrtBackward0) in 1 (Risky)"),
    ],
)
def test_trace_names_the_module_that_made_it(cluster, tmp_path, operation, story):
    source = script(
        steps=9,
        model=f"""
            class Risky(nn.Module):
                def forward(self, x):
                    masked = torch.arange(16, device=device) > 3
                    x = x + x.new_zeros(16).masked_fill(masked, -torch.inf).softmax(0)
                    return x + {operation}  # <- here
            net = nn.Sequential(nn.Linear(8, 16), Risky(), nn.Linear(16, 4))
        """,
        prepare="optimizer.zero_grad(); scale = float((rank, step) != (1, 6))",
    )
    path, _ = verdict_on(cluster, tmp_path, source)
    verdict = with_nan_trace(cluster)
    assert story in verdict.evidence[-1]
    assert (verdict.ranks, verdict.location.line) == ([1], marked_line(path))


@cpu_only
def test_reruns_that_make_no_sense_are_refused(cluster, tmp_path):
    verdict_on(cluster, tmp_path, script(), nproc=1)
    with pytest.raises(NbdistError, match="its own baseline"):
        with_baseline(cluster)
    with pytest.raises(NbdistError, match="nothing is traced"):
        with_nan_trace(cluster)
