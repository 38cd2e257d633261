"""The magic that shows what the memory holds."""

from IPython.core.magic import line_magic, magics_class
from IPython.display import display

from nbdist.common.paths import expanded
from nbdist.magics.base import DistMagics, documented_by, magic_parser
from nbdist.magics.cells import parse_ranks
from nbdist.operations.memory import memory_report, save_snapshots
from nbdist.views.figures import PLOTLY
from nbdist.views.html import styled
from nbdist.views.memory.breakdown import groups_of, memory_html, memory_text
from nbdist.views.memory.figures import memory_figures
from nbdist.views.notebook import in_kernel, show

MEMORY = magic_parser(
    "%dist_memory [-r RANKS] [--snapshot FILE]",
    "Show what each rank's memory holds, now and at the peak: by part, by stage and by module, "
    "with the largest tensors and any growth from step to step. Launch with --track-memory for "
    "all of it.",
    "%dist_memory -r 0",
)
MEMORY.add_argument("-r", "--ranks", metavar="RANKS", help="as in 0,2-3 (default: all)")
MEMORY.add_argument("--snapshot", metavar="FILE", help="save torch's snapshot of CUDA memory")


@magics_class
class MemoryMagics(DistMagics):
    @line_magic
    @documented_by(MEMORY)
    def dist_memory(self, line: str) -> None:
        options = self.parse(MEMORY, line)
        ranks = parse_ranks(options.ranks)
        if options.snapshot is not None:
            files = save_snapshots(self.cluster, expanded(options.snapshot), ranks)
            print(f"Saved {', '.join(map(str, files))}, for https://pytorch.org/memory_viz.")
            return
        report = memory_report(self.cluster, ranks)
        show(memory_text(report), memory_html(report))
        for figure, plain in memory_figures(groups_of(report)) if in_kernel() else ():
            display({PLOTLY: figure, "text/html": str(styled(plain)), "text/plain": ""}, raw=True)
