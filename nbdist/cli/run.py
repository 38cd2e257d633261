"""`nbdist run`: a whole run in the terminal."""

import argparse
import signal
import sys

import msgspec

from nbdist.cli.advice import for_terminal
from nbdist.cli.options import Parser, add_launch_options, launch_options, parse
from nbdist.cli.output import add_output_options, print_verdict, without_output_options
from nbdist.cluster import ClusterCore
from nbdist.errors import NbdistError
from nbdist.launching import LaunchRefused, LaunchSpec, resolve
from nbdist.protocol.verdict import Verdict
from nbdist.views.report import check_report_path, write_cluster_report, write_report
from nbdist.views.terminal import Progress
from nbdist.views.text import step_text

# After one rank fails, the others get this long to fail too, so that the verdict lists all.
GRACE = 5.0


def main(words: list[str]) -> int:
    parser = Parser(
        prog="nbdist run",
        usage="nbdist run [OPTIONS] COMMAND",
        description="Run to the end, a failure or a proven deadlock, and print the verdict. "
        "COMMAND is a script, -m module, or the launcher line that you already have.",
        epilog="example: nbdist run -n 2 train.py --batch-size 8",
    )
    add_launch_options(parser)
    add_output_options(parser)
    options, command = parse(parser, words)
    if not command:
        raise NbdistError(
            "nbdist run needs a script or a launcher line, as in nbdist run train.py."
        )
    if options.report:
        check_report_path(options.report)
    launch = without_output_options(words, command)
    try:
        verdict = _run(resolve(command, launch_options(options)), options, launch)
    except LaunchRefused as refusal:
        verdict = for_terminal(refusal.verdict, launch)
        if options.report:
            write_report(options.report, verdict)
    return print_verdict(verdict, as_json=options.json)


def _run(spec: LaunchSpec, options: argparse.Namespace, launch: list[str]) -> Verdict:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ClusterCore(spec, prewarm=False, grace=GRACE) as cluster:
        if options.json:
            out = sys.stderr
        else:
            out = sys.stdout
        progress = Progress(cluster, out, sys.stderr)
        try:
            _to_the_end(cluster, progress)
            verdict = cluster.why()
        except KeyboardInterrupt:
            verdict = _interrupted(cluster.why())
        verdict = cluster.secrets.mask_all(for_terminal(verdict, launch))
        with cluster.lock:
            progress.finish()
            if verdict.outcome in ("failed", "hung"):
                print(step_text(cluster.state), file=sys.stderr)
        if options.report:
            write_cluster_report(options.report, cluster, verdict)
    return verdict


def _to_the_end(cluster: ClusterCore, progress: Progress) -> None:
    cluster.resume()
    while cluster.state.status in ("paused", "running", "starting"):
        if any(rank.phase == "paused" for rank in cluster.state.ranks):
            progress.say("going past breakpoint(); launch from a notebook to stop there.")
        cluster.resume()


def _interrupted(so_far: Verdict) -> Verdict:
    if so_far.cause:
        also = [so_far]
    else:
        also = []
    return msgspec.structs.replace(
        so_far,
        outcome="failed",
        cause="external-signal",
        ranks=[],
        summary="The run was interrupted before it ended.",
        also=also,
    )
