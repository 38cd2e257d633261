"""The magics that ask the ranks questions."""

import re

from IPython.core.error import StdinNotImplementedError
from IPython.core.magic import cell_magic, line_magic, magics_class

from nbdist.errors import NbdistError, RankError
from nbdist.magics.base import DistMagics, documented_by, magic_parser
from nbdist.operations.pdb_prompt import converse_with_pdb
from nbdist.views.cells import CellOutput, errors_text
from nbdist.views.notebook import show_verdict
from nbdist.views.stacks import stacks_text

DIST = magic_parser(
    "%%dist [-r RANKS] [--up N]",
    "Run the cell on the ranks, in the frame where each is paused or has failed. Assignments stick "
    "and collectives work. Inside a library, `_stage` has the model, optimizer, inputs and output.",
    "%%dist -r 0,2-3",
)
DIST.add_argument("-r", "--ranks", metavar="RANKS", help="as in 0,2-3 (default: all)")
DIST.add_argument(
    "--up", type=int, default=0, metavar="N", help="N frames of your code further out"
)

STACKS = magic_parser("%dist_stacks", "Show all ranks' stacks as one tree.", "%dist_stacks")

DEBUG = magic_parser(
    "%dist_debug RANK",
    "Open pdb on a rank that is paused or has failed. `q` and `c` leave it, with the rank paused.",
    "%dist_debug 1",
)
DEBUG.add_argument("rank", type=int, metavar="RANK", help="its number")


def parse_ranks(text: str | None) -> list[int] | None:
    if text is None:
        return None
    ranks: list[int] = []
    for part in text.split(","):
        ends = re.fullmatch(r"\s*(\d{1,6})(?:-(\d{1,6}))?\s*", part)
        if ends:
            span = range(int(ends[1]), int(ends[2] or ends[1]) + 1)
        else:
            span = range(0)
        if not span:
            raise NbdistError(f"Ranks are written as in 0,2-3, not {text!r}.")
        ranks += span
    return ranks


@magics_class
class CellMagics(DistMagics):
    @cell_magic
    @documented_by(DIST)
    def dist(self, line: str, cell: str) -> None:
        ranks, up = None, 0
        if line:
            options = self.parse(DIST, line)
            ranks, up = parse_ranks(options.ranks), options.up
        if up < 0:
            raise NbdistError(f"--up counts frames outwards from 0, so it cannot be {up}.")
        cluster, output = self.cluster, CellOutput(live=hasattr(self.shell, "kernel"))
        told = len(cluster.state.notices)
        try:
            request = cluster.execute(cell, ranks, progress=output.update, up=up)
        except KeyboardInterrupt:
            raise RankError(" ".join(["Interrupted.", *cluster.state.notices[told:]])) from None
        with cluster.lock:
            output.finish(request)
            for notice in cluster.state.notices[told:]:
                print(notice)
            tracebacks, problem = errors_text(request), cluster.problem_with(request)
            if request.pending:
                if not tracebacks:
                    show_verdict(cluster.why())
                stuck = "The cell is stuck; %dist_interrupt frees the ranks."
                raise RankError(f"{tracebacks}\n{stuck}" if tracebacks else stuck)
        if problem is not None:
            raise RankError(tracebacks or problem)

    @line_magic
    @documented_by(STACKS)
    def dist_stacks(self, line: str) -> None:
        self.parse(STACKS, line)
        stacks = self.cluster.stacks()
        if self.cluster.state.recording and not any(stacks.values()):
            raise NbdistError(
                "This recording has no stacks. They are recorded at a failure, a hang or a long "
                "wait, and by %dist_save."
            )
        print(stacks_text(stacks))

    @line_magic
    @documented_by(DEBUG)
    def dist_debug(self, line: str) -> None:
        rank = self.parse(DEBUG, line).rank
        try:
            converse_with_pdb(self.cluster, rank)
        except StdinNotImplementedError:
            raise NbdistError(f"pdb needs a keyboard; here, use %%dist -r {rank}.") from None
