"""Files that look like flight-recorder dumps. The integration tests have torch's own."""

import os
import pickle

import pytest

import nbdist
from nbdist.inspection import dumps


class Call:
    def __reduce__(self):
        return os.mkdir, ("called",)


def dump(**fields):
    entry = {"process_group": ("0", "default_pg"), "collective_seq_id": 1}
    entry |= {"profiling_name": "nccl:all_reduce", **fields}
    return pickle.dumps({"version": "2.10", "pg_config": {}, "entries": [entry]}, 2)


def nested(times, step):
    """A dict whose key is a tuple that `step` has wrapped in further ones."""
    return b"\x80\x02})" + step * times + b"Ns."


BAD = {
    "a call": (dump(frames=Call()), "mkdir, which was refused"),
    "no end": (dump()[:-1], "cut off"),
    "cut JSON": (b'{"comm_lib_version":"","entries":[{"a', "cut off"),
    "a checkpoint": (pickle.dumps({"weights": [1.0]}), "missing required field"),
    "a wrong type": (dump(input_sizes=[["x"]]), "Expected `int`"),
    "a huge memo": (b"\x80\x02}r\xff\xff\xff\x7f.", "far more than|missing required"),
    "a huge string": (
        b"\x80\x04\x95" + bytes(8) + b"\x8e" + b"\xff" * 6 + bytes(2),
        "far more|cut",
    ),
    "a deep key": (nested(10**6, b"\x85"), "crashes|far more than"),
    "a key that doubles": (nested(80, b"2\x86"), "no answer"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_gets_a_clear_error_and_runs_nothing(name, tmp_path, monkeypatch):
    content, message = BAD[name]
    monkeypatch.chdir(tmp_path)
    if message == "no answer":
        monkeypatch.setattr(dumps, "TIME_LIMIT", 0.5)
    (tmp_path / "trace_0").write_bytes(content)
    with pytest.raises(nbdist.NbdistError, match=f"trace_0 is not a whole .*({message})"):
        nbdist.explain("trace_0")
    assert os.listdir() == ["trace_0"]  # noqa: PTH208


def test_a_file_past_the_limit_or_with_no_rank_is_not_read(tmp_path):
    (tmp_path / "trace").write_bytes(dump())
    with pytest.raises(nbdist.NbdistError, match="must end with its rank"):
        nbdist.explain(tmp_path)
    large = (tmp_path / "trace").rename(tmp_path / "trace_0")
    os.truncate(large, dumps.LARGEST_DUMP + 1)
    with pytest.raises(nbdist.NbdistError, match="more than 64 MiB"):
        nbdist.explain(large)


def test_a_dump_cannot_have_another_file_shown(tmp_path):
    private = tmp_path / "private.txt"
    private.write_text("if rank == 0:  # confidential\n    all_reduce()\n")
    frames = [{"name": "<module>", "filename": str(private), "line": 2}]
    (tmp_path / "trace_0").write_bytes(dump(frames=frames, time_created_ns=2**62))
    (tmp_path / "trace_1").write_bytes(dump(profiling_name="nccl:broadcast", time_created_ns=2**62))
    verdict = nbdist.explain(tmp_path)
    assert verdict.cause == "collective-mismatch"
    assert "rank == 0" not in str(verdict)


@pytest.mark.parametrize("last_has_ended", [True, False])
def test_a_call_that_the_new_backend_left_scheduled_has_ended_with_a_later_one(
    tmp_path, last_has_ended
):
    call = {"process_group": ("0", "default_pg"), "profiling_name": "nccl2:all_reduce"}
    entries = [
        call | {"collective_seq_id": 1, "retired": False},
        call | {"collective_seq_id": 2, "retired": last_has_ended},
    ]
    for rank in range(2):
        content = {"version": "2.10", "pg_config": {}, "entries": entries}
        (tmp_path / f"trace_{rank}").write_bytes(pickle.dumps(content, 2))
    assert (nbdist.explain(tmp_path).outcome == "ok") == last_has_ended
