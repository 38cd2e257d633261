"""Asks NCCL's RAS thread for its report. NCCL has one in each rank from 2.24 on."""

import contextlib
import re
import socket
import time
from collections.abc import Collection, Mapping
from pathlib import Path

from nbdist.diagnose.outside.readings import RasReading
from nbdist.machine.open_files import descriptors_of

DEFAULT_PORT = 28028
TIME_LIMIT = 1.4  # seconds for one report; RAS is told to wait 1 s for a silent rank
LARGEST_REPORT = 2**20  # bytes

# As /proc/net/tcp writes them: loopback, or every address.
_HOSTS = {
    "0100007F": "127.0.0.1",
    "00000000": "127.0.0.1",
    "00000000000000000000000001000000": "::1",
    "0" * 32: "::1",
}
_LISTENING = "0A"


def read_ras(pids: Collection[int], variables: Mapping[str, str], pause: float) -> RasReading:
    """Counts differ for a moment in a healthy job too, so it takes two reports."""
    port = DEFAULT_PORT
    if given := re.search(r":(\d{1,5})$", variables.get("NCCL_RAS_ADDR", "")):
        port = int(given[1])
    listeners = _listeners(port)
    own = {target for pid in pids for target in descriptors_of(pid).values()}
    if own.isdisjoint(listeners):
        return RasReading()
    if not own.issuperset(listeners):  # the kernel would hand the connection to either job
        return RasReading(
            unavailable=f"another job shares its port {port}; give each its own NCCL_RAS_ADDR"
        )
    host = _HOSTS.get(next(iter(listeners.values())))
    if host is None:
        return RasReading(unavailable="it does not listen on loopback")
    try:
        began = time.monotonic()
        first = _ask(host, port)
        time.sleep(max(0.0, began + pause - time.monotonic()))
        return compare_reports(first, _ask(host, port))
    except OSError as error:
        return RasReading(unavailable=error.strerror or str(error))


def compare_reports(first: str, second: str) -> RasReading:
    before, after = _problems(first), _problems(second)
    if before != after:
        counts = [re.findall(r"up to operation (\d+)", report) for report in (first, second)]
        return RasReading(second, counts_moved=counts[0] != counts[1])
    pids = re.findall(r"process (\d+) on node", "\n".join(after), re.IGNORECASE)
    return RasReading(second, after, frozenset(map(int, pids)))


def _problems(report: str) -> tuple[str, ...]:
    """The indented lines under the headings Errors and Warnings."""
    lines = report.partition("\nErrors\n")[2].splitlines()
    return tuple(line.strip() for line in lines if line.startswith("  "))


def _ask(host: str, port: int) -> str:
    deadline, answer = time.monotonic() + TIME_LIMIT, b""
    with socket.create_connection((host, port), TIME_LIMIT) as link:
        link.sendall(b"TIMEOUT 1\nVERBOSE STATUS\n")
        while len(answer) < LARGEST_REPORT:
            link.settimeout(max(0.001, deadline - time.monotonic()))
            if not (received := link.recv(2**16)):
                break
            answer += received
    if not answer.startswith(b"OK\nNCCL version"):
        raise OSError(f"port {port} does not answer as RAS does")
    return answer.decode(errors="replace").removeprefix("OK\n").strip()


def _listeners(port: int) -> dict[str, str]:
    """The address of each socket that listens on the port, by its name among a process's files."""
    found = {}
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError):
            for row in Path("/proc/self/net", table).read_text().splitlines()[1:]:
                fields = row.split()
                address, _, number = fields[1].partition(":")
                if fields[3] == _LISTENING and int(number, 16) == port:
                    found[f"socket:[{fields[9]}]"] = address
    return found
