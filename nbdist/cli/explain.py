"""`nbdist explain`: the verdict for a log."""

import sys
from typing import IO

from nbdist.cli.advice import for_terminal
from nbdist.cli.options import Parser, parse
from nbdist.cli.output import add_output_options, print_verdict
from nbdist.errors import NbdistError
from nbdist.inspection.files import explain


def main(words: list[str]) -> int:
    parser = Parser(
        prog="nbdist explain",
        usage="nbdist explain [--json] [--report FILE] FILE...",
        description="Find the first real failure in a run's log or flight-recorder dumps, and say "
        "what to change.",
        epilog="example: nbdist explain node0.log node1.log.gz",
    )
    parser.add_argument(
        "files",
        nargs="*",
        metavar="FILE",
        help="a log, or one per rank or node; flight-recorder dumps, or their folder; - reads "
        "standard input",
    )
    add_output_options(parser)
    options, rest = parse(parser, words)
    names = [*options.files, *rest]
    if not names and sys.stdin.isatty():
        raise NbdistError("nbdist explain needs a log: name a file, or pass - and paste it.")
    verdict = for_terminal(explain(*map(_source, names or ["-"])))
    if options.report:
        from nbdist.views.report import write_log_report  # slow to import

        write_log_report(options.report, verdict, names)
    return print_verdict(verdict, as_json=options.json)


def _source(name: str) -> str | IO[bytes]:
    if name == "-":
        return sys.stdin.buffer
    return name
