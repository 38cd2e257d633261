"""`nbdist doctor`: check the machine and a launch."""

from nbdist.cli.advice import for_terminal
from nbdist.cli.options import Parser, add_doctor_options, launch_options, parse
from nbdist.cli.output import add_output_options, print_verdict
from nbdist.operations.doctor import examine
from nbdist.views.report import check_report_path, write_report


def main(words: list[str]) -> int:
    parser = Parser(
        prog="nbdist doctor",
        usage="nbdist doctor [OPTIONS] [COMMAND]",
        description="Check the driver, the GPUs, the port, free space and the libraries for a "
        "launch, without running its script.",
        epilog="example: nbdist doctor torchrun --nproc-per-node 4 train.py",
    )
    add_doctor_options(parser)
    add_output_options(parser)
    options, command = parse(parser, words)
    if options.report:
        check_report_path(options.report)
    verdict = examine(command, launch_options(options), collectives=options.collectives)
    verdict = for_terminal(verdict)
    if options.report:
        write_report(options.report, verdict)
    return print_verdict(verdict, as_json=options.json)
