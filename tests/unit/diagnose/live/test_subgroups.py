"""Four ranks that stand still, some in a subgroup's call and the rest in the whole world's."""

from collections import Counter

import pytest

from nbdist.diagnose.live import Judge
from nbdist.protocol import events as ev
from nbdist.protocol.records import Collective, Frame, Group, RankMemory
from tests.unit.diagnose.live.fed import run_of, tell

# By letter: the group, the operation and the line.
CALLS = {"s": ("sub", "all_reduce", 10), "w": ("world", "barrier", 11)}


def verdict_on(members, *histories, seconds=5, hang_timeout=None, **subgroup_call):
    state = run_of(4, "cpu")
    for name, ranks in (("sub", members), ("world", (0, 1, 2, 3))):
        tell(state, 0, ev.GroupJoined(Group(name, name, ranks, "gloo", 30)))
    for rank, history in enumerate(histories):
        counts, calls = Counter(), []
        for group, op, line in map(CALLS.get, history):
            counts[group] += 1
            fields = {"guarded": True, **subgroup_call} if group == "sub" else {}
            where = Frame("train.py", line, "main", user=True)
            calls.append(Collective(group, counts[group], op, where=where, **fields))
        tell(state, rank, ev.RankStatus(None, 0, RankMemory(), tuple(calls)))
        tell(state, rank, ev.RankStatus(None, 0, RankMemory(), blocked=True))
    state.advance(seconds)
    return Judge(hang_timeout).review(state)[1]


CASES = {
    "one of three skips": ((0, 1, 2), ["swsws", "swsww", "swsws", "www"], [1]),
    "one of three skips the first call": ((0, 1, 2), ["s", "w", "s", "w"], [1]),
    "two of three skip": ((0, 1, 2), ["swsws", "swsww", "swsww", "www"], [1, 2]),
    "one of two skips": ((0, 1), ["sws", "sww", "ww", "ww"], [1]),
    "one of two skips a periodic call": ((0, 1), ["swwswws", "swwswww", "wwwww", "wwwww"], [1]),
    "one of three makes a call alone": ((0, 1, 2), ["wws", "www", "www", "www"], [0]),
}


@pytest.mark.parametrize("name", CASES)
def test_the_member_that_strays_is_blamed(name):
    members, histories, culprits = CASES[name]
    verdict = verdict_on(members, *histories)
    assert (verdict.outcome, verdict.ranks) == ("hung", culprits)


def test_a_call_that_will_time_out_is_no_deadlock_until_it_has_failed_to():
    histories = ((0, 1), "s", "w", "w", "w")
    assert verdict_on(*histories, gives_up_after=30, seconds=32) is None
    assert verdict_on(*histories, gives_up_after=30, seconds=60).outcome == "hung"
