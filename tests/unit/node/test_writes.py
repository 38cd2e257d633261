"""Which open files a stop waits for."""

import pytest

from nbdist.machine.open_files import OpenFile
from nbdist.node.writes import WriteWatch

MIB = 2**20


def seconds_waited(path="/runs/last.pt", *, rate=0, age=0, appending=False, running=True):
    """For a file that grows by `rate` bytes a second. It is watched for 100 s."""
    watch = WriteWatch()
    for now in range(100):
        file = OpenFile(path, rate * now, now if rate else -age, appending)
        if not watch.in_mid_write(file, now, running=running, kept_open=["/runs/history"]):
            return now
    return None


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ({"rate": MIB}, None),
        ({"rate": MIB, "running": False}, None),
        ({"rate": 100}, 30),
        ({}, 10),
        ({"running": False}, 3),
        ({"age": 60}, 0),
        ({"age": -3600}, 10),  # a file server's clock may be ahead
        ({"rate": MIB, "appending": True}, 0),
        ({"rate": MIB, "path": "/runs/history"}, 0),
        ({"rate": MIB, "path": "/runs/metrics.csv"}, 0),
    ],
)
def test_a_wait_lasts_while_a_file_that_is_no_log_changes(file, expected):
    assert seconds_waited(**file) == expected
