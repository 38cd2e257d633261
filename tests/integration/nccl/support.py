import time

import pytest

from tests.support import marked_line

ON_BOTH_BACKENDS = [pytest.mark.gpu(count=2), pytest.mark.nccl]
WATCHDOG_ACTS_WITHIN = 3  # seconds, with the setting in PRELUDE


def switch(*settings):
    """One of the ways in which real NCCL may behave."""
    return pytest.param(settings, marks=pytest.mark.simulated, id=",".join(settings))


AS_IT_IS = pytest.param((), id="default")


def outcome_of(cluster):
    """The outcome, the cause and the culprits, once the verdict points at the marked line."""
    line = marked_line(cluster.spec.program.target)

    def points_there(state):
        verdict = state.verdict
        return verdict and verdict.location and verdict.location.line == line

    assert cluster.wait_for(points_there, 10), cluster.why()
    verdict = cluster.why()
    return verdict.outcome, verdict.cause, verdict.ranks


def outlives_the_watchdog(cluster, rank, timeout=0):
    time.sleep(timeout + WATCHDOG_ACTS_WITHIN)
    return cluster.eval("rank", [rank]) == [rank]
