"""How ranks end: their open files, their signal handlers, and writes that are under way."""

import gzip
import json
import os
import signal
import subprocess
import zipfile
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from nbdist.cluster import LiveCore
from nbdist.launching import LaunchOptions, resolve
from tests.integration.stepping.conftest import PRELUDE
from tests.support import BIN, cpu_only, launch, write_script

LEAVES_FILES_OPEN = """
import ctypes, gzip, os, sqlite3, sys, zipfile
os.chdir(sys.argv[1])

class Table:
    def __init__(self):
        self.file = gzip.open("table.gz", "wt")
    def __del__(self):
        self.file.write("footer")

def lines():
    with gzip.open("lines.gz", "wb") as file:
        while True:
            file.write((yield))

table, writer, archive = Table(), lines(), zipfile.ZipFile("archive.zip", "w")
table.file.write("rows, ")
next(writer), writer.send(b"a line")
archive.writestr("name", "content")
libc = ctypes.CDLL(None)
libc.fopen.restype = ctypes.c_void_p
libc.fputs(b"from C", ctypes.c_void_p(libc.fopen(b"stdio", b"w")))
database = sqlite3.connect("results.db")
database.executescript("pragma journal_mode=wal; create table results (loss)")
if sys.argv[2] == "fails":
    raise ValueError
"""


def assert_whole(folder):
    assert gzip.decompress((folder / "table.gz").read_bytes()) == b"rows, footer"
    assert gzip.decompress((folder / "lines.gz").read_bytes()) == b"a line"
    assert zipfile.ZipFile(folder / "archive.zip").read("name") == b"content"
    assert (folder / "stdio").read_text() == "from C"


@cpu_only
@pytest.mark.parametrize("end", ["finishes", "fails"])
def test_files_left_open_are_whole(start, tmp_path, end):
    cluster = start(LEAVES_FILES_OPEN, tmp_path, end, nproc=1)
    cluster.resume()
    if end == "finishes":
        assert_whole(tmp_path)
    assert cluster.eval("archive.filename") == ["archive.zip"]
    assert (tmp_path / "results.db-wal").exists()
    cluster.release()
    assert_whole(tmp_path)
    assert not (tmp_path / "results.db-wal").exists()  # only SQLite's own clean-up removes it


def wait_for_line(cluster, line):
    assert cluster.wait_for(lambda state: line in state.ranks[0].output.lines())


# It goes on changing its file until the test lets it finish.
SAVE = """
def save():
    with open(sys.argv[1], "wb", buffering=0) as file:
        print("saving")
        while not os.path.exists(sys.argv[1] + ".may-end"):
            file.write(b".")
            time.sleep(0.01)
    with open(sys.argv[1] + ".index", "w") as index:
        index.write("whole")

history = open(sys.argv[1] + ".history", "w", buffering=1)
model = nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters())
for step in range(10**9):
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    print(step, file=history)
    if step == 1:
"""
SAVES = {
    "in the loop": "save()",
    "in a thread": "import threading; threading.Thread(target=save).start()",
}


@cpu_only
@pytest.mark.parametrize(
    ("way", "action"), [("in the loop", "restart"), ("in a thread", "release")]
)
def test_a_checkpoint_in_mid_write_is_waited_for(start, tmp_path, way, action):
    checkpoint = tmp_path / "last.pt"
    cluster = start(f"{SAVE}        {SAVES[way]}", checkpoint, nproc=1)
    cluster.resume(wait=False)
    wait_for_line(cluster, "saving")
    state = cluster.state
    with ThreadPoolExecutor() as pool:
        ending = pool.submit(getattr(cluster, action))
        cluster.wait_for(lambda now: now is not state or str(checkpoint) in str(now.notices))
        (tmp_path / "last.pt.may-end").touch()
        ending.result()
    assert f"Waiting for rank 0 to finish writing {checkpoint}." in state.notices[-1]
    assert (tmp_path / "last.pt.index").exists()


@cpu_only
def test_a_restart_waits_for_no_log_and_calls_no_handler(start, tmp_path):
    handler = "import signal; signal.signal(signal.SIGTERM, lambda *_: open(sys.argv[1], 'w'))"
    cluster = start(f"{SAVE}        {handler}; print('training')", tmp_path / "last.pt", nproc=1)
    cluster.resume(wait=False)
    wait_for_line(cluster, "training")
    state = cluster.state
    cluster.restart()
    assert not any("Waiting" in notice for notice in state.notices)
    assert not (tmp_path / "last.pt").exists()


BLOCKED_BY_A_FAILURE = """
import atexit, signal
dist.init_process_group(backend)
weights = torch.full((2,), 7.0, device=device)
dist.all_reduce(weights)

def save_and_leave(*_):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    torch.save(weights, sys.argv[1] + "/last.pt")
    print("saved", torch.load(sys.argv[1] + "/last.pt").tolist())
    sys.exit(1)

signal.signal(signal.SIGTERM, save_and_leave)
atexit.register(print, "atexit")
if rank == 1:
    raise ValueError("bad sample")
dist.all_reduce(total := torch.ones((), device=device))
total.item()
"""


def test_a_rank_that_a_failure_blocks_runs_its_handler(tmp_path, device):
    script = write_script(tmp_path, PRELUDE + BLOCKED_BY_A_FAILURE)
    with launch(script, tmp_path, device=device) as cluster:
        cluster.resume()
        cluster.wait_for(lambda state: state.waiting == {0})
        verdict = cluster.why()
    blocked, failed = (rank.output.lines() for rank in cluster.state.ranks)
    assert {"saved [14.0, 14.0]", "atexit"} <= set(blocked)
    assert failed[-1] == "atexit"
    assert (cluster.why().cause, cluster.why().ranks) == (verdict.cause, [1])


# The handler only sets a flag, as Lightning's does.
SAVES_WHEN_FLAGGED = """
import os, signal, sys, time
flags = []
signal.signal(signal.SIGTERM, lambda *_: flags.append(1))
print("ready")
if sys.argv[2:] == ["pause"]:
    breakpoint()
while not flags:
    time.sleep(0.01)
log = open(sys.argv[1] + os.environ["RANK"], "w")
log.write("saved")
sys.exit(1)
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_the_command_reaches_the_handlers(tmp_path, number):
    """After SIGKILL, the node is left to do it."""
    script = write_script(tmp_path, SAVES_WHEN_FLAGGED)
    words = [BIN / "nbdist", "run", "--json", "-n", "1", "--device", "cpu", script, tmp_path / "r"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as run:
        next(line for line in run.stderr if line == "ready\n")
        (node,) = (p for p in psutil.Process(run.pid).children() if p.children())
        (rank,) = node.children()
        run.send_signal(number)
        output = run.communicate()[0]
    psutil.wait_procs([rank])
    assert (tmp_path / "r0").read_text() == "saved"
    assert number == signal.SIGKILL or json.loads(output)["cause"] == "external-signal"


def test_a_signal_to_the_node_reaches_paused_ranks(tmp_path):
    with launch(write_script(tmp_path, SAVES_WHEN_FLAGGED), tmp_path / "r", "pause") as cluster:
        cluster.resume()
        cluster.wait_for(lambda state: all(rank.phase == "paused" for rank in state.ranks))
        os.kill(cluster.state.nodes[0].pid, signal.SIGTERM)
        cluster.wait_for(lambda state: state.stopped)
    assert [(tmp_path / f"r{rank}").read_text() for rank in (0, 1)] == ["saved"] * 2


def test_the_launchers_flag_bounds_the_grace(tmp_path):
    source = SAVES_WHEN_FLAGGED.replace("while not flags", "while True")
    line = ["torchrun", "--shutdown-timeout", "1", str(write_script(tmp_path, source))]
    with LiveCore(resolve(line, LaunchOptions(device="cpu"))) as cluster:
        cluster.resume(wait=False)
        wait_for_line(cluster, "ready")
        cluster.end(signal.SIGTERM)
    assert cluster.state.notices == ["Killed rank 0, which did not exit within 1.0 s."]
