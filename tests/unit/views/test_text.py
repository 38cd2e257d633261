import msgspec
import pytest
from msgspec.structs import replace

from nbdist.protocol import events as ev
from nbdist.protocol.records import Error, Stack
from nbdist.protocol.run_events import Stopped
from nbdist.protocol.verdict import Verdict
from nbdist.state import Wait
from nbdist.views.text import status_text, step_text, verdict_text
from nbdist.views.tracebacks import error_text
from tests.unit.views import runs
from tests.unit.views.runs import ALL_REDUCE, GIB, MIB, complete, fail, library, line, send, started


def test_a_stage_shows_shared_facts_once_and_differences_by_rank():
    state = started(3, "cuda")
    complete(state, "model_load", 4.0, 300 * MIB, to=[0, 2], dtype="bfloat16", model="GPT2")
    complete(state, "model_load", 9.0, 600 * MIB, to=[1], dtype="float32", model="GPT2")
    send(state, ev.Paused("stage", line(14)))
    assert step_text(state).splitlines() == [
        "‖ Ranks 0-2 paused after model_load at train.py:14",
        "  time    4.0 s to 9.0 s",
        "  memory  +300 MiB to +600 MiB of tensors",
        "  dtype   ranks 0, 2: bfloat16",
        "          rank 1: float32",
        "  model   GPT2",
    ]


def test_an_unknown_memory_change_is_not_shown_as_zero():
    state = started()
    complete(state, "model_load", change=None)
    send(state, ev.Paused("stage", line(14)))
    assert "memory" not in step_text(state)


@pytest.mark.parametrize(
    ("event", "told"),
    [
        (ev.Paused("start", None), "‖ Ranks 0-1 paused before the first line"),
        (ev.Paused("step", line(9)), "‖ Ranks 0-1 paused after step 1,200 at train.py:9"),
        (ev.Paused("breakpoint", line(9)), "‖ Ranks 0-1 paused on a breakpoint at train.py:9"),
        (ev.Finished(), "✓ Ranks 0-1 finished after 1,200 steps"),
        (ev.Resumed(), "◐ Ranks 0-1 are running in training"),
    ],
)
def test_where_ranks_stand(event, told):
    state = started()
    complete(state, "optimizer_step")
    send(state, ev.RankStatus(None, 1200, runs.RankMemory()), event)
    assert step_text(state) == told


def test_who_waits_for_whom():
    state = started(4)
    send(state, ev.RankStatus(line(88, "data.py"), 0, runs.RankMemory()), to=[3])
    state.waits = [Wait((0, 1, 2), replace(ALL_REDUCE, where=line(41)), (3,), 40)]
    waited = "Ranks 0-2 have waited 40 s for rank 3 in all_reduce #7 at train.py:41"
    assert f"{waited}; rank 3 is at data.py:88" in step_text(state)
    send(state, ev.Paused("interrupt", line(88, "data.py")), to=[3])
    assert f"{waited}; rank 3 paused at data.py:88" in step_text(state)


def test_a_stopped_run_says_so_and_keeps_how_it_ended():
    state = runs.occupied_gpu()
    state.apply(Stopped(), state.now)
    text = status_text(state)
    assert "STOPPED after it failed in first_forward" in text
    assert "Ranks 0-1, 3 were waiting for rank 2" in text
    assert "stopped while waiting for rank 2" in text


def test_identical_tracebacks_fold_and_the_first_failure_leads():
    state = started(4)
    fail(state, 3, "KeyError", "'labels'")
    for rank in range(3):
        fail(state, rank)
    text = step_text(state)
    assert text.startswith("✗ Rank 3 failed in first_forward at train.py:41")
    assert "✗ Ranks 0-2 failed" in text
    assert text.count("ValueError: bad batch") == 1


def test_victims_get_one_line():
    state = started(3)
    for rank in (0, 2):
        fail(state, rank, "RuntimeError", f"Connection closed by peer, port {rank}")
    fail(state, 1)
    state.verdict = Verdict(outcome="failed", cause="user-error", ranks=[1], summary="It raised.")
    *culprit, victims = step_text(state).splitlines()
    assert culprit[-1] == "  ValueError: bad batch"
    assert (
        victims == "· Ranks 0, 2 failed as a result, in first_forward at train.py:41 (RuntimeError)"
    )


def test_a_dead_rank_shows_its_signal_and_stack():
    state = started()
    complete(state, "model_load")
    send(state, ev.Exited(-11, (Stack("main", (line(7, code="crash()"),)),)), to=[1])
    text = step_text(state)
    assert "✗ Rank 1 died (SIGSEGV) after model_load at train.py:7" in text
    assert "crash()" in text


def test_a_rank_that_left_no_stack_shows_its_last_output():
    state = started()
    send(state, ev.Output("free(): invalid pointer\n"), ev.Exited(3), to=[0])
    assert "died (exit status 3)" in step_text(state)
    assert "free(): invalid pointer" in step_text(state)


def test_a_traceback_folds_libraries_and_recursion_and_chains_its_cause():
    frames = (*[line(3, code="again()")] * 900, library("peft"), library("torch"), library("torch"))
    text = error_text(Error("RecursionError", "too deep", frames, Error("KeyError", "'x'")))
    assert text.splitlines() == [
        "KeyError: 'x'",
        "",
        "That led to:",
        "",
        "Traceback (most recent call last):",
        '  File "/home/ada/project/train.py", line 3, in main',
        "    again()",
        "  [the same frame 899 more times]",
        "  [2 frames in peft, torch]",
        '  File "/env/lib/site-packages/torch/module.py", line 100, in forward',
        "    return f(x)",
        "RecursionError: too deep",
    ]


def test_a_verdict_is_told_whole():
    further = Verdict(outcome="suspect", cause="duplicate-data", summary="Same batch.", fixes=["A"])
    verdict = msgspec.structs.replace(runs.occupied_gpu().verdict, also=[further])
    text = verdict_text(verdict)
    assert "gpu-occupied · rank 2 · in first_forward · train.py:41 · proven" in text
    for part in (verdict.summary, *verdict.evidence, *verdict.fixes, "Also: △ Same batch."):
        assert part in text


def test_the_status_has_every_part_of_the_dashboard():
    state = runs.occupied_gpu()
    state.apply(ev.Notice("--tee is not honoured."), state.now)
    state.warnings = [Verdict(outcome="suspect", cause="disk-full", summary="The disk is full.")]
    send(state, ev.Output("10%\r50%\r100%\n"))
    text = status_text(state)
    assert text.startswith("train.py · 4 ranks · nccl · FAILED in first_forward\nHF_TOKEN=")
    for part in (
        "Note: --tee is not honoured.",
        "waiting for rank 2 in all_reduce #7",
        "GPU 2  ███▓▓▓▓▓▓▓  47.0 GiB of 48.0 GiB",
        "another process holds 33 GiB",
        "The disk is full.",
        "Output: ranks 0-3\n  100%",
    ):
        assert part in text


def test_a_thousand_ranks_fit_on_a_screen_and_the_odd_one_stands_out():
    state = started(1024)
    for stage in runs.SET_UP:
        complete(state, stage)
    for rank in range(1024):
        send(state, ev.RankStatus(line(rank), 0, runs.RankMemory()), to=[rank])
    runs.sample(state, GIB)
    fail(state, 777)
    lines = status_text(state).splitlines()
    assert lines[0].startswith("train.py · 1,024 ranks · 128 nodes")
    assert any(text.startswith("rank 777 (node97)") and "✗" in text for text in lines)
    assert any(text.startswith("ranks 0-776, 778-1023 (128 nodes)") for text in lines)
    assert "◐ Ranks 0-776, 778-1023 are running after distribute" in lines
    assert len(lines) < 40
