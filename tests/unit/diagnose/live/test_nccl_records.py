"""NCCL calls only enqueue, so these ranks have all run on to some later `.item()`."""

import pytest

from nbdist.diagnose.live import Judge
from nbdist.diagnose.live.hangs import whereabouts
from nbdist.protocol import events as ev
from nbdist.protocol.records import Collective, Frame, Group, RankMemory
from nbdist.state import RankState, RunState

ITEM = Frame("train.py", 99, "main", "loss.item()", user=True)


def call(group, seq, line, op="all_reduce", **fields):
    where = Frame("train.py", line, "main", user=True)
    fields = {"shapes": ((8,),), "dtype": "float32", "enqueued": True, **fields}
    return Collective(group, seq, op, where=where, position="training", **fields)


def state_of(*histories, moving=(), suspended=(), gpus_at=None):
    ranks = tuple(range(len(histories)))
    state = RunState("train.py", "train.py", "cuda", [RankState(rank) for rank in ranks])
    for rank, calls in enumerate(histories):
        events = [ev.GroupJoined(Group(name, name, ranks, "nccl", 600)) for name in "ab"]
        events += [ev.Resumed(), ev.RankStatus(ITEM, 5, RankMemory(), tuple(calls))]
        blocked = rank not in moving
        unfinished = None if gpus_at is None else calls[gpus_at]
        events.append(ev.RankStatus(ITEM, 5, RankMemory(), (), blocked, unfinished))
        for event in events:
            state.apply(event, 0, rank=rank)
    state.apply(ev.Joined("host", 1, ""), 0)
    state.apply(ev.Sampled(1, 1, dict.fromkeys(ranks, 1), suspended=suspended), 0)
    return state


def review(*histories, seconds=(3,), hang_timeout=None, **ranks):
    state, judge = state_of(*histories, **ranks), Judge(hang_timeout)
    for state.now in seconds:
        waits, verdict = judge.review(state)
    return waits, verdict


def test_the_line_is_the_collectives_and_not_the_later_item():
    usual = [call("a", 1, 10), call("a", 2, 10), call("a", 3, 10)]
    stray = [call("a", 1, 10), call("a", 2, 20, "broadcast", peer=0), call("a", 3, 10)]
    _, verdict = review(usual, stray, usual)
    assert (verdict.outcome, verdict.ranks, verdict.location.line) == ("hung", [1], 20)


def test_opposite_orders_deadlock_the_streams_although_the_counts_agree():
    forwards = [call("a", 1, 10), call("b", 1, 11)]
    _, verdict = review(forwards, forwards, forwards[::-1])
    assert (verdict.outcome, verdict.ranks, verdict.location.line) == ("hung", [2], 11)


def test_opposite_orders_of_asynchronous_calls_are_not_accused():
    forwards = [call("a", 1, 10, asynchronous=True), call("b", 1, 11, asynchronous=True)]
    assert review(forwards, forwards[::-1]) == ([], None)
    assert review(forwards, forwards[::-1], gpus_at=1) == ([], None)


def test_a_rank_that_ran_ahead_waits_in_its_first_unmatched_call():
    ahead = [call("a", seq, 10 + seq) for seq in range(1, 6)]
    (wait,), verdict = review(ahead, ahead[:2])
    assert (wait.ranks, wait.missing, wait.call.seq, verdict) == ((0,), (1,), 3, None)


def test_the_groups_timeout_blames_the_rank_that_was_busy():
    _, verdict = review([call("a", 1, 10)], [], moving=[1], seconds=(1, 602))
    assert (verdict.cause, verdict.ranks) == ("collective-timeout", [1])


def test_a_rank_that_was_suspended_after_it_joined_is_the_one_awaited():
    joined = [[call("a", 1, 10)]] * 3
    (wait,), verdict = review(*joined, suspended=(1,))
    assert (wait.ranks, wait.missing, verdict) == ((0, 2), (1,), None)
    verdict = review(*joined, suspended=(1,), seconds=(1, 602), gpus_at=0)[1]
    assert (verdict.cause, verdict.ranks) == ("collective-timeout", [1])
    assert "kill -CONT" in verdict.fixes[0]


def test_a_rank_that_is_killed_while_suspended_reads_as_dead():
    state = RunState("train.py", "train.py", "cuda", [RankState(0)])
    state.apply(ev.Joined("host", 1, ""), 0)
    state.apply(ev.Sampled(1, 1, {0: 1}, suspended=(0,)), 0)
    assert whereabouts(state, [0]) == ["rank 0: suspended by a signal or a debugger"]
    state.apply(ev.Exited(-9), 1, rank=0)
    assert whereabouts(state, [0]) == ["rank 0: dead"]


def test_large_sends_in_a_cycle_deadlock_and_small_ones_may_be_buffered():
    def exchange(elements):
        sizes = {"shapes": ((elements,),)}
        return [
            [
                call("a", 1, 10, "send", peer=peer, **sizes),
                call("a", 1, 11, "recv", peer=peer, **sizes),
            ]
            for peer in (1, 0)
        ]

    assert review(*exchange(10**8))[1].ranks == [0, 1]
    assert review(*exchange(8))[1] is None
    assert review(*exchange(8), gpus_at=0)[1].ranks == [0, 1]


def test_ranks_that_all_joined_suggest_the_transport_while_their_gpus_are_in_the_call():
    joined = [[call("a", 1, 10), call("a", 2, 11)]] * 2
    assert review(*joined, seconds=(599,), gpus_at=0)[1] is None
    for verdict in (
        review(*joined, seconds=(601,), gpus_at=0)[1],
        review(*joined, hang_timeout=2, gpus_at=0)[1],
    ):
        assert (verdict.cause, verdict.confidence) == ("nccl-transport", "likely")
        assert verdict.location.line == 10
    assert review(*joined, seconds=(700,), hang_timeout=20)[1] is None


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (call("a", 1, 10), call("a", 1, 10)),
        (call("a", 1, 10, "recv", peer=1), call("a", 1, 11, "send", peer=0)),
    ],
)
@pytest.mark.parametrize("paused", [True, False])
def test_the_transport_gets_its_whole_timeout_after_a_late_rank_has_joined(first, second, paused):
    state, judge = state_of([first], [], moving=[1]), Judge()
    state.apply(ev.RankStatus(ITEM, 5, RankMemory(), (), True, first), 0, rank=0)
    if paused:
        state.ranks[1].enter("paused", 0)
    state.apply(ev.Resumed(), 900, rank=1)
    before = judge.review(state)[1]
    assert (before and before.cause) == (None if paused else "collective-timeout")

    state.apply(ev.RankStatus(ITEM, 5, RankMemory(), (second,)), 900, rank=1)
    after = judge.review(state)[1]
    assert (after and (after.outcome, after.cause)) == (before and ("suspect", before.cause))
    state.advance(1501)
    assert judge.review(state)[1].cause == "nccl-transport"


def test_a_rank_that_computes_after_a_completed_call_is_slow_and_not_disconnected():
    first, second = call("a", 1, 10), call("a", 2, 11)
    verdict = review([first], [first, second], gpus_at=-1, seconds=(601,))[1]
    assert (verdict.cause, verdict.ranks) == ("collective-timeout", [0])


def test_calls_that_a_report_left_out_make_no_deadlock():
    calls = [call("a", 1, 10), call("a", 2, 10), call("b", 1, 11), call("a", 3, 10)]
    assert review([calls[0], *calls[2:]], calls) == ([], None)
