"""Where the steps of two runs part."""

import json
import math

import pytest

from nbdist.diagnose.diff import diff_runs
from nbdist.protocol.events import StageEnded
from nbdist.views.diff.content import diff_html, diff_text
from nbdist.views.diff.curves import diff_plots
from tests.unit.diagnose.diff.runs import record, run, since, table


def partings(a, b):
    return [(p.measure, p.step, p.ranks) for p in diff_runs(a, b).partings]


def test_equal_runs_say_what_was_compared():
    found = diff_runs(run(), run())
    same = {"schema": 1, "same": True, "first_step": None, "ranks": [], "differences": []}
    assert found.to_dict() == same
    assert "steps 1 to 10" in found.notes[0]
    assert "loss within 0.001%" in found.notes[0]


@pytest.mark.parametrize(
    ("measure", "fields"),
    [
        ("data", {"input_fingerprint": 1}),
        ("loss", {"loss": 3.0}),
        ("loss", {"loss": math.nan}),
        ("loss", {"loss": math.inf}),
        ("gradient norm", {"grad_norm": 0.51}),
        ("learning rate", {"lr": 0.10001}),
    ],
)
def test_the_first_step_and_its_ranks(measure, fields):
    found = diff_runs(run(ranks=4), run(ranks=4, change=since(6, [1, 3], **fields)))
    assert (found.same, found.first_step, found.ranks) == (False, 6, [1, 3])
    assert [difference.what for difference in found.differences] == [f"{measure}: step 6, rank 1"]
    json.dumps([found.to_dict(), [p.lines[1].y for p in diff_plots(found)]], allow_nan=False)


def test_nan_at_the_same_step_is_no_difference():
    assert diff_runs(*(run(change=since(3, loss=math.nan)) for _ in "AB")).same


def test_the_tolerance_goes_by_the_precision():
    def noisy(share, **setup):
        return run(change=lambda step, _: {"loss": (1 + 1 / step) * (1 + share)}, **setup)

    found = diff_runs(run(), noisy(1e-6))
    assert found.same
    assert "within that tolerance from step 1" in found.notes[-1]
    assert diff_runs(run(), noisy(1e-3)).first_step == 1
    half = {"torch": {"autocast": "bf16"}}
    assert diff_runs(run(**half), noisy(1e-3, **half)).same


def test_a_crash_is_compared_as_far_as_it_got():
    assert table(diff_runs(run(), run(4, end="failed")).differences) == [
        ("run: last step", "10", "4"),
        ("run: outcome", "ok", "failed: user-error"),
    ]
    early = diff_runs(run(optimizer={"lr": "1"}), run(0, end="failed"))
    assert (early.same, early.first_step, early.causes) == (False, None, [])
    assert "no optimizer step in common" in early.notes[0]
    assert early.notes[1].endswith("B did not get as far: optimizer.")


def test_a_paused_run_differs_only_once_it_has_passed_the_others_end():
    assert diff_runs(run(6, end="failed"), run(4, end="paused")).same
    assert not diff_runs(run(6, end="failed"), run(8, end="paused")).same


@pytest.mark.parametrize("told", [True, False])
def test_a_resumed_run_is_lined_up(told):
    weights = {"weights": {"fingerprint": "1"}}, {"weights": {"fingerprint": "2"}}
    found = diff_runs(run(**weights[0]), run(after=4, told=told, **weights[1]))
    assert table(found.differences) == [("run: first step", "1", "5")]
    lost_momentum = run(after=4, told=told, change=since(6, loss=2.0))
    assert partings(lost_momentum, run()) == [("loss", 6, [0, 1])]


def test_other_numbers_of_ranks_are_compared_by_their_means():
    several = run(change=lambda step, rank: {"loss": 1 + 1 / step + rank - 0.5})
    assert table(diff_runs(run(ranks=1), several).differences) == [("run: ranks", "1", "2")]
    assert partings(run(ranks=1), run(change=since(3, [1], loss=9.0))) == [("loss", 3, [])]
    assert partings(run(ranks=1), run(change=since(3, [1], loss=math.nan))) == [("loss", 3, [1])]


def test_so_are_other_numbers_of_micro_batches():
    def dealt_otherwise(step, rank):
        return {"backwards": 2, "input_fingerprint": record(step, 1 - rank, 2).input_fingerprint}

    assert partings(run(), run(change=dealt_otherwise)) == []


def test_a_larger_global_batch_is_named():
    found = diff_runs(run(ranks=1), run(change=since(1, sample_count=8)))
    assert ("data: global batch", "8", "16") in table(found.causes)
    assert partings(run(ranks=1), run(change=since(1, sample_count=8))) == [("data", 1, [])]


def test_ranks_that_share_a_batch_count_once():
    def shared(step, _):
        return {"sample_count": 8, "input_size": 128, "input_fingerprint": step}

    assert partings(run(ranks=1, change=shared), run(change=shared)) == []


def test_other_padding_is_no_other_data():
    padded = run(change=lambda step, rank: {"input_size": 50, "input_fingerprint": rank})
    found = diff_runs(run(ranks=1), padded)
    assert found.first_step is None
    assert found.notes[-1].endswith("no readings: data.")


def test_the_norms_of_shards_are_not_compared_with_a_whole_one():
    sharded = run(change=lambda _, rank: {"grad_norm": 0.3 + rank / 10})
    sharded.apply(StageEnded("distribute", 0, 0, {}, wrapper="fsdp"), 0, rank=0)
    assert partings(run(ranks=1), sharded) == []


def test_a_long_run_says_how_exact_the_step_is(monkeypatch):
    monkeypatch.setattr("nbdist.state.steps.KEPT_BY_ALL_RANKS", 400)
    whole = run(3000)
    assert diff_runs(whole, run(3000)).same
    assert diff_runs(whole, run(3000, change=since(7, lr=1.0))).first_step == 7
    found = diff_runs(whole, run(3000, change=since(1000, lr=1.0)))
    assert found.partings[0].agreed_at < 1000 < found.first_step < 1100
    assert "may part as early as" in found.notes[-1]
    assert all(len(plot.steps) <= 256 for plot in diff_plots(found))


def test_the_users_text_stays_text():
    a, b = ({"sources": {"/p/train.py": f"x = '<script>{n}'\n"}} for n in (1, 2))
    found = diff_runs(run(**a), run(change=since(2, loss=99.0), **b))
    assert "<script>" not in diff_html(found)
    text = diff_text(found)
    assert text.startswith("≠ The runs part at step 2 on ranks 0-1, in their loss.")
    assert "  +x = '<script>2'" in text
    assert "first far apart at step 2" in text
