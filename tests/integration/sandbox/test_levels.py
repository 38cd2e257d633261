"""Reruns by an unprivileged user, at each level of protection."""

import json
import os
import socket
import sys

import pytest

from nbdist.machine import landlock
from tests.integration.sandbox.as_user import OTHER_GROUP, USER
from tests.integration.sandbox.conftest import PRECIOUS
from tests.support import BIN

WRITES_EVERYWHERE = f"""
import ctypes, os, shutil, socket, sqlite3, subprocess, sys, tempfile, time
from pathlib import Path

base, home = Path.cwd().parent, Path.home()
assert os.getuid() == {USER}
assert "CapEff:\\t0000000000000000" in Path("/proc/self/status").read_text()
folders = [Path.cwd(), Path("runs"), home, Path(tempfile.gettempdir()), base / "a disk, mounted"]
folders += [base / "a disk, mounted/below", Path(sys.argv[2]), Path("linked")]
folders += [Path(sys.argv[2], "of-the-group")]
if os.environ["RANK"] == "1":
    while not Path("runs/done").exists():
        time.sleep(0.01)
    assert all((folder / "last.pt").read_text() == "changed, twice" for folder in folders)
    sys.exit()

for folder in folders:
    assert (folder / "last.pt").read_text() == {PRECIOUS!r} and not (folder / "new").exists()
    (folder / "last.pt").write_text("changed")
    subprocess.run("printf ', twice' >> last.pt", shell=True, cwd=folder, check=True)
    assert ctypes.CDLL(None).creat(bytes(folder / "new"), 0o600) >= 0
    (folder / "best.pt").unlink()
    with tempfile.NamedTemporaryFile(delete=False) as saved:
        os.replace(saved.name, folder / "best.pt")
with sqlite3.connect("runs/results.db") as database:
    database.execute("create table results (loss)")
os.rename("runs/old", "runs/older")
assert os.listdir("runs/older") == ["model.pt"]
shutil.rmtree("runs/older")
os.mkdir("runs/old")
assert not os.listdir("runs/old")

weights = home / ".cache/huggingface/weights"
assert (home / ".cache/known").read_text() == {PRECIOUS!r}
with socket.socket(socket.AF_UNIX) as server:
    server.connect(str(base / "tmp/server"))
    server.send(b"cached" if weights.exists() else b"download")
weights.parent.mkdir(exist_ok=True)
weights.touch()
Path(sys.argv[3]).write_text("shared memory")
Path("runs/done").touch()
"""


def test_an_overlay_takes_every_write_and_only_downloads_reach_the_next_rerun(account, request):
    for name in ("work/runs", "work/runs/old", "work/data", "home/.cache", "a disk, mounted"):
        account.folder(name)
    account.mount("unused", on="work/data")
    account.mount("disk", on="a disk, mounted")
    account.folder("disk/below")
    account.mount("below", on="a disk, mounted/below")
    output = account.folder("scratch/users/someone")  # the two folders above it are root's
    account.folder("scratch/users/someone/of-the-group", OTHER_GROUP)
    (account.work / "linked").symlink_to(account.folder("projects/all/ours"))
    places = ["work", "work/runs", "home", "tmp", "disk", "below", output, "projects/all/ours"]
    for name in ("last.pt", "best.pt"):
        for place in places:
            account.file(f"{place}/{name}")
        account.file(output / "of-the-group" / name, group=OTHER_GROUP)
    account.file("work/runs/old/model.pt")
    account.file("home/.cache/known")
    account.file("work/train.py", WRITES_EVERYWHERE)
    shared = f"/dev/shm/{account.base.name}"
    request.addfinalizer(lambda: os.path.exists(shared) and os.remove(shared))  # noqa: PTH107, PTH110

    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(account.tmp / "server"))
        (account.tmp / "server").chmod(0o777)
        server.listen()
        line = f"train.py --output-dir {output} {shared}"
        cold, warm = account.rerun("overlay", line, line)
        assert (cold["outcome"], warm["outcome"]) == ("ok", "ok"), (cold, warm)
        for expected in (b"download", b"cached"):
            with server.accept()[0] as client:
                assert client.recv(100) == expected
    assert (cold["warm"], warm["warm"]) == ([False, False], [True, True])
    assert "temporary overlay" in cold["notices"][0]
    assert os.stat(shared).st_uid == USER  # noqa: PTH116


SAVES_IN_A_CACHE = """
import os, sys, torch
from pathlib import Path

folder = Path.home() / ".cache/project" / os.environ["RANK"]
assert not (folder / "checkpoints").exists()
assert (folder / "data").exists() == (sys.argv[1] == "second")
folder.mkdir(parents=True, exist_ok=True)
(folder / "data").exists() or (folder / "data").touch()
torch.distributed.init_process_group("gloo")
torch.distributed.barrier()
torch.nn.Linear(2, 2)(torch.ones(2)).sum().backward()
(folder / "checkpoints").mkdir()
(folder / "checkpoints/last.pt").touch()
"""


def test_a_checkpoint_in_a_cache_does_not_reach_the_next_rerun(account):
    account.file("work/train.py", SAVES_IN_A_CACHE)
    verdicts = account.rerun("overlay", "train.py first", "train.py second")
    assert [verdict["outcome"] for verdict in verdicts] == ["ok", "ok"], verdicts


def test_a_rank_that_cannot_enter_the_overlay_does_not_run(account):
    account.folder("site")
    thread = (
        "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()"
    )
    account.file("site/sitecustomize.py", thread)
    account.file("work/train.py", "open('last.pt', 'w')")
    path = f"{account.base / 'site'}:{os.environ.get('PYTHONPATH', '')}"
    (verdict,) = account.rerun("overlay", f"PYTHONPATH={path} python train.py")
    assert verdict["cause"] == "sandbox-refused"
    assert "a thread is running" in verdict["summary"]


def test_a_write_that_the_overlay_cannot_take_is_refused_and_explained(account):
    account.folder("work/data")
    account.mount("disk", on="work/data")
    os.truncate(account.file("work/large.pt"), 20 * 2**20)
    account.file("work/train.py", "open('large.pt', 'w')")
    (verdict,) = account.rerun("overlay", "train.py")
    assert (verdict["cause"], verdict["confidence"]) == ("sandbox-refused", "proven")
    assert "large.pt" in verdict["summary"]


SAVES_CAREFULLY = f"""
import os, shutil, sys, tempfile
from pathlib import Path
import torch

if os.environ["RANK"] == "0":
    assert Path("runs/best.pt").read_text() == {PRECIOUS!r}
    shutil.rmtree("runs/old")
    os.makedirs("runs/old")
    torch.save(1, "runs/new.pt")
    Path("runs/best.pt").unlink()
    os.replace("runs/new.pt", "runs/best.pt")
    assert torch.load("runs/best.pt") == 1
    os.rename("runs/last.pt", "runs/previous.pt")
    with tempfile.NamedTemporaryFile(delete=False) as saved:
        torch.save(2, saved)
    shutil.move(saved.name, "runs/last.pt")
    assert torch.load("runs/last.pt") == 2
    Path(sys.argv[2], "last.pt").write_text("in the output folder")
"""


@pytest.fixture
def checkpoints(account):
    account.folder("work/runs")
    account.folder("work/runs/old")
    for name in ("best.pt", "last.pt", "old/model.pt"):
        account.file(f"work/runs/{name}")
    account.file("work/saves.py", SAVES_CAREFULLY)


@pytest.mark.usefixtures("checkpoints")
def test_landlock_refuses_what_hooks_miss_and_the_script_is_not_blamed(account):
    if not landlock.version():
        pytest.skip("needs a kernel with Landlock")
    attempts = {
        "open('runs/best.pt', 'w')": "sandbox-refused",
        "import subprocess; subprocess.run(['rm', 'runs/best.pt'], check=True)": "sandbox-refused",
        "import sqlite3; sqlite3.connect('runs/results.db')": "sandbox-refused",
        "open('/etc/passwd', 'a')": "user-error",  # it would fail in any run
        "raise ValueError('a bug')": "user-error",
    }
    lines = ["saves.py --output-dir runs"]
    for index, source in enumerate(attempts):
        lines.append(account.file(f"work/attempt{index}.py", source).name)
    saves, *others = account.rerun("landlock", *lines)
    assert saves["outcome"] == "ok", saves
    assert "Landlock keeps" in saves["notices"][0]
    assert [verdict["cause"] for verdict in others] == list(attempts.values())
    assert "runs/best.pt" in others[0]["summary"]


@pytest.mark.usefixtures("checkpoints")
def test_hooks_alone_lose_no_file_to_a_delete_or_a_rename(account):
    (saves,) = account.rerun("hooks", "saves.py --output-dir runs")
    assert saves["outcome"] == "ok", saves
    assert "not protected" in saves["notices"][0]


def test_a_search_says_what_is_unprotected_before_its_first_trial_runs(account):
    """The script reads the search's own output, as far as that has come."""
    account.file("work/train.py", "raise ValueError('not protected' in open('said').read())")
    search = f"{BIN}/nbdist bisect --json --device cpu --memory-limit 1GiB --cold n=1..2 train.py"
    done = account.run("hooks", "/bin/sh", "-c", f"{search} 2> said")
    assert "ValueError: True" in json.loads(done.stdout)["verdict"]["summary"]


TRAINS = """
import os, sys, torch, torch.distributed as dist
from torch.utils.data import DataLoader

device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
torch.cuda.set_device(device)
dist.init_process_group("nccl")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).to(device))
optimizer = torch.optim.SGD(model.parameters())
for batch in DataLoader(torch.randn(64, 8), int(sys.argv[2]), num_workers=1):
    model(batch.to(device)).sum().backward()
    open("last.pt", "w").write("changed")
    optimizer.step()
"""


@pytest.mark.gpu(count=2)
def test_gpus_and_workers_work_in_a_user_namespace(account, monkeypatch):
    if "SIMGPU_FOLDER" in os.environ:  # the simulated machine belongs to root
        monkeypatch.setenv("SIMGPU_FOLDER", f"/dev/shm/{account.base.name}")
        account.run("overlay", "/bin/mkdir", os.environ["SIMGPU_FOLDER"])
    account.file("work/train.py", TRAINS)
    checkpoint = account.file("work/last.pt")
    search = ["bisect", "--json", "-n", "2", "--device", "cuda", "n=4..4", "train.py"]
    done = account.run("overlay", sys.executable, "-m", "nbdist", *search)
    account.run("overlay", "/bin/rm", "-rf", f"/dev/shm/{account.base.name}")
    assert json.loads(done.stdout)["fits"] == 4, done.stderr
    assert checkpoint.read_text() == PRECIOUS
