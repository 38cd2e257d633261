"""`nbdist run`: a whole run in the terminal."""

import argparse
import contextlib
import signal
import sys
from typing import NoReturn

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
        "COMMAND is a script, -m module, a launcher's line, or any other that starts ranks.",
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


class _Signalled(BaseException):
    """Its argument is the signal. Unlike an interrupt, it does not pause the ranks first."""


def _on_signal(number: int, _: object) -> NoReturn:
    _ignore_signals()
    raise _Signalled(number)


def _ignore_signals() -> None:
    """A scheduler may send several, and the ranks' grace has begun."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)


def _run(spec: LaunchSpec, options: argparse.Namespace, launch: list[str]) -> Verdict:
    with ClusterCore(spec, prewarm=False, grace=GRACE) as cluster:
        if options.json:
            out = sys.stderr
        else:
            out = sys.stdout
        progress = Progress(cluster, out, sys.stderr)
        verdict, received = _until_signalled(cluster, progress)
        verdict = cluster.secrets.mask_all(for_terminal(verdict, launch))
        with cluster.lock:
            progress.finish()
            if verdict.outcome in ("failed", "hung"):
                print(step_text(cluster.state), file=sys.stderr)
        if options.report:
            write_cluster_report(options.report, cluster, verdict)
        with contextlib.suppress(KeyboardInterrupt):  # it only cuts the ranks' grace short
            if received is None:
                cluster.stop()
            else:
                cluster.end(received)
    return verdict


def _until_signalled(cluster: ClusterCore, progress: Progress) -> tuple[Verdict, int | None]:
    try:
        signal.signal(signal.SIGTERM, _on_signal)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
            signal.signal(signal.SIGHUP, _on_signal)
        _to_the_end(cluster, progress)
        _ignore_signals()
        return cluster.why(), None
    except _Signalled as signalled:
        return _interrupted(cluster.why()), signalled.args[0]
    except KeyboardInterrupt:
        return _interrupted(cluster.why()), signal.SIGINT


def _to_the_end(cluster: ClusterCore, progress: Progress) -> None:
    _to_the_ranks_end(cluster, progress)
    while cluster.state.status in ("failed", "hung"):
        if not cluster.fail_launcher(f"nbdist: {cluster.why().summary}\n"):
            return
        _to_the_ranks_end(cluster, progress)


def _to_the_ranks_end(cluster: ClusterCore, progress: Progress) -> None:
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
