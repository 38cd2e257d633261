"""The magic that reads a log."""

import json

from IPython.core.magic import line_cell_magic, magics_class

from nbdist.errors import NbdistError
from nbdist.magics.base import DistMagics, documented_by, magic_parser
from nbdist.views.notebook import show_verdict

EXPLAIN = magic_parser(
    "%dist_explain [--json] [--report FILE] FILE...",
    "Find the first real failure in a run's log, and say what to change. Name one file, or one "
    "per rank or node, or flight-recorder dumps or their folder. As %%dist_explain, the cell is "
    "the log.",
    "%dist_explain slurm-4242.out",
)
EXPLAIN.add_argument("files", nargs="*", metavar="FILE")
EXPLAIN.add_argument("--json", action="store_true", help="print the verdict as one JSON object")
EXPLAIN.add_argument("--report", metavar="FILE", help="also write a .html or .md report")


@magics_class
class ExplainMagics(DistMagics):
    @line_cell_magic
    @documented_by(EXPLAIN)
    def dist_explain(self, line: str, cell: str | None = None) -> None:
        from nbdist.inspection.files import explain  # slow to import

        options = self.parse(EXPLAIN, line)
        if not options.files and cell is None:
            raise NbdistError(
                "%dist_explain needs a log: name a file, or paste it in a %%dist_explain cell."
            )
        verdict = explain(*options.files, text=cell)
        if options.report:
            from nbdist.views.report import write_log_report  # slow to import

            write_log_report(options.report, verdict, options.files)
        if options.json:
            print(json.dumps(verdict.to_dict()))
        else:
            show_verdict(verdict)
