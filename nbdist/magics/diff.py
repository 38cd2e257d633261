"""`%dist_diff`: what differs between two runs."""

import json

from IPython.core.magic import line_magic, magics_class

from nbdist.magics.base import DistMagics, documented_by, magic_parser
from nbdist.views.notebook import show, show_curves

DIFF = magic_parser(
    "%dist_diff [--json] A [B]",
    "Show what differs between two runs in command, config, code, versions, environment, model "
    "and optimizer, and the first step at which their data, loss, gradient norm or learning rate "
    "part.",
    "%dist_diff yesterday.nbdist",
)
DIFF.add_argument("a", metavar="A", help="a recording, such as of the run that worked")
DIFF.add_argument("b", metavar="B", nargs="?", help="another recording (default: the current run)")
DIFF.add_argument("--json", action="store_true", help="print the result as one JSON object")


@magics_class
class DiffMagics(DistMagics):
    @line_magic
    @documented_by(DIFF)
    def dist_diff(self, line: str) -> None:
        from nbdist.api.diffs import diff  # these are slow to import
        from nbdist.views.diff.content import diff_html, diff_text
        from nbdist.views.diff.curves import diff_plots

        options = self.parse(DIFF, line)
        found = diff(options.a, options.b)
        if options.json:
            print(json.dumps(found.to_dict()))
            return
        show(diff_text(found), diff_html(found))
        show_curves(diff_plots(found))
