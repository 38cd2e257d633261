"""`%dist_report`: the run as one file to share."""

from IPython.core.magic import line_magic, magics_class

from nbdist.api import runs
from nbdist.magics.base import DistMagics, documented_by, magic_parser

REPORT = magic_parser(
    "%dist_report FILE",
    "Write the verdict, stages, memory, stacks, environment and output to one page (.html), or as "
    "Markdown for a bug report (.md). Tokens, keys, passwords and your user name are masked.",
    "%dist_report failure.html",
)
REPORT.add_argument("file", metavar="FILE", help="its name ends in .html or .md")


@magics_class
class ReportMagics(DistMagics):
    @line_magic
    @documented_by(REPORT)
    def dist_report(self, line: str) -> None:
        file = runs.report(self.parse(REPORT, line).file)
        print(f"Wrote {file}. Secrets that nbdist could recognise are masked.")
