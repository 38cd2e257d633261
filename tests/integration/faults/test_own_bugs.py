"""A fault inside nbdist never turns into `ok`, and leaves its traceback."""

import logging
import re
from pathlib import Path

import pytest

from nbdist.common.log import log_bug
from nbdist.diagnose.live import judge
from nbdist.diagnose.live.failures import rules
from nbdist.protocol.events import Joined, Unwinding
from nbdist.protocol.nodes import Surveyed
from nbdist.state import RankState, RunState
from tests.support import launch, rerun, write_script

START = """
import os, torch.distributed as dist
dist.init_process_group("gloo")
rank = int(os.environ["RANK"])
"""
CRASH = START + "1 / (1 - rank)"
HANG = START + "if rank == 0: dist.barrier()"


def bad_rule(*_):
    raise KeyError("a bug")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with launch(write_script(tmp_path_factory.mktemp("first"), START), warm=True) as started:
        yield started


@pytest.mark.parametrize(
    ("rule", "source", "outcome", "cause"),
    [
        ("failure_verdict", CRASH, "failed", "insufficient-evidence"),
        ("deadlock_verdict", HANG, "hung", "insufficient-evidence"),
        ("find_waits", HANG, "hung", "insufficient-evidence"),
        ("difference_verdict", START, "suspect", "insufficient-evidence"),
        ("node_verdict", CRASH, "failed", "user-error"),
        ("refined", HANG, "hung", "collective-mismatch"),
    ],
    ids=lambda value: value if "\n" not in value else "",
)
def test_a_rule_that_raises(cluster, tmp_path, monkeypatch, rule, source, outcome, cause):
    monkeypatch.setattr(judge, rule, bad_rule)
    verdict = rerun(cluster, write_script(tmp_path, source))
    assert (verdict.outcome, verdict.cause) == (outcome, cause)
    assert "nbdist's rule bad_rule raised KeyError('a bug')" in verdict.evidence
    (notice,) = [notice for notice in cluster.state.notices if "bad_rule" in notice]
    log = Path(re.search(r"traceback is in (\S+)", notice)[1])
    assert 'raise KeyError("a bug")' in log.read_text()


def test_the_rules_after_a_bad_one_still_explain_a_failure(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(rules, "RULES", (bad_rule, *rules.RULES))
    verdict = rerun(cluster, write_script(tmp_path, START + "if rank: os.abort()"))
    assert (verdict.outcome, verdict.cause, verdict.ranks) == ("failed", "native-crash", [1])


def test_the_log_never_reaches_the_scripts_handlers(caplog):
    with caplog.at_level(logging.DEBUG):
        assert "traceback is in" in log_bug("Something failed", KeyError("a bug"))
    assert not caplog.records


def test_a_later_error_at_the_same_address_is_reported_too(cluster, tmp_path):
    source = """
for attempt in range(50):
    try:
        raise ValueError(attempt)
    except ValueError:
        dist.barrier()
"""
    rerun(cluster, write_script(tmp_path, START + source))
    reported = [note.error.message for note in cluster.state.ranks[0].noted(Unwinding)]
    assert reported == [str(attempt) for attempt in range(50)]


@pytest.mark.parametrize(("value", "cause"), [("0", None), ("1", "env-mismatch")])
def test_a_variable_at_its_default_equals_one_that_is_unset(value, cause):
    state = RunState("train.py", "train.py", "cuda", [RankState(0), RankState(1, node=1)])
    for node, facts in enumerate([{"NCCL_P2P_DISABLE": value}, {}]):
        state.apply(Joined(f"host{node}", 1, ""), 0, node=node)
        state.apply(Surveyed(1, None, None, facts, (), None), 0, node=node)
    verdict = judge.Judge().review(state)[1]
    assert (verdict and verdict.cause) == cause
