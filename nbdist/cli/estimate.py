"""`nbdist estimate`: the peak, before any launch."""

import json
import sys

from nbdist.cli.options import Parser, add_estimate_options, parse
from nbdist.errors import NbdistError
from nbdist.estimation.estimates import estimate
from nbdist.views.memory.estimate import estimate_text


def main(words: list[str]) -> int:
    parser = Parser(
        prog="nbdist estimate",
        usage="nbdist estimate MODEL [OPTIONS]",
        description="Predict one rank's peak for AdamW training, without loading any weights.",
        epilog="example: nbdist estimate config.json --dtype bf16 --lora-r 8 --gpu-memory 48GiB",
    )
    add_estimate_options(parser)
    parser.add_argument("--json", action="store_true", help="print the estimate as one JSON object")
    options, rest = parse(parser, words)
    if rest:
        raise NbdistError(f"nbdist estimate takes one model, so leave out {rest[0]!r}.")
    as_json = vars(options).pop("json")
    found = estimate(**vars(options))
    if as_json:
        out = sys.stderr
    else:
        out = sys.stdout
    print(estimate_text(found), file=out)
    if as_json:
        print(json.dumps(found.to_dict()))
    return 0
