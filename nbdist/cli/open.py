"""`nbdist open`: a recorded run and its verdict."""

import sys
from pathlib import Path

from nbdist.cli.advice import for_terminal
from nbdist.cli.options import Parser
from nbdist.cli.output import add_output_options, print_verdict
from nbdist.cluster.opened import OpenedCore
from nbdist.views.recorded import frames_text
from nbdist.views.report import check_report_path, write_cluster_report
from nbdist.views.text import grid_text, heading_text, step_text


def main(words: list[str]) -> int:
    parser = Parser(
        prog="nbdist open",
        usage="nbdist open [--json] [--report FILE] FILE",
        description="Show a recorded run as it ended, or as it is now if its ranks live, and print "
        "its verdict.",
        epilog="example: nbdist open night.nbdist --report night.html",
    )
    parser.add_argument("file", metavar="FILE", help="a recording, from --record or %%dist_save")
    add_output_options(parser)
    options = parser.parse_args(words)
    if options.report:
        check_report_path(options.report)
    cluster = OpenedCore(Path(options.file), drives=False)
    verdict = for_terminal(cluster.why())
    with cluster.lock:
        state = cluster.state
        parts = heading_text(state), grid_text(state), step_text(state), frames_text(state)
    print("\n\n".join(filter(None, parts)), end="\n\n", file=sys.stderr)
    if options.report:
        write_cluster_report(options.report, cluster, verdict)
    cluster.disconnect()
    return print_verdict(verdict, as_json=options.json)
