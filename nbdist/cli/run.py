"""`nbdist run`: a whole run in the terminal."""

import argparse
import contextlib
import signal
import sys

from nbdist.cli import unattended
from nbdist.cli.advice import for_terminal
from nbdist.cli.options import Parser, add_launch_options, add_record_option, launch_options, parse
from nbdist.cli.output import add_output_options, print_verdict, without_output_options
from nbdist.cluster import LiveCore
from nbdist.cluster.planning import check_movable
from nbdist.cluster.signals import Signalled, ignore_signals, raise_on_signals
from nbdist.common.log import describe_bug
from nbdist.diagnose.live import describe_waits, interrupted
from nbdist.errors import NbdistError
from nbdist.launching import LaunchRefused, resolve
from nbdist.protocol.run_events import Entry, Judged
from nbdist.protocol.verdict import Verdict
from nbdist.state import RunState
from nbdist.views.report import check_report_path, write_cluster_report, write_report
from nbdist.views.terminal import Progress
from nbdist.views.text import step_text, verdict_text

# After one rank fails, the others get this long to fail too, so that the verdict lists all.
GRACE = 5.0


def main(words: list[str]) -> int:
    parser = Parser(
        prog="nbdist run",
        usage="nbdist run [OPTIONS] COMMAND",
        description="Run to the end, a failure or a proven deadlock, and print the verdict. "
        "COMMAND is a script, -m module, a launcher's line, or any other that starts ranks, "
        "such as `bash train.sh`.",
        epilog="example: nbdist run -n 2 train.py --batch-size 8",
    )
    add_launch_options(parser)
    add_record_option(parser)
    parser.add_argument(
        "--hold",
        type=float,
        metavar="MINUTES",
        help="keep failed or hung ranks that long for %%dist_open; it needs --record",
    )
    add_output_options(parser)
    options, command = parse(parser, words)
    if not command:
        raise NbdistError(
            "nbdist run needs a script or a launcher line, as in nbdist run train.py."
        )
    if options.report:
        check_report_path(options.report)
    unattended.check_hold(options)
    launch = without_output_options(words, command)
    try:
        verdict = _run(command, options, launch)
    except LaunchRefused as refusal:
        verdict = for_terminal(refusal.verdict, launch)
        if options.report:
            write_report(options.report, verdict)
    return print_verdict(verdict, as_json=options.json)


def _run(command: list[str], options: argparse.Namespace, launch: list[str]) -> Verdict:
    out = sys.stderr if options.json else sys.stdout
    file = output = None
    if options.record:
        output = out.fileno()
        spec, file = unattended.plan(command, launch_options(options), options.record, output)
    else:
        spec = resolve(command, launch_options(options))
    with LiveCore(spec, prewarm=False, grace=GRACE, unattended=output) as cluster:
        cluster.record_to(file)
        progress = Progress(cluster, out, sys.stderr)
        try:
            driver = _Driver(cluster, progress, options)
            received = driver.until_signalled()
            verdict = cluster.secrets.mask_all(for_terminal(driver.verdict(), launch))
            with cluster.lock:
                progress.finish()
                if verdict.outcome in ("failed", "hung"):
                    progress.write(step_text(cluster.state))
        finally:  # leaving the block would end the training
            if (status := cluster.wait_if_abandoned()) is not None:
                progress.say(f"the training has ended with status {status}.")
        if options.report:
            write_cluster_report(options.report, cluster, verdict)
        with contextlib.suppress(KeyboardInterrupt):  # it only cuts the ranks' grace short
            if received is None:
                cluster.stop()
            else:
                cluster.end(received)
    return verdict


class _Driver:
    """Moves the ranks on until nothing more is to come."""

    def __init__(self, cluster: LiveCore, progress: Progress, options: argparse.Namespace) -> None:
        self._cluster, self._progress, self._options = cluster, progress, options
        self._held: tuple[RunState, Verdict] | None = None
        self._waits: list[str] = []  # the latest, while all ranks lived
        cluster.listen(self._hear)

    def _hear(self, entry: Entry) -> None:
        state = self._cluster.state
        if isinstance(entry.event, Judged) and not (state.failed_ranks or state.lost_nodes):
            self._waits = describe_waits(state)

    def verdict(self) -> Verdict:
        """A restart that a notebook has left unfinished does not make up for the failure."""
        verdict = self._cluster.why()
        if self._held and verdict.outcome == "ok" and self._cluster.state.status != "finished":
            return self._held[1]
        return verdict

    def until_signalled(self) -> int | None:
        """Returns the signal, if there was one."""
        try:
            raise_on_signals()
            self._to_the_end()
            ignore_signals()
            return None
        except Signalled as signalled:
            received = signalled.number
        except KeyboardInterrupt:
            received = signal.SIGINT
        except Exception as error:
            if not self._options.record:
                raise
            self._cluster.give_up(describe_bug("nbdist failed", error))
            return None
        verdict = interrupted(self._cluster.why(), received, self._waits)
        if self._held is not None and self._held[0] is self._cluster.state:
            verdict = self._held[1]
        self._cluster.conclude(verdict)
        return received

    def _to_the_end(self) -> None:
        cluster = self._cluster
        while True:
            self._to_the_ranks_end()
            if self._options.record and unattended.trains_without_its_node(cluster):
                cluster.give_up(None)
            state = cluster.state
            if state.stopped or state.status == "finished":
                return
            if state.status not in ("failed", "hung"):  # a lost node is back
                continue
            if self._options.hold and self._held is None:
                self._hold()
                if cluster.state is not state and self._can_go_on():  # after a notebook's restart
                    continue
            if not cluster.fail_launcher(f"nbdist: {cluster.why().summary}\n"):
                return

    def _can_go_on(self) -> bool:
        """The notebook may have left a cell running, or broken off a collective."""
        try:
            check_movable(self._cluster.spec, self._cluster.state)
        except NbdistError:
            return False
        return True

    def _to_the_ranks_end(self) -> None:
        cluster = self._cluster
        while not cluster.state.stopped:
            cluster.resume()
            if cluster.state.status not in ("paused", "running", "starting"):
                return
            if any(rank.phase == "paused" for rank in cluster.state.ranks):
                self._progress.say("going past breakpoint(); launch from a notebook to stop there.")

    def _hold(self) -> None:
        cluster = self._cluster
        self._held = cluster.state, cluster.why()
        self._progress.write(verdict_text(cluster.secrets.mask_all(self._held[1])))
        unattended.hold(cluster, self._options.hold, self._options.listen)
