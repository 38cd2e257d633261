"""How the commands that end in a verdict print it."""

import argparse
import json
import sys
from collections.abc import Sequence

from nbdist.protocol.verdict import Verdict
from nbdist.views.text import verdict_text


def add_output_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the verdict as one JSON object")
    parser.add_argument("--report", metavar="FILE", help="also write a .html or .md report")


def without_output_options(words: Sequence[str], command: Sequence[str]) -> list[str]:
    """The launch options and the command, to be given to another subcommand."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    add_output_options(parser)
    for option in ("--record", "--hold"):
        parser.add_argument(option)
    _, options = parser.parse_known_args(words[: len(words) - len(command)])
    return [*options, *command]


def print_verdict(verdict: Verdict, *, as_json: bool) -> int:
    """Returns the exit status."""
    if as_json:
        out = sys.stderr
    else:
        out = sys.stdout
    print(verdict_text(verdict), file=out)
    if as_json:
        print(json.dumps(verdict.to_dict()))
    return int(verdict.outcome != "ok")
