"""Logs that torchrun really wrote, as they are and mangled."""

import io
import re
from random import Random

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nbdist.diagnose.logs import explain
from tests.unit.diagnose.logs.manglings import (
    BY_LAUNCHERS,
    BY_PASTING,
    ENCODINGS,
    hard_wrapped,
    mangled,
)
from tests.unit.diagnose.logs.samples import answer, marked_line

# fault: (outcome, cause, the culprits that are right, stage)
FAULTS = {
    "key-error": ("failed", "user-error", [[1]], "training"),
    "bad-token": ("failed", "index-out-of-range", [[1]], "first_forward"),
    "unused": ("failed", "unused-parameters", [[0], [1]], "training"),
    "shapes": ("failed", "collective-mismatch", [[0], [1]], "training"),
    "stuck": ("hung", "collective-timeout", [[0]], "training"),
    "segfault": ("failed", "native-crash", [[1]], "training"),
    "killed": ("failed", "host-oom", [[1]], "training"),
    "none": ("ok", None, [[]], None),
}
SEEDED = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


@pytest.mark.parametrize("fault", FAULTS)
def test_names_cause_rank_stage_and_line(real_log, fault):
    outcome, cause, culprits, stage = FAULTS[fault]
    verdict = explain(text=real_log(fault))
    assert (verdict.outcome, verdict.cause, verdict.stage) == (outcome, cause, stage)
    assert verdict.ranks[:1] in culprits
    assert verdict.also == []
    assert verdict.fixes[-1].startswith("Next: ")
    if line := marked_line(fault):
        assert verdict.location.line == line


def test_quotes_the_line_by_its_number(real_log):
    log = real_log("key-error")
    number = next(n for n, line in enumerate(log.split("\n"), 1) if "KeyError" in line)
    assert explain(text=log).evidence[0] == f"line {number} (rank 1): KeyError: 'label'"


def test_a_sigkill_is_no_proof(real_log):
    assert explain(text=real_log("killed")).confidence == "likely"


def test_an_abort_at_exit_does_not_hide_the_error_before_it(real_log):
    log = real_log("key-error-then-abort")
    assert "Fatal Python error: Aborted" in log
    verdict = explain(text=log)
    assert (verdict.cause, verdict.ranks, verdict.also) == ("user-error", [1], [])


def test_the_launchers_summary_alone_says_too_little(real_log):
    log = real_log("key-error")
    verdict = explain(text=log[log.index("torch.distributed.elastic.multiprocessing.errors.Ch") :])
    assert (verdict.cause, verdict.confidence) == ("insufficient-evidence", "unknown")


def test_each_run_in_a_paste_is_reported(real_log):
    verdict = explain(text="".join(map(real_log, ["stuck", "none", "bad-token", "key-error"])))
    assert [(found.cause, found.ranks) for found in (verdict, *verdict.also)] == [
        ("collective-timeout", [0]),
        ("index-out-of-range", [1]),
        ("user-error", [1]),
    ]


@pytest.mark.parametrize("fault", FAULTS)
def test_every_single_mangling_gives_the_clean_answer(real_log, fault):
    log = real_log(fault)
    versions = {name: how(log).encode() for name, how in (BY_LAUNCHERS | BY_PASTING).items()}
    versions |= {name: how(log) for name, how in ENCODINGS.items()}
    answers = {name: answer(explain(io.BytesIO(data))) for name, data in versions.items()}
    assert answers == dict.fromkeys(versions, answer(explain(text=log)))


@pytest.mark.parametrize("fault", FAULTS)
def test_stacked_manglings_give_the_clean_answer(real_log, fault):
    """Not with Hypothesis, whose seeded draws change with the constants in the loaded modules."""
    log, random = real_log(fault), Random(fault)
    answers = [answer(explain(io.BytesIO(mangled(random, log)))) for _ in range(15)]
    assert answers == [answer(explain(text=log))] * 15


def test_a_crash_dump_whose_heading_is_wrapped_keeps_its_line(real_log):
    log = real_log("segfault")
    wrapped = re.sub(r"(Current thread \S+) ", "\\1\n", BY_LAUNCHERS["ray"](log))
    assert answer(explain(text=wrapped)) == answer(explain(text=log))


def test_a_wrap_anywhere_in_the_launchers_error_makes_no_error_of_its_own(real_log):
    log = BY_LAUNCHERS["colour"](real_log("killed"))
    causes = {explain(text=hard_wrapped(width)(log)).cause for width in range(55, 75)}
    assert causes == {"host-oom"}


@pytest.mark.parametrize("fault", ["stuck", "unused"])
def test_a_frame_that_is_wrapped_off_its_prefix_stays_with_its_rank(real_log, fault):
    log = BY_LAUNCHERS["rich"](real_log(fault))
    wrapped = re.sub(r"(?m)^(\[rank\d\]: │) (?=/\S+site-packages)", "\\1\n", log)
    assert wrapped != log
    wrapped = wrapped.replace("RuntimeError: ", "RuntimeError:\n")
    assert answer(explain(text=wrapped)) == answer(explain(text=log))


@settings(SEEDED, max_examples=120)
@given(data=st.data())
def test_spliced_and_corrupted_logs_still_get_a_verdict(real_log, data):
    whole = "".join(map(real_log, FAULTS))
    cuts = st.tuples(st.integers(0, len(whole)), st.integers(0, 3000))
    pieces = cuts.map(lambda cut: whole[cut[0] : sum(cut)]) | st.text(
        st.characters(min_codepoint=32)
    )
    verdict = explain(text="x" * 200 + "".join(data.draw(st.lists(pieces, max_size=8))))
    assert (verdict.outcome == "ok") == (verdict.cause is None)
    assert verdict.summary
