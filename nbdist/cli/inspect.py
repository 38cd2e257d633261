"""`nbdist inspect`: the verdict for a job that nbdist did not start."""

import sys

from nbdist.cli.advice import for_terminal
from nbdist.cli.options import Parser, add_inspect_options, parse
from nbdist.cli.output import add_output_options, print_verdict
from nbdist.errors import NbdistError
from nbdist.inspection.watching import inspect
from nbdist.views.inspection import details_text


def main(words: list[str]) -> int:
    parser = Parser(
        prog="nbdist inspect",
        usage="nbdist inspect [OPTIONS] [PID]",
        description="Read the stacks of a running job's ranks from outside, and say who waits in "
        "what and who is elsewhere. The job is not paused, and runs no code for it.",
        epilog="example: nbdist inspect 41873",
    )
    add_inspect_options(parser)
    add_output_options(parser)
    options, rest = parse(parser, words)
    if rest:
        raise NbdistError(f"nbdist inspect takes one pid, and not {rest[0]!r} as well.")
    if options.report:
        from nbdist.views.report import check_report_path, write_report  # slow to import

        check_report_path(options.report)
    inspection = inspect(options.pid, options.seconds)
    verdict, details = for_terminal(inspection.verdict), details_text(inspection)
    if options.report:
        write_report(options.report, verdict, stacks=details)
    print(details, end="\n\n", file=sys.stderr if options.json else sys.stdout)
    return print_verdict(verdict, as_json=options.json)
