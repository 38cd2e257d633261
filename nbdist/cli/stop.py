"""`nbdist stop`: end a detached or held run."""

from pathlib import Path

from nbdist.cli.options import Parser
from nbdist.cluster.opened import OpenedCore
from nbdist.errors import NbdistError


def main(words: list[str]) -> int:
    parser = Parser(
        prog="nbdist stop",
        description="End a detached or held run, and free its GPUs. Its recording stays.",
        epilog="example: nbdist stop night.nbdist",
    )
    parser.add_argument("file", metavar="FILE", help="the run's recording")
    file = parser.parse_args(words).file
    cluster = OpenedCore(Path(file), drives=False)
    if cluster.connected:
        cluster.stop()
        print(f"Stopped {cluster.state.title}.")
    elif cluster.is_whole:
        print(f"{cluster.state.title} has ended already.")
    else:
        reason = cluster.unreachable or f"{file} is not of a detached or held run of yours."
        raise NbdistError(f"{reason} If it still runs, end it with `scancel` or `kill`.")
    return 0
