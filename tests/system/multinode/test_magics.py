"""The magics and `nbdist run`, in a real kernel and a real terminal, with nodes on loopback."""

import json
import re
import subprocess

import pytest
from jupyter_client.manager import start_new_kernel

from tests.support import BIN, write_script
from tests.system.multinode.drills import PATIENCE

SCRIPT = """
    import os

    if os.environ["RANK"] == "1":
        raise ValueError(os.environ["GROUP_RANK"])
"""


@pytest.fixture
def run_cell(tmp_path):
    manager, client = start_new_kernel(cwd=str(tmp_path), startup_timeout=PATIENCE)

    def run_cell(code):
        shown = []

        def keep(message):
            content = message["content"]
            shown.extend([content.get("text", ""), *map(str, content.get("data", {}).values())])

        reply = client.execute_interactive(code, output_hook=keep, timeout=PATIENCE)["content"]
        assert reply["status"] == "ok", reply
        return "\n".join(shown)

    yield run_cell
    client.stop_channels()
    manager.shutdown_kernel()


def start_nodes(shown):
    lines = dict.fromkeys(re.findall(r"-m nbdist (node 127\.0\.0\.1:\d+ --node-rank \d)", shown))
    assert len(lines) == 2, shown
    return [subprocess.Popen([BIN / "nbdist", *line.split(), "--patience=30"]) for line in lines]


def test_a_notebook_shows_the_lines_and_keeps_its_nodes(run_cell, tmp_path, key):
    write_script(tmp_path, SCRIPT)
    write_script(tmp_path, "print('mended')", "other.py")
    shown = run_cell("%load_ext nbdist\n%dist_launch --nnodes 2 -n 1 train.py")
    assert "Waiting for nodes 0-1" in shown and key.read_text().strip() not in shown
    nodes = start_nodes(shown)
    assert "ValueError: 1" in run_cell("%dist_continue")
    run_cell("%dist_launch --nnodes 2 -n 2 other.py")
    assert "Ranks 0-3 finished" in run_cell("%dist_continue")
    assert "nbdist attach --to 127.0.0.1:" in run_cell("%dist_attach")
    assert [node.wait(PATIENCE) for node in nodes] == [0, 0]
    assert "Stopped watching" in run_cell("%dist_stop")


def test_the_terminal_shows_the_lines_and_gives_the_verdict(tmp_path):
    line = ["torchrun", "--nnodes=2", "--nproc-per-node=1", write_script(tmp_path, SCRIPT)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([BIN / "nbdist", "run", "--json", *line], **pipes) as run:
        try:
            nodes = start_nodes("".join(run.stderr.readline() for _ in range(3)))
            verdict = json.loads(run.communicate(timeout=PATIENCE)[0])
        finally:
            run.terminate()
    assert (run.returncode, verdict["cause"], verdict["ranks"]) == (1, "user-error", [1])
    assert [node.wait(PATIENCE) for node in nodes] == [0, 0]
