"""The magic that gives the verdict."""

import functools
import json
import sys

from IPython.core.magic import line_magic, magics_class

from nbdist.magics.base import DistMagics, documented_by, magic_parser
from nbdist.operations.baseline import with_baseline
from nbdist.operations.nan_trace import with_nan_trace
from nbdist.views.notebook import show_verdict

WHY = magic_parser(
    "%dist_why [OPTIONS]",
    "Show the verdict on the run so far: which rank failed, at which stage and line, why, and "
    "what to change.",
    "%dist_why --json",
)
WHY.add_argument("--json", action="store_true", help="print the verdict as one JSON object")
_RERUNS = WHY.add_mutually_exclusive_group()
_RERUNS.add_argument(
    "--baseline",
    dest="rerun",
    action="store_const",
    const=with_baseline,
    help="rerun on one rank as far as the failing stage, and show where the runs part",
)
_RERUNS.add_argument(
    "--trace-nan",
    dest="rerun",
    action="store_const",
    const=with_nan_trace,
    help="rerun as far as the first NaN or inf, and name the module that made it",
)


@magics_class
class WhyMagics(DistMagics):
    @line_magic
    @documented_by(WHY)
    def dist_why(self, line: str) -> None:
        options = self.parse(WHY, line)
        tell = functools.partial(print, file=sys.stderr if options.json else None, flush=True)
        if options.rerun:
            verdict = options.rerun(self.cluster, tell)
        else:
            verdict = self.cluster.why()
        if options.json:
            print(json.dumps(verdict.to_dict()))
        else:
            show_verdict(verdict)
