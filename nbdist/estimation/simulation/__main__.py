"""Read a `Workload` from standard input, and write a `Peak` or a refusal to the named file."""

import sys
from pathlib import Path

import msgspec

from nbdist.errors import NbdistError
from nbdist.estimation.simulation.step import simulate
from nbdist.estimation.workload import Peak, Workload


def main() -> None:
    workload = msgspec.json.decode(sys.stdin.buffer.read(), type=Workload)
    answer: Peak | str
    try:
        answer = simulate(workload)
    except NbdistError as error:
        answer = str(error)
    Path(sys.argv[1]).write_bytes(msgspec.json.encode(answer))


if __name__ == "__main__":
    main()
