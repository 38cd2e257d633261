"""Every released format still opens. `python -m` on this module writes the files of a new one."""

import json
import os
import platform
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec
import pytest

import nbdist
from nbdist.protocol import framing
from nbdist.protocol.events import Event
from nbdist.protocol.run_events import RunEvent
from nbdist.recording import container
from nbdist.recording.reading import read_header, read_recording
from nbdist.views.text import status_text
from tests.integration.recording.scripts import TRAIN
from tests.support import BIN, write_script

RELEASED = Path(__file__).with_name("released")


def records():
    """A line for each stored record, with its fields' names and types."""
    lines = {}

    def written(node):
        if isinstance(node, list):
            return " ".join(map(written, node))
        if "$ref" in node:
            return node["$ref"].rpartition("/")[2]
        if "enum" in node:
            return "|".join(map(json.dumps, node["enum"]))
        if "anyOf" in node:
            return "|".join(sorted(map(written, node["anyOf"])))
        inner = node.get("prefixItems") or node.get("items") or node.get("additionalProperties")
        return node.get("type", "any") + (f"[{written(inner)}]" if inner else "")

    schema = msgspec.json.schema(framing.union_of(Event, RunEvent))
    for name, record in schema["$defs"].items():
        if "properties" in record:
            fields = [f"{key}: {written(kind)}" for key, kind in record["properties"].items()]
            lines[name] = ", ".join(fields)
        else:
            lines[name] = written(record)
    return "".join(f"{name} = {line}\n" for name, line in sorted(lines.items()))


def test_no_record_changes_within_a_version():
    """CONTRIBUTING.md says what to do when this fails."""
    assert records() == (RELEASED / f"format-{container.VERSION}.txt").read_text()


@pytest.mark.parametrize("version", range(1, container.VERSION + 1))
def test_a_recording_of_each_version_opens_whole(version):
    file = RELEASED / f"format-{version}.nbdist"
    recording = read_recording(file)
    state, verdict = recording.state, recording.verdict
    assert read_header(file).version == version
    assert (verdict.cause, verdict.ranks, verdict.outcome) == ("collective-mismatch", [1], "hung")
    assert state.verdict.summary == verdict.summary
    assert [rank.step for rank in state.ranks] == [7, 7]
    assert len(nbdist.open_run(file).timeline().rows) == 14
    assert all(rank.output.text().endswith("step 7\n") for rank in state.ranks)
    assert state.ranks[1].last_stacks[0].frames
    assert "wrong = True  (rank 1)" in status_text(state)


def record_a_hang(target):
    """A real run, with this machine's names taken out."""
    with tempfile.TemporaryDirectory() as folder:
        write_script(Path(folder), TRAIN)
        line = ["run", "--record", "run.nbdist", "--device", "cpu", "-n", "2", "train.py"]
        env = {"FAULT": "hang", "PATH": os.defpath, "HOME": folder, "TMPDIR": folder}
        env["PYTHONPATH"] = str(Path.cwd())
        subprocess.run([BIN / "nbdist", *line], cwd=folder, env=env, check=False)
        names = {folder: "/project", sys.prefix: "/venv", sys.base_prefix: "/usr"}
        names |= {str(Path.cwd()): "/nbdist", platform.release(): "6.1"}

        def renamed(value):
            if isinstance(value, dict):
                return {renamed(key): renamed(item) for key, item in value.items()}
            if isinstance(value, list):
                return [renamed(item) for item in value]
            if value == socket.gethostname():
                return "host"
            if isinstance(value, str):
                for ours, neutral in names.items():
                    value = value.replace(ours, neutral)
            return value

        with Path(folder, "run.nbdist").open("rb") as source, target.open("xb") as copy:
            header = msgspec.json.decode(container.next_member(source), type=container.Header)
            copy.write(container.header_member(header))
            for block in container.members(source):
                copy.write(container.block_member(renamed(msgspec.msgpack.decode(block))))


if __name__ == "__main__":
    RELEASED.mkdir(exist_ok=True)
    record_a_hang(RELEASED / f"format-{container.VERSION}.nbdist")
    (RELEASED / f"format-{container.VERSION}.txt").write_text(records())
