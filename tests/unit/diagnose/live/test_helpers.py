"""Rank 0 alone calls a helper that makes a collective."""

import pytest

from nbdist.diagnose.live import Judge
from nbdist.protocol import events as ev
from nbdist.protocol.records import Collective, Frame, Group, RankMemory
from nbdist.protocol.routes import Guard, Place, RouteTaken
from tests.unit.diagnose.live.fed import run_of, tell

HELPER, IF, CALLER = (Frame("train.py", line, "main", user=True) for line in (4, 8, 9))
ROUTE = Place(CALLER, guards=(Guard("if", IF, "rank"),)), Place(HELPER)


@pytest.mark.parametrize(("ranks", "position"), [(2, "training"), (4, "training"), (2, "")])
def test_the_fix_names_the_if_when_the_others_have_finished(ranks, position):
    state = run_of(ranks, "cpu")
    tell(state, 0, ev.GroupJoined(Group("0", "0", tuple(range(ranks)), "gloo", 30)))
    call = Collective("0", 1, "all_reduce", where=HELPER, guarded=True, position=position, route=1)
    tell(state, 0, RouteTaken(1, ROUTE), ev.RankStatus(None, 0, RankMemory(), (call,)))
    tell(state, 0, ev.RankStatus(None, 0, RankMemory(), blocked=True))
    for rank in range(1, ranks):
        tell(state, rank, ev.Finished())
    state.advance(5)
    verdict = Judge().review(state)[1]
    assert "call at train.py:9 out of its `if` on the rank at train.py:8" in verdict.fixes[0]
    if position:  # a cell's call has none
        assert (verdict.ranks, verdict.location.line) == ([0], IF.line)
