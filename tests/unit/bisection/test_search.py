from math import log2
from statistics import median

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbdist.bisection.findings import SearchTarget, findings
from nbdist.bisection.headroom import with_headroom
from nbdist.bisection.parameter import Range
from nbdist.bisection.strategy import CONFIRMING_TRIALS, GUIDED_TRIALS, next_value
from nbdist.bisection.trial import Trial, bracket
from nbdist.protocol.trials import Usage
from nbdist.rank.trials.allocations import live_bytes

seeded = settings(derandomize=True, max_examples=200, deadline=None, database=None)


def machine(points, limits, *, profiled=True, usable=1.0):
    """Trials of a run whose live bytes at each point are `fixed + linear·v + square·v²`."""

    def run(value):
        profile = [fixed + linear * value + square * value**2 for fixed, linear, square in points]
        fitted = max(profile) <= min(limits) * usable
        usage = [Usage(max(profile), limit, profile if profiled else ()) for limit in limits]
        return Trial(value, "ok" if fitted else "oom", usage)

    return run


def search(run, low, high, trials=()):
    trials = list(trials)
    while (value := next_value(low, high, trials)) is not None:
        assert low <= value <= high
        assert value not in [trial.value for trial in trials]
        trials.append(run(value))
    return trials


def exhaustive(run, low, high):
    fitting = [value for value in range(low, high + 1) if run(value).outcome == "ok"]
    fits = max(fitting, default=None)
    return fits, None if fits == high else low if fits is None else fits + 1


points = st.tuples(st.integers(1, 10**6), st.integers(0, 10**4), st.sampled_from([0, 0, 1, 30]))
ranges = st.tuples(st.integers(1, 40), st.integers(0, 300)).map(lambda r: (r[0], sum(r)))


@seeded
@given(
    st.lists(points, min_size=1, max_size=4),
    st.lists(st.integers(10**5, 3 * 10**6), min_size=1, max_size=3),
    ranges,
    st.booleans(),
    st.sampled_from([1.0, 0.95, 0.5]),
)
def test_the_boundary_is_that_of_exhaustive_search(points, limits, ends, profiled, usable):
    run = machine(points, limits, profiled=profiled, usable=usable)
    assert bracket(search(run, *ends)) == exhaustive(run, *ends)


@seeded
@given(st.integers(0, 1025), st.randoms(use_true_random=True))
def test_readings_that_lie_cost_a_bounded_number_of_trials(boundary, random):
    def run(value):
        usage = Usage(random.choice([None, 1, 500, 999, 1000]), 1000, [random.randrange(1000)] * 2)
        return Trial(value, "ok" if value <= boundary else "oom", [usage])

    trials = search(run, 1, 1024)
    assert bracket(trials) == exhaustive(run, 1, 1024)
    assert len(trials) <= GUIDED_TRIALS + log2(1024) + 2


@seeded
@given(st.integers(1, 255), st.lists(st.integers(1, 256), max_size=3, unique=True))
def test_values_that_the_user_tried_first_do_not_mislead(boundary, tried):
    run = machine([(1000, 10, 0)], [1000 + 10 * boundary])
    assert bracket(search(run, 1, 256, map(run, tried))) == (boundary, boundary + 1)


FLAT_AT_FIRST = [(4000, 0, 0), (3000, 100, 0), (3500, 20, 0)]
ATTENTION = [(4000, 0, 0), (3000, 10, 1)]


@pytest.mark.parametrize(("points", "most"), [(FLAT_AT_FIRST, 4), (ATTENTION, 7)])
def test_profiles_find_the_boundary_in_few_trials(points, most):
    counts = [len(search(machine(points, [limit]), 1, 256)) for limit in range(4100, 28000, 700)]
    assert median(counts) <= most


def test_a_gpus_history_guides_the_search_though_its_points_shift():
    def on_gpu(limit):
        def run(value):
            forward = [{"action": "alloc", "size": value}] * 100
            scratch = [{"action": "alloc", "size": 0}] * (value % 4)
            backward = [{"action": "free_completed", "size": 100 * value}]
            step = [
                {"action": "segment_alloc", "size": 10**9},
                *[{"action": "alloc", "size": 5}] * 200,
            ]
            profile = live_bytes([*scratch, *forward, *backward, *step], 3000)
            assert max(profile) == 3000 + max(100 * value, 1000)
            outcome = "ok" if max(profile) <= limit else "oom"
            return Trial(value, outcome, [Usage(max(profile), limit, profile)])

        return run

    assert median(len(search(on_gpu(limit), 1, 256)) for limit in range(4100, 9000, 300)) <= 5


def test_peaks_alone_are_enough_when_they_grow_in_line():
    runs = [machine([(3000, 100, 0)], [limit], profiled=False) for limit in range(3500, 28000, 700)]
    assert max(len(search(run, 1, 256)) for run in runs) <= 4


def test_a_value_that_fits_above_one_that_ran_out_is_not_the_answer():
    trials = [Trial(4, "ok"), Trial(5, "oom"), Trial(9, "ok")]
    assert bracket(trials) == (4, 5)
    assert next_value(1, 16, trials) is None


def test_another_kind_of_failure_is_not_an_oom():
    assert bracket([Trial(2, "ok"), Trial(8, "failed"), Trial(9, "hung")]) == (2, None)


@pytest.mark.parametrize(
    ("fixed", "usable", "expected"),
    [(5000, 1.0, 40), (5000, 0.8, 22), (9500, 1.0, None)],
    ids=["roomy", "fragmented", "weights fill it"],
)
def test_headroom_is_a_tenth_of_the_memory_not_of_the_value(fixed, usable, expected):
    run = machine([(fixed, 100, 0)], [10_000], usable=usable)
    assert with_headroom(1, search(run, 1, 256)) == expected


def test_a_trial_that_left_headroom_counts_whatever_the_curves_say():
    """These profiles differ in length, so their curves are drawn on the safe side."""
    usages = {
        2: Usage(880, 1000, [880] * 98),
        3: Usage(950, 1000, [950] * 99),
        4: Usage(960, 1000, [960] * 100),
    }
    trials = [Trial(value, "ok", [usage]) for value, usage in usages.items()]
    assert with_headroom(1, trials) == 2


@seeded
@given(
    st.lists(points, min_size=1, max_size=4),
    st.integers(10**5, 3 * 10**6),
    ranges,
    st.sampled_from(["all", "none", "without the peak"]),
)
def test_the_recommended_value_leaves_what_is_claimed(points, limit, ends, recorded):
    exact = machine(points, [limit])

    def run(value):
        trial = exact(value)
        (usage,) = trial.usage
        profiles = {"all": usage.profile, "none": (), "without the peak": [1000] * 5}
        return Trial(value, trial.outcome, [Usage(usage.peak, limit, profiles[recorded])])

    trials = search(run, *ends)
    assert len(trials) <= GUIDED_TRIALS + log2(ends[1]) + 2 + CONFIRMING_TRIALS
    if recommended := with_headroom(ends[0], trials):
        assert exact(recommended).usage[0].peak <= 0.9 * limit


def conclusion(run, name="batch_size", high=256, current=None):
    return findings(SearchTarget(Range(name, 1, high), "", 0, current), search(run, 1, high))


@pytest.mark.parametrize("high", [2, 256])
@pytest.mark.parametrize(("per_sample", "answer"), [(0, "had no effect"), (4, "Everything fits")])
def test_a_flat_peak_is_not_yet_a_value_without_effect(high, per_sample, answer):
    def run(value):
        return Trial(value, "ok", [Usage(500, 1000, requested=10**6 + per_sample * value)])

    assert answer in conclusion(run, high=high)[0]


@pytest.mark.parametrize(
    ("name", "current", "advice"),
    [
        ("batch_size", 64, "keep the effective batch of batch_size=64, use batch_size=8 and"),
        ("batch_size", 113, "close to the effective batch of batch_size=113, use batch_size=9 and"),
        ("batch_size", 1024, "slow way back"),
        ("batch_size", None, None),
        ("batch_size", 8, None),
        ("eval_batch_size", 64, None),
        ("seq_len", 64, None),
    ],
)
def test_accumulation_is_advised_only_to_keep_the_users_own_batch(name, current, advice):
    lines = conclusion(machine([(0, 1000, 0)], [10_000]), name, current=current)
    assert f"Recommended: {name}=9" in lines[1]
    told = [line for line in lines if "accumulation" in line]
    assert [advice in line for line in told] == ([True] if advice else [])
