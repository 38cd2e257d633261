import os
import subprocess
from contextlib import closing

from nbdist.inspection.ras import read_ras
from tests.standins.ras import Ras

COUNTS = {101: 7, 102: 7, 103: 6}


def read(ras, pids=None):
    variables = {"NCCL_RAS_ADDR": f"localhost:{ras.port}"}
    return read_ras([os.getpid()] if pids is None else pids, variables, pause=0)


def test_counts_that_stay_apart_name_the_odd_process():
    with closing(Ras(0, COUNTS)) as ras:
        reading = read(ras)
    assert (reading.pids, reading.counts_moved) == ({103}, False)
    assert reading.problems[0] == "Communicator ranks have different AllReduce operation counts"
    assert reading.report.startswith("NCCL version")


def test_counts_that_move_are_no_problem():
    with closing(Ras(0, COUNTS, pace=3)) as ras:
        reading = read(ras)
    assert (reading.problems, reading.counts_moved) == ((), True)


def test_a_socket_that_is_not_the_jobs_is_left_alone():
    with closing(Ras(0, COUNTS)) as ras:
        assert read(ras, pids=[]).report == ""
        assert ras.connections == 0


def test_a_port_that_is_shared_with_another_process_is_left_alone():
    with (
        closing(Ras(0, COUNTS)) as ours,
        closing(Ras(ours.port, {})) as other,
    ):
        with subprocess.Popen(
            ["cat"], stdin=subprocess.PIPE, pass_fds=[ours.listener.fileno()]
        ) as job:
            assert "another job shares its port" in read(ours, [job.pid]).unavailable
        assert ours.connections + other.connections == 0


def test_another_service_on_the_port_is_not_shown():
    with closing(Ras(0, COUNTS)) as ras:
        ras.report = lambda: "HTTP/1.1 400 Bad Request\n"
        reading = read(ras)
    assert (reading.report, "does not answer as RAS" in reading.unavailable) == ("", True)
