"""The magic that looks at a job which nbdist did not start."""

import json

from IPython.core.magic import line_magic, magics_class

from nbdist.cli.options import add_inspect_options
from nbdist.cli.output import add_output_options
from nbdist.magics.base import DistMagics, documented_by, magic_parser
from nbdist.views.notebook import show_verdict

INSPECT = magic_parser(
    "%dist_inspect [OPTIONS] [PID]",
    "Read the stacks of a running job's ranks from outside, and say who waits in what and who is "
    "elsewhere. The job is not paused, and runs no code for it.",
    "%dist_inspect 41873",
)
add_inspect_options(INSPECT)
add_output_options(INSPECT)


@magics_class
class InspectMagics(DistMagics):
    @line_magic
    @documented_by(INSPECT)
    def dist_inspect(self, line: str) -> None:
        from nbdist.inspection.watching import inspect  # slow to import
        from nbdist.views.inspection import details_text
        from nbdist.views.report import check_report_path, write_report

        options = self.parse(INSPECT, line)
        if options.report:
            check_report_path(options.report)
        inspection = inspect(options.pid, options.seconds)
        details = details_text(inspection)
        if options.report:
            write_report(options.report, inspection.verdict, stacks=details)
        if options.json:
            print(json.dumps(inspection.verdict.to_dict()))
        else:
            show_verdict(inspection.verdict)
            print(details)
