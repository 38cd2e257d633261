"""The magic that reads a log."""

import json

from IPython.core.magic import line_cell_magic, magics_class

from nbdist.cli.output import add_output_options
from nbdist.errors import NbdistError
from nbdist.magics.base import DistMagics, documented_by, magic_parser
from nbdist.views.notebook import show_verdict

EXPLAIN = magic_parser(
    "%dist_explain [--json] [--report FILE] FILE...",
    "Find the first real failure in a run's log or flight-recorder dumps, and say what to change. "
    "As %%dist_explain, the cell is the log.",
    "%dist_explain slurm-4242.out",
)
EXPLAIN.add_argument(
    "files",
    nargs="*",
    metavar="FILE",
    help="a log, or one per rank or node; flight-recorder dumps, or their folder",
)
add_output_options(EXPLAIN)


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
