"""Files, streams, refusals, and logs too large to keep."""

import gzip
import io
import lzma
import random
import tarfile

import pytest

from nbdist import NbdistError, explain
from nbdist.diagnose.logs.text import reading
from nbdist.diagnose.logs.text.excerpt import sift
from tests.unit.diagnose.logs.samples import out_of_memory, summary, traceback, watchdog

FAILURE = traceback("KeyError: 'label'", rank=1)
NOISES = {
    "steps": lambda n: f"step {n} took {n % 97} ms\n",
    "warnings": lambda n: f"WARNING: sample {n} skipped after ValueError: bad image {n:x}\n",
    "words": lambda n: "".join(random.Random(n).choices("ghijklmnop ", k=60)) + "\n",
    "blank lines": lambda n: "\n" * 20,
    "one line": lambda n: f"token{n} ",
    "a progress bar": lambda n: f"\rMap:  1%|█         | {n}/999999 [00:01<00:02]",
}


def tar_bytes():
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("train.log"))
    return packed.getvalue()


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "empty"),
        (b" \r\n\t\n", "empty"),
        (gzip.compress(b""), "empty"),
        (random.Random(0).randbytes(4000), "binary"),
        (gzip.compress(random.Random(0).randbytes(4000)), "binary"),
        (b"\xff\xfe" + random.Random(0).randbytes(4000), "binary"),
        (bytes(4000), "binary"),
        (b"\x89PNG\r\n\x1a\n", "binary"),
        (tar_bytes(), "unpack it"),
        (b"\x1f\x8b" + b"not really gzip", "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refuses_what_is_no_log(data, reason):
    with pytest.raises(NbdistError, match=reason):
        explain(io.BytesIO(data))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_refuses_too_much_even_when_it_is_packed(tmp_path, monkeypatch, pack):
    monkeypatch.setattr(reading, "MAX_BYTES", 100_000)
    (tmp_path / "log").write_bytes(pack(b"step\n" * 100_000))
    with pytest.raises(NbdistError, match="more than 2 GB"):
        explain(tmp_path / "log")


def test_refuses_wrong_calls(tmp_path):
    for files, reason in [
        ([], "no log"),
        ([tmp_path], "folder"),
        ([tmp_path / "gone.log"], "No such file"),
        ([FAILURE], "text="),
    ]:
        with pytest.raises(NbdistError, match=reason):
            explain(*files)


@pytest.mark.parametrize(
    "data",
    [
        gzip.compress((FAILURE + "more\n" * 50).encode())[:-10],
        lzma.compress(FAILURE.encode()),
        ("训练失败，请看日志\n" + FAILURE).encode("gbk"),
        bytes(300) + FAILURE.encode(),
    ],
    ids=["gzip cut short", "xz", "GBK", "a hole"],
)
def test_reads_what_is_left_of_a_log(data):
    assert explain(io.BytesIO(data)).summary == "Rank 1 raised KeyError: 'label'"


def test_files_are_one_run_and_their_names_give_the_ranks(tmp_path):
    logs = [
        "RuntimeError: Timed out waiting 1000ms for recv operation to complete",
        "",
        "KeyError: 1",
    ]
    for rank, log in enumerate(logs):
        (tmp_path / f"rank{rank}.log").write_text(log and traceback(log))
    verdict = explain(*sorted(tmp_path.iterdir()))
    assert (verdict.cause, verdict.ranks, verdict.also) == ("user-error", [2], [])
    assert verdict.evidence[0] == f"{tmp_path / 'rank2.log'}:4 (rank 2): KeyError: 1"


def test_the_node_that_knows_the_cause_wins(tmp_path):
    (tmp_path / "a.log").write_text(watchdog(0) + summary((0, -6)))
    (tmp_path / "b.log").write_text(traceback(out_of_memory(own=78, free=0)) + summary((9, 1)))
    verdict = explain(tmp_path / "a.log", tmp_path / "b.log")
    assert (verdict.cause, verdict.ranks) == ("device-oom", [9])


@pytest.mark.parametrize("noise", NOISES)
def test_finds_a_failure_in_the_middle_of_a_large_log(noise):
    half = "".join(map(NOISES[noise], range(20_000)))
    half *= 1 + 1_500_000 // len(half)
    failure = FAILURE if "\n" in half else FAILURE.replace("\n", " ")
    verdict = explain(text=half + failure + half)
    assert (verdict.cause, verdict.ranks, verdict.location.line) == ("user-error", [1], 12)
    number = half.count("\n") + max(1, failure.count("\n"))
    assert verdict.evidence[0].startswith(f"line {number} ")


def test_finds_a_sign_with_no_word_of_trouble_in_it():
    half = "".join(map(NOISES["steps"], range(80_000)))
    assert explain(text=f"{half}GPU has fallen off the bus\n{half}").cause == "gpu-hardware-fault"


def test_the_sieve_keeps_a_bounded_amount():
    lines = (
        f"{NOISES['words'](n)[:30]}Error {NOISES['words'](-n)}".encode() for n in range(30_000)
    )
    assert sum(len(passage.text) for passage in sift(lines, 100_000)) < 330_000


@pytest.mark.parametrize(
    "save", [lambda text: text.encode("utf-32"), lambda text: bytes(4096) + text.encode()]
)
def test_reads_utf_32_and_a_log_that_starts_with_a_hole(save):
    log = (
        'Traceback (most recent call last):\n  File "a.py", line 7, in <module>\nKeyError: 1\n' * 9
    )
    assert explain(io.BytesIO(save(log))).location.line == 7
