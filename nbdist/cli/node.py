"""`nbdist node`: this machine's part in a launch from a notebook elsewhere."""

import math
import os

from nbdist.cli.options import Parser
from nbdist.errors import NbdistError
from nbdist.launching.flags import whole_number
from nbdist.machine.addresses import parse_endpoint
from nbdist.node.joining import PATIENCE, launch_ranks


def main(words: list[str]) -> int:
    parser = Parser(
        prog="nbdist node",
        description="Join a launch on several machines, and start this machine's ranks for it. "
        "%dist_launch --nnodes prints the line.",
        epilog="example: nbdist node 10.0.0.5:7070 --node-rank 1",
    )
    parser.add_argument("address", metavar="HOST:PORT", help="where the notebook listens")
    parser.add_argument(
        "--node-rank",
        metavar="N",
        help="this machine's number (default: torchrun's or Slurm's, else the first free one)",
    )
    parser.add_argument(
        "--patience",
        type=float,
        default=PATIENCE,
        metavar="SECONDS",
        help="end the ranks once the notebook has been gone for this long (default: %(default)g)",
    )
    options = parser.parse_args(words)
    if not 2 <= options.patience < math.inf:
        raise NbdistError(f"--patience must be 2 seconds or more, not {options.patience:g}.")
    if os.environ.get("LOCAL_WORLD_SIZE", "1") != "1":
        raise NbdistError("A node starts its own ranks, so give torchrun --nproc-per-node 1.")
    address = parse_endpoint(options.address, needs_port=True)
    launch_ranks(address, _node_rank(options.node_rank), options.patience)


def _node_rank(given: str | None) -> int | None:
    env = os.environ
    if given is None and env.get("GROUP_WORLD_SIZE", "1") != "1":
        given = env.get("GROUP_RANK")
    if given is None and env.get("SLURM_STEP_NUM_NODES", "1") != "1":
        given = env.get("SLURM_NODEID")
    if given is None:
        return None
    return whole_number(given, "--node-rank")
