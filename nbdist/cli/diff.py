"""`nbdist diff`: what differs between two recorded runs."""

import json
import sys

from nbdist.api.diffs import diff
from nbdist.cli.options import Parser, parse
from nbdist.errors import NbdistError
from nbdist.views.diff.content import diff_text


def main(words: list[str]) -> int:
    parser = Parser(
        prog="nbdist diff",
        usage="nbdist diff [--json] [--report FILE] A B",
        description="Show what differs between two runs in command, config, code, versions, "
        "environment, model and optimizer, and the first step at which their data, loss, gradient "
        "norm or learning rate part.",
        epilog="example: nbdist diff monday.nbdist tuesday.nbdist",
    )
    parser.add_argument("a", metavar="A", help="a recording, such as of the run that worked")
    parser.add_argument("b", metavar="B", help="another recording")
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    parser.add_argument("--report", metavar="FILE", help="also write a .html or .md report")
    options, rest = parse(parser, words)
    if rest:
        raise NbdistError(f"nbdist diff compares two runs, so leave out {rest[0]!r}.")
    found = diff(options.a, options.b)
    if options.report:
        from nbdist.views.report import write_diff_report  # slow to import

        write_diff_report(options.report, found)
    print(diff_text(found), file=sys.stderr if options.json else sys.stdout)
    if options.json:
        print(json.dumps(found.to_dict()))
    return 0
