import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.integration.sandbox.as_user import USER

HERE = Path(__file__).parent
PRECIOUS = "a week's work"

# Runs each script as a rerun on one node, the first one cold and the others warm.
RERUNS = """
import json, sys, tempfile
from nbdist.cluster import ClusterCore, LiveCore
from nbdist.launching import LaunchOptions, resolve
from nbdist.launching.sandbox import in_sandbox

cluster, results = None, []
with tempfile.TemporaryDirectory() as scratch:
    for line in sys.argv[1:]:
        spec = in_sandbox(resolve(line.split(), LaunchOptions(nproc=2, device="cpu")), scratch)
        if cluster is None:
            cluster = LiveCore(spec, grace=60)
        else:
            cluster.restart(spec=spec, wait=False)
        notices = cluster.first_notices()
        cluster.resume()
        warm = [rank.warm for rank in cluster.state.ranks]
        results.append(cluster.why().to_dict() | {"notices": notices, "warm": warm})
        cluster.release()
    cluster.stop()
print(json.dumps(results))
"""


class Account:
    """An unprivileged user's folders."""

    def __init__(self, base):
        self.base, self.binds = base, []
        base.chmod(0o755)
        self.work, self.home, self.tmp = (self.folder(name) for name in ("work", "home", "tmp"))

    def folder(self, name, group=USER):
        path = self.base / name
        path.mkdir(parents=True)
        os.chown(path, USER, group)
        return path

    def file(self, name, text=PRECIOUS, group=USER):
        path = self.base / name
        path.write_text(text)
        os.chown(path, USER, group)
        return path

    def mount(self, name, on):
        self.binds.append(f"{self.folder(name)}:{self.base / on}")

    def contents(self):
        return {path: path.is_file() and path.read_bytes() for path in self.base.rglob("*")}

    def run(self, level, *command):
        kept = ("PATH", "PYTHONPATH", "LD_", "SIMGPU_")
        env = {name: value for name, value in os.environ.items() if name.startswith(kept)}
        env |= {"HOME": str(self.home), "TMPDIR": str(self.tmp), "USER": "someone"}
        env |= {"PYTHONDONTWRITEBYTECODE": "1"}
        words = [sys.executable, HERE / "as_user.py", level, *self.binds, "--", *command]
        return subprocess.run(words, cwd=self.work, env=env, capture_output=True, text=True)

    def rerun(self, level, *lines):
        """The verdicts of consecutive reruns, which must leave every file as it was."""
        before = self.contents()
        done = self.run(level, sys.executable, "-c", RERUNS, *lines)
        assert done.returncode == 0, done.stderr
        assert self.contents() == before
        return json.loads(done.stdout)


@pytest.fixture
def account():
    if sys.platform != "linux" or os.geteuid() != 0:
        pytest.skip("needs root on Linux, to become another user")
    base = Path(tempfile.mkdtemp(prefix="account-"))  # pytest's own folders are closed to others
    yield Account(base)
    shutil.rmtree(base)
