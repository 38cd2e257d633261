"""`nbdist bisect`: the largest value that fits."""

import json
import signal
import sys
from typing import TextIO

from nbdist.api import searches
from nbdist.cli.advice import for_terminal, in_terminal_terms
from nbdist.cli.options import Parser, add_bisect_options, launch_options, parse
from nbdist.errors import NbdistError
from nbdist.views.bisection.content import conclusion_text, print_trials


def main(words: list[str]) -> int:
    parser = Parser(
        prog="nbdist bisect",
        usage="nbdist bisect NAME=LO..HI [OPTIONS] COMMAND",
        description="Find the largest value that fits in memory on every rank. NAME is an option "
        "of the script, a key of its config file, or env:NAME.",
        epilog="example: nbdist bisect batch_size=1..256 -n 2 train.py --batch-size 64",
    )
    add_bisect_options(parser)
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    options, command = parse(parser, words)
    if not command:
        raise NbdistError("nbdist bisect needs a script or a launcher line after NAME=LO..HI.")
    search = searches.prepare(options.range, command, launch_options(options), steps=options.steps)
    out: TextIO = sys.stderr if options.json else sys.stdout
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print_trials(search, out)
    search.resume()
    search.wait()
    findings = list(filter(None, map(in_terminal_terms, search.findings())))
    verdict = search.verdict and for_terminal(search.verdict)
    print(conclusion_text(findings, verdict), file=out)
    if options.json:
        own = {"findings": findings, "verdict": verdict and verdict.to_dict()}
        print(json.dumps(search.to_dict() | own))
    return int(search.status != "done")
