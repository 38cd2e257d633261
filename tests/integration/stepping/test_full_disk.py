import json
import os
import subprocess
import tempfile

import pytest

from tests.support import BIN, write_script

SMALL_DISK = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
SMALL_DISK += ['mount -t tmpfs -o size=256k none "$TMPDIR" && exec "$@"', "sh"]


@pytest.fixture
def small():
    """Not in `tmp_path`: nbdist passes over a TMPDIR that is too long for a socket's path."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield folder


def test_a_full_disk_under_the_logs_does_not_stop_the_run(tmp_path, small):
    options = {"env": {**os.environ, "TMPDIR": small}, "capture_output": True}
    if subprocess.run([*SMALL_DISK, "true"], **options).returncode:
        pytest.skip("needs to mount a tmpfs in a namespace of its own")
    script = write_script(tmp_path, "for n in range(2000): print(n, 'x' * 500)")
    command = [BIN / "nbdist", "run", "--json", "-n", "1", "--device", "cpu", script]
    done = subprocess.run([*SMALL_DISK, *command], text=True, **options)
    assert json.loads(done.stdout)["outcome"] == "ok"
    assert "logs on disk are incomplete: No space left on device" in done.stderr
    assert "\n1999 xxx" in done.stderr
