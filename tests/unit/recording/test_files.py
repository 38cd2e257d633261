"""A recording that is whole, cut off, damaged, too large or none at all."""

import gzip
import os
import pickle
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nbdist
from nbdist.api.cluster import core_of
from nbdist.common.secrets import Secrets
from nbdist.protocol import events as ev
from nbdist.protocol import run_events as run
from nbdist.protocol.records import Error
from nbdist.protocol.source import FrameKey, FrameVariables, Variable
from nbdist.protocol.verdict import Verdict
from nbdist.recording import container, writing
from nbdist.recording.reading import read_recording
from nbdist.recording.writing import Recorder
from nbdist.views import html
from tests.replay import contents
from tests.support import BIN
from tests.unit.recording.runs import WHERE, healthy_run, record

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    file = tmp_path_factory.mktemp("recordings") / "whole.nbdist"
    record(file, healthy_run(steps=24))
    return file


def opened(folder, data):
    file = folder / "other.nbdist"
    file.write_bytes(data)
    return nbdist.open_run(file)


def assert_ends_early(cluster, whole):
    verdict, rows = cluster.why(), cluster.timeline().rows
    assert verdict.outcome == "suspect"
    assert "ends early" in verdict.summary
    expected = nbdist.open_run(whole).timeline().rows
    assert all(row in expected for row in rows)
    return len(rows)


def test_a_whole_one_is_ok(whole):
    cluster = nbdist.open_run(whole)
    assert (cluster.why().outcome, cluster.state.status) == ("ok", "finished")
    assert len(cluster.timeline().rows) == 48


def test_cut_in_its_header_or_between_blocks_it_opens_up_to_there(whole):
    data, ends = whole.read_bytes(), []
    with whole.open("rb") as file:
        ends = [file.tell() for _ in container.members(file)]
    cuts = [*range(ends[0]), *ends[:-1], len(data) - 1]
    rows = [assert_ends_early(opened(whole.parent, data[:cut]), whole) for cut in cuts]
    assert rows == sorted(rows)
    assert (rows[0], rows[-1]) == (0, 48)


@seeded
@given(st.data())
def test_cut_at_any_byte_it_is_never_ok(whole, draws):
    data = whole.read_bytes()
    cut = draws.draw(st.integers(0, len(data) - 1))
    assert_ends_early(opened(whole.parent, data[:cut]), whole)


@seeded
@given(st.data())
def test_a_changed_byte_never_changes_what_is_shown(whole, draws):
    data = bytearray(whole.read_bytes())
    data[draws.draw(st.integers(0, len(data) - 1))] ^= draws.draw(st.integers(1, 255))
    try:
        cluster = opened(whole.parent, data)
    except nbdist.NbdistError as error:
        assert "is not a recording of nbdist, or its first bytes are damaged" in str(error)
        return
    if cluster.why().outcome == "ok":  # gzip does not check a member's time and system
        assert cluster.timeline().rows == nbdist.open_run(whole).timeline().rows
    else:
        assert_ends_early(cluster, whole)


def test_a_failure_before_the_cut_stays_the_verdict(tmp_path):
    failure = Verdict(outcome="failed", cause="user-error", summary="Rank 1 raised.")
    record(tmp_path / "a", [*healthy_run(4), run.Entry(9, 0, None, run.Judged([], failure))])
    verdict = opened(tmp_path, (tmp_path / "a").read_bytes()[:-5]).why()
    assert (verdict.outcome, verdict.cause) == ("failed", "user-error")
    assert "ends early" in verdict.evidence[0]


@pytest.mark.parametrize(
    "block",
    [
        pickle.dumps(os.getpid),
        b"\x91" * 100_000,
        container.framing.encode([(1.0, 0, 99, ev.Resumed())]),
        container.framing.encode([(1.0, 0, None, run.RanksExpected(10**12))]),
    ],
    ids=["pickle", "nested", "no such rank", "too many ranks"],
)
def test_a_block_that_nbdist_did_not_write_ends_it(whole, block):
    cluster = opened(whole.parent, whole.read_bytes() + gzip.compress(block))
    assert assert_ends_early(cluster, whole) == 48
    assert f"damaged from byte {whole.stat().st_size:,}" in cluster.why().evidence[0]


def test_a_member_is_not_inflated_past_the_limit(tmp_path):
    (tmp_path / "a").write_bytes(gzip.compress(bytes(2**20)))
    with (tmp_path / "a").open("rb") as file, pytest.raises(container.Damaged):
        container.next_member(file, largest=2**20 - 1)


def test_what_is_no_recording_is_refused_by_its_cause(tmp_path, whole):
    newer = container.header_member(container.Header(container.VERSION + 1))
    for data, cause in [
        (b"Traceback (most recent call last):\n", "For a log, use %dist_explain"),
        (gzip.compress(b'{"version": 1}'), "is not a recording"),
        (gzip.compress(b"a compressed log")[:-9], "is not a recording"),
        (newer, "pip install --upgrade nbdist"),
    ]:
        with pytest.raises(nbdist.NbdistError, match=cause):
            opened(tmp_path, data)
    os.truncate(tmp_path / "other.nbdist", container.LARGEST_FILE + 1)
    os.mkfifo(tmp_path / "pipe")
    names = {"other.nbdist": "at most 2.0 GiB", "pipe": "is not a file", "none": "No such file"}
    for name, cause in names.items():
        with pytest.raises(nbdist.NbdistError, match=cause):
            nbdist.open_run(tmp_path / name)


@pytest.mark.parametrize("call", [nbdist.open_run, nbdist.explain, lambda f: nbdist.diff(f, f)])
def test_a_tilde_with_no_such_user_is_a_missing_file(call):
    with pytest.raises(nbdist.NbdistError, match="~no-such-user"):
        call("~no-such-user/run.nbdist")


def test_no_file_is_overwritten(whole):
    before = whole.read_bytes()
    with pytest.raises(nbdist.NbdistError, match="exists already"):
        nbdist.open_run(whole).save(whole)
    with pytest.raises(nbdist.NbdistError, match="exists already"):
        nbdist.launch("train.py", record=whole)
    assert whole.read_bytes() == before


def test_it_has_no_ranks_to_move(whole):
    cluster = nbdist.open_run(whole)
    for call in (
        cluster.resume,
        cluster.restart,
        lambda: cluster.eval("1"),
        lambda: cluster.debug(0),
    ):
        with pytest.raises(nbdist.NbdistError, match="no ranks to"):
            call()
    with pytest.raises(nbdist.NbdistError, match="no ranks to"):
        nbdist.bisect("batch_size=1..4")


def test_a_long_run_is_condensed_and_shows_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "EXACT_EVENTS", 100)
    monkeypatch.setattr("nbdist.state.steps.KEPT_BY_ALL_RANKS", 400)
    live, _ = record(tmp_path / "a", healthy_run(3000), every=lambda _: 30)
    again = read_recording(tmp_path / "a").state
    assert again.version < live.version / 10
    for rank, own in zip(again.ranks, live.ranks, strict=True):
        assert (rank.step, rank.memory, rank.where) == (own.step, own.memory, own.where)
        assert (rank.output.lines(), rank.output.count) == (own.output.lines(), own.output.count)
        steps, expected = again.steps.ranks[rank.rank], live.steps.ranks[rank.rank]
        assert contents(steps.records) == contents(expected.records)


def test_near_its_limit_it_keeps_room_for_how_the_run_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(container, "LARGEST_FILE", 20_000)
    monkeypatch.setattr(writing, "RESERVE", 10_000)
    failed = ev.Failed(Error("ValueError", "a bad batch"), "training")
    _, told = record(tmp_path / "a", [*healthy_run(400), run.Entry(200, 0, 1, failed)])
    recording = read_recording(tmp_path / "a")
    assert recording.verdict is not None
    assert recording.state.ranks[1].failure == failed
    assert "near its limit" in told[0]
    assert "near its limit" in recording.state.notices[0]


def test_a_full_temporary_folder_leaves_the_users_file_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "KEPT_IN_MEMORY", 100)
    monkeypatch.setattr("tempfile.TemporaryFile", lambda **_: Path("/dev/full").open("r+b"))  # noqa: SIM115
    _, told = record(tmp_path / "a", [*healthy_run(4), *healthy_run(8)])
    recording = read_recording(tmp_path / "a")
    assert (told, recording.verdict.outcome) == ([], "ok")


def test_a_value_that_turns_out_to_be_secret_is_taken_out_of_the_file(tmp_path):
    secrets, file = Secrets(), tmp_path / "a"
    recorder = Recorder(lambda: secrets, print)
    recorder.write_to(file)
    for entry in [*healthy_run(4), run.Entry(2, 0, 1, ev.Output("using s3cr3t-value\n"))]:
        recorder.hear(entry)
        recorder.flush()
    assert b"s3cr3t-value" in gzip.decompress(file.read_bytes())
    secrets.add(["s3cr3t-value"])
    for half in ("and s3cr3t", "-value again\n"):
        recorder.hear(run.Entry(3, 0, 1, ev.Output(half)))
    recorder.flush()
    recorder.close_file()
    assert b"s3cr3t" not in gzip.decompress(file.read_bytes())
    state = read_recording(file).state
    assert len(state.ranks[1].output.lines()) == 2
    assert state.steps.ranks[0].count == 4


def test_its_text_stays_text(tmp_path):
    markup = "<img src=x onerror=alert(1)>"
    frame = WHERE.__class__(markup, 1, markup, markup, user=True)
    variables = FrameVariables(frame, FrameKey(markup, markup, 0), (Variable(markup, markup, ""),))
    frames = run.FramesRead((run.Stack(markup, (frame,)),), (variables,))
    record(tmp_path / markup, [*healthy_run(4), run.Entry(2, 0, 1, frames)])
    page = "".join(html.sections(core_of(nbdist.open_run(tmp_path / markup)).state).values())
    assert "<img" not in page
    assert page.count("&lt;img") > 4


def test_a_jobs_recording_names_the_job_and_not_its_launcher(tmp_path):
    in_job = run.Entry(2, 0, None, run.InJob("train.sh", "bash train.sh", ""))
    record(tmp_path / "a", [*healthy_run(4), in_job])
    with pytest.raises(nbdist.NbdistError, match=r"`%dist_launch bash train\.sh` starts"):
        nbdist.open_run(tmp_path / "a").resume()


def test_a_verdict_that_meets_a_full_disk_says_so(tmp_path):
    record(tmp_path / "a", healthy_run(4))
    with Path("/dev/full").open("w") as full:
        line = [BIN / "nbdist", "open", tmp_path / "a"]
        done = subprocess.run(line, stdout=full, stderr=subprocess.PIPE, text=True, check=False)
    assert done.returncode == 2
    assert done.stderr.endswith("(No space left on device): free some space.\n")
