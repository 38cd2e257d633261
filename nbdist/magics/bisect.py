"""`%dist_bisect` and `%%dist_bisect`: the largest value that fits."""

from IPython.core.magic import line_cell_magic, magics_class

from nbdist.api import runs, searches
from nbdist.api.bisection import Bisection
from nbdist.bisection.search import BisectionCore
from nbdist.cli.options import add_bisect_options, launch_options
from nbdist.cluster import ClusterCore
from nbdist.errors import Interrupted, NbdistError
from nbdist.launching import LaunchOptions
from nbdist.magics.base import DistMagics, add_replace_option, documented_by, magic_parser
from nbdist.views.dashboard.controls import Controls
from nbdist.views.notebook import run_and_show

BISECT = magic_parser(
    "%dist_bisect NAME=LO..HI [OPTIONS] [COMMAND]",
    "Find the largest value that fits in memory on every rank, by relaunching the last command. "
    "NAME is an option of the script, a key of its config file, or env:NAME. As %%dist_bisect, "
    "rerun the cell on the live ranks with the variable NAME set, and put their state back.",
    "%dist_bisect batch_size=1..256 --background",
)
add_bisect_options(BISECT)
BISECT.add_argument("--background", action="store_true", help="return at once; the buttons work")
add_replace_option(BISECT)


@magics_class
class BisectMagics(DistMagics):
    @line_cell_magic
    @documented_by(BISECT)
    def dist_bisect(self, line: str, cell: str | None = None) -> Bisection:
        options, command = self.parse_command(BISECT, line)
        search = searches.prepare(
            options.range,
            command,
            launch_options(options),
            cell=cell,
            steps=options.steps,
            replace=options.replace,
        )
        run_and_show(search, background=options.background)
        if not options.background and search.interrupted:
            raise Interrupted("The search was stopped; Resume carries on with it.")
        return Bisection(search)


def _is_replaced(cluster: ClusterCore) -> bool:
    return cluster is not runs.latest() or searches.under_way()


def _prepare_from_dashboard(cluster: ClusterCore, span: str) -> BisectionCore:
    if cluster is not runs.latest():
        raise NbdistError("A later launch has replaced this one; use %dist_bisect there.")
    return searches.prepare(span.strip(), (), LaunchOptions())


Controls.is_replaced, Controls.prepare_search = _is_replaced, _prepare_from_dashboard
