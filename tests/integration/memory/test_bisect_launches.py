"""Searches that relaunch a real script on real ranks."""

import json
import threading
from dataclasses import replace
from pathlib import Path

import pytest

import nbdist
from nbdist import NbdistError
from nbdist.api import searches
from nbdist.bisection.safety import beside_others, neighbours
from nbdist.cluster import LiveCore
from nbdist.launching import LaunchOptions, resolve
from tests.standins.nvml import GIB, FakeGpu
from tests.support import launch, rerun, run_command

SCRIPT = Path(__file__).with_name("bisected.py")
MIB = 2**20


def bisect(span, *args, memory_limit=12 * MIB, device="cpu", **options):
    command = [str(SCRIPT), *map(str, args)]
    return nbdist.bisect(span, command, device=device, memory_limit=memory_limit, **options)


def outcomes(search):
    return {trial.value: trial.outcome for trial in search.trials}


def wait_until(search, condition):
    changed = threading.Event()
    search.watch(changed.set)
    while not condition():
        assert changed.wait(300)
        changed.clear()


@pytest.fixture(scope="module")
def referee():
    """Ordinary runs, which know nothing of the search. It is not the current launch."""
    spec = resolve([str(SCRIPT)], LaunchOptions(nproc=2, device="cpu", warm=True))
    with LiveCore(spec) as cluster:
        yield cluster


@pytest.mark.parametrize(
    ("wrap", "limits", "culprits"),
    [
        ("ddp", {None: 12 * MIB}, {0, 1}),
        ("fsdp", {None: 9 * MIB}, {0, 1}),
        ("ddp", {1: 10 * MIB}, {1}),
    ],
    ids=["ddp", "fsdp2", "one smaller rank"],
)
def test_the_boundary_is_that_of_exhaustive_search(referee, wrap, limits, culprits):
    search = bisect("batch_size=1..256", "--wrap", wrap, "--batch-size", 64, memory_limit=limits)

    causes = [
        rerun(referee, SCRIPT, "--wrap", wrap, "--batch-size", size, memory_limits=limits).cause
        for size in range(1, search.fails + 2)
    ]
    assert causes == [None] * search.fits + ["device-oom"] * 2
    assert (search.status, len(search.trials) <= 5) == ("done", True), search.trials
    failure = next(trial for trial in search.trials if trial.value == search.fails)
    assert failure.ranks and set(failure.ranks) <= culprits
    assert search.recommended < search.fits
    assert "multiply the gradient accumulation steps by" in " ".join(search.findings())


@pytest.mark.gpu(count=2)
@pytest.mark.exhaustive
def test_the_boundary_on_gpus_holds_in_ordinary_runs(trainings_on):
    """The allocator's segments make memory jump, so only the boundary itself is certain."""
    limits, referee = {0: 512 * MIB, 1: 80 * MIB}, trainings_on("cuda").cluster
    referee.release()
    search = bisect("batch_size=1..256", memory_limit=limits, device="cuda")
    assert (search.status, search.fails) == ("done", search.fits + 1), search.findings()
    assert all(trial.usage[1].profile for trial in search.trials if trial.outcome == "ok")

    options = {"device": "cuda", "memory_limits": limits}
    fits, fails = (
        rerun(referee, SCRIPT, "--batch-size", size, **options)
        for size in (search.fits, search.fails)
    )
    referee.release()
    assert (fits.outcome, fails.cause, fails.ranks) == ("ok", "device-oom", [1])


def test_the_last_launch_is_searched_harmlessly_and_a_failure_opens(tmp_path):
    checkpoint = tmp_path / "last.pt"
    checkpoint.write_text("a week of training")
    arguments = ("--output-dir", tmp_path, "--save", checkpoint)
    with launch(SCRIPT, *arguments, memory_limit=12 * MIB) as cluster:
        search = nbdist.bisect("env:BATCH=1..64")
        assert cluster.state.stopped
    assert search.fails == search.fits + 1
    assert [path.name for path in tmp_path.iterdir()] == ["last.pt"]
    assert checkpoint.read_text() == "a week of training"

    with launch(SCRIPT, warm=False) as later:
        with pytest.raises(NbdistError, match=r"would end bisected\.py.*%dist_stop"):
            search.open()
        assert not later.state.stopped

    with search.open() as opened:
        assert opened is nbdist.current()
        verdict = opened.why()
        failure = next(trial for trial in search.trials if trial.value == search.fails)
        assert (verdict.cause, verdict.stage) == ("device-oom", failure.stage)
        assert opened.eval("args.batch_size", verdict.ranks[:1]) == [search.fails]


def test_a_search_is_steered_in_the_background():
    options = LaunchOptions(device="cpu", memory_limits={None: 12 * MIB})
    search = searches.prepare("batch_size=1..256", [str(SCRIPT), "--stall-above", "99"], options)
    for value in (1, 50):
        search.try_value(value)
    search.wait()
    assert (search.status, outcomes(search)) == ("paused", {1: "ok", 50: "oom"})

    search.try_value(100)
    wait_until(search, lambda: search.trying == 100)
    search.stop()
    assert (search.status, search.fits, search.fails) == ("stopped", 1, 50)
    assert search.findings() == ["So far, batch_size=1 fits and 50 runs out of memory."]
    with pytest.raises(NbdistError, match="from 1 to 256"):
        search.try_value(300)


def test_another_failure_stops_the_search_with_its_verdict():
    options = ("--json", "--device", "cpu", "--memory-limit", "1GiB")
    done = run_command("bisect", *options, "batch-size=1..8", SCRIPT, "--bug-above", 2)
    result = json.loads(done.stdout)
    assert (done.returncode, result["fits"], result["fails"]) == (1, 2, None)
    assert [trial["outcome"] for trial in result["trials"]] == ["ok", "failed"]
    assert len(result["trials"][0]["peak_bytes"]) == 2
    assert result["verdict"]["cause"] == "user-error"
    assert "a bug of the script's own" in done.stderr
    assert "Trackers and hub pushes are off" in done.stderr


@pytest.mark.parametrize(("batch_size", "outcome"), [(1, "ok"), (64, "oom")])
def test_a_value_without_effect_gets_no_boundary(batch_size, outcome):
    search = bisect("unused=1..256", "--batch-size", batch_size)
    assert set(outcomes(search).values()) == {outcome}
    assert (search.status, search.fits, search.fails) == ("failed", None, None)
    assert search.findings()[0].startswith("unused had no effect")


def test_a_config_that_the_command_does_not_name_is_edited_or_refused(tmp_path):
    config = tmp_path / "config"
    config.write_text("[train]\nbatch_size = 3\n")
    search = bisect("batch_size=1..64", "--in-folder", tmp_path)
    assert (search.status, search.fails) == ("done", search.fits + 1), search.findings()
    assert any(str(config) in notice for notice in search._core.notices)
    assert config.read_text() == "[train]\nbatch_size = 3\n"

    config.write_text("<rows>3</rows>")  # and the script has no such option
    with pytest.raises(NbdistError, match=f"rows cannot be passed .* {config}, where"):
        bisect("rows=1..64", "--in-folder", tmp_path)


def test_when_nothing_fits_it_says_what_would():
    search = bisect("batch_size=1..8", memory_limit=4 * MIB)
    assert (search.status, search.fits, search.fails) == ("done", None, 1)
    # Weights, buckets, gradients and two moments of 1 MiB each, and hardly any activations.
    answer, need, *remedies = search.findings()
    assert answer.startswith("Nothing fits")
    assert need == "It needs at least 5.0 MiB, against the 4.0 MiB that it has."
    told = " ".join(remedies)
    assert "FSDP: that saves about 2.8 MiB." in told
    assert "bf16 instead of fp32: that saves 2.5 MiB." in told
    assert "checkpointing" not in told and "Halve" not in told


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["batch_size=1..8"], "--memory-limit"),
        (["batch_size=8..1", "--memory-limit", "1GiB"], "write batch_size=1..8"),
        (["batch_size=1..8", "--steps", "0"], "--steps"),
    ],
)
def test_a_wrong_call_starts_nothing(words, complaint):
    done = run_command("bisect", "--device", "cpu", *words, SCRIPT)
    assert (done.returncode, done.stdout) == (2, "")
    assert complaint in done.stderr


def test_a_card_in_use_is_searched_with_room_left_for_its_user(nvml):
    nvml.stage(FakeGpu(), FakeGpu(processes={8812: 33 * GIB}))
    spec = replace(resolve([str(SCRIPT)], LaunchOptions(device="cpu")), device="cuda")
    shared = beside_others(spec)
    assert shared.leave_room
    assert shared.notices[-1].startswith("GPU 1 is also used by pid 8812")
    assert not beside_others(replace(spec, nproc=1)).leave_room
    assert not neighbours(spec, ours={8812})
