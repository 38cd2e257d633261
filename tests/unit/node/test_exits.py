import os
import select
import subprocess

import pytest

from nbdist.node.job.processes import exit_descriptor


@pytest.mark.parametrize("as_in_conda", [False, True])
def test_an_exit_is_seen_and_its_status_is_left_for_the_parent(as_in_conda, monkeypatch):
    if as_in_conda:
        monkeypatch.delattr(os, "pidfd_open", raising=False)
    with subprocess.Popen(["sh", "-c", "read line; exit 3"], stdin=subprocess.PIPE) as process:
        exited = exit_descriptor(process.pid)
        assert select.select([exited], [], [], 0.1)[0] == []
        process.stdin.close()
        assert select.select([exited], [], [], 60)[0] == [exited]
    os.close(exited)
    assert process.returncode == 3
