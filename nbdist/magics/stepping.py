"""The magics that start, move and end the ranks."""

import contextlib
from collections.abc import Iterator
from typing import Any

from IPython.core.magic import line_cell_magic, line_magic, magics_class

from nbdist.api import runs, searches
from nbdist.cli.options import add_launch_options, add_record_option, launch_options, variables
from nbdist.cluster import ClusterCore
from nbdist.errors import Interrupted, NbdistError
from nbdist.launching import LaunchSpec, resolve
from nbdist.launching.resolution import shell_command
from nbdist.magics.base import DistMagics, add_replace_option, documented_by, magic_parser
from nbdist.protocol.breakpoints import LineMode
from nbdist.protocol.stages import STAGES
from nbdist.views.notebook import show_dashboard, show_step, show_verdict

LAUNCH = magic_parser(
    "%dist_launch [OPTIONS] [COMMAND]",
    "Start ranks in the background and pause them before the script's first line. COMMAND is a "
    "script, -m module, a torchrun, accelerate or deepspeed line, or any other that starts ranks, "
    "such as `bash train.sh`. "
    "Without one the ranks are idle, for %%dist cells. As %%dist_launch, the cell is the script.",
    "%dist_launch -n 2 train.py --batch-size 8",
)
add_launch_options(LAUNCH)
add_record_option(LAUNCH)
LAUNCH.add_argument(
    "--detach",
    action="store_true",
    help="let the run outlive the kernel, for %%dist_open to take up; it needs --record",
)
LAUNCH.add_argument(
    "--shell", action="store_true", help="as %%%%dist_launch, run the cell as a shell script"
)
add_replace_option(LAUNCH)

STEP = magic_parser(
    "%dist_step [STAGE]",
    "Run to the end of the next stage, or of the named one, and show its key facts.",
    "%dist_step first_forward",
)
_STAGES = f"{', '.join(STAGES)}, or one of your own"
STEP.add_argument("stage", nargs="?", metavar="STAGE", help=_STAGES)

CONTINUE = magic_parser(
    "%dist_continue [--until-step N] [--background]",
    "Run on to the end, a breakpoint, a failure or a deadlock. Interrupting the kernel pauses the "
    "ranks.",
    "%dist_continue --until-step 500",
)
CONTINUE.add_argument("--until-step", type=int, metavar="N", help="pause at the end of that step")
CONTINUE.add_argument("--background", action="store_true", help="return at once")

NEXT = magic_parser(
    "%dist_next [--into | --out]",
    "Move all paused ranks by one line of your code, and say so if they take different branches.",
    "%dist_next --into",
)
_add_mode = NEXT.add_mutually_exclusive_group().add_argument
_add_mode("--into", action="store_true", help="stop in a function of yours that the line calls")
_add_mode("--out", action="store_true", help="run until this function has returned")

RESTART = magic_parser(
    "%dist_restart [OPTIONS] [STAGE]",
    "Start again with the code as it is now, and run to STAGE. The ranks are forked with their "
    "libraries already imported, unless that could change the run.",
    "%dist_restart first_forward --env CUDA_LAUNCH_BLOCKING=1",
)
RESTART.add_argument("stage", nargs="?", metavar="STAGE", help=_STAGES)
RESTART.add_argument("--env", action="append", metavar="K=V", help="set a variable from now on")
RESTART.add_argument("--cold", action="store_true", help="start fresh interpreters this time")

INTERRUPT = magic_parser(
    "%dist_interrupt",
    "Pause running ranks. Free blocked ones, and rebuild their groups with all variables kept.",
    "%dist_interrupt",
)
STOP = magic_parser("%dist_stop", "End the ranks and all that they started.", "%dist_stop")
STATUS = magic_parser("%dist_status", "Show the dashboard here.", "%dist_status")


@magics_class
class SteppingMagics(DistMagics):
    _dashboard: Any = None

    @line_cell_magic
    @documented_by(LAUNCH)
    def dist_launch(self, line: str, cell: str | None = None) -> None:
        options, command = self.parse_command(LAUNCH, line)
        if options.shell:
            if cell is None:
                raise NbdistError("--shell runs the cell, so write %%dist_launch --shell above it.")
            command, cell = shell_command(cell, self.parse_words(LAUNCH, line)[1]), None
        spec = resolve(command, launch_options(options), cell=cell)
        self.begin(spec, options.record, replace=options.replace, detach=options.detach)

    def begin(
        self, spec: LaunchSpec, record: str | None, *, replace: bool, detach: bool = False
    ) -> None:
        """Make it the notebook's run, in place of any earlier one."""
        file = runs.recording_file(record, detach=detach)
        searches.stop()
        earlier = runs.latest()
        if earlier is not None and not earlier.state.stopped:
            title, status = earlier.state.title, earlier.state.status
            if status == "running" and not replace and earlier.state.abilities.owns_ranks:
                raise NbdistError(f"{title} is still running; add --replace to end it.")
            if earlier.is_detached_and_paused and not replace:
                raise NbdistError(f"{title} is detached and only paused; add --replace to end it.")
            print(f"Replaced the {status} run of {title}.")
        self.show(runs.start_instead(spec, file, cold=not spec.options.warm, detach=detach))

    def show(self, cluster: ClusterCore) -> None:
        self._dashboard = show_dashboard(cluster)

    @line_magic
    @documented_by(STEP)
    def dist_step(self, line: str) -> None:
        stage = self.parse(STEP, line).stage
        with self._showing_outcome():
            self.cluster.step(stage)
            if stage is not None and self.cluster.state.status == "finished":
                print(f"The script ended before another {stage}.", flush=True)

    @line_magic
    @documented_by(CONTINUE)
    def dist_continue(self, line: str) -> None:
        options, cluster = self.parse(CONTINUE, line), self.cluster
        step = options.until_step
        reached = min((rank.step for rank in cluster.state.ranks), default=0)
        if step is not None and step < max(reached, 1):
            raise NbdistError(
                f"Steps count from 1 and {reached:,} are done, so the run cannot come to step "
                f"{step:,}; %dist_restart starts it again."
            )
        if options.background:
            cluster.resume(wait=False, until_step=step)
            return
        with self._showing_outcome():
            cluster.resume(until_step=step)

    @line_magic
    @documented_by(NEXT)
    def dist_next(self, line: str) -> None:
        options = self.parse(NEXT, line)
        mode: LineMode = "over"
        if options.into or options.out:
            mode = "into" if options.into else "out"
        with self._showing_outcome():
            self.cluster.next(mode)

    @line_magic
    @documented_by(INTERRUPT)
    def dist_interrupt(self, line: str) -> None:
        self.parse(INTERRUPT, line)
        with self._showing_outcome():
            self.cluster.interrupt()

    @line_magic
    @documented_by(RESTART)
    def dist_restart(self, line: str) -> None:
        options, cluster = self.parse(RESTART, line), self.cluster
        env = variables(options.env)
        searches.stop()
        was_stopped = cluster.state.stopped
        with self._showing_outcome():
            cluster.restart(options.stage, env=env, cold=options.cold, wait=False)
            if was_stopped:
                self._dashboard = show_dashboard(cluster)
            cluster.wait()

    @line_magic
    @documented_by(STOP)
    def dist_stop(self, line: str) -> None:
        self.parse(STOP, line)
        searches.stop()
        state = self.cluster.state  # read first: a detached run that has ended is a recording
        if state.recording:
            done = f"{state.recording} is a recording, so there is nothing to stop."
        elif state.abilities.owns_ranks:
            done = f"Stopped {state.title}."
        else:
            done = f"Stopped watching {state.title}."
        self.cluster.stop()
        self._refresh_saved()
        print(done)

    @line_magic
    @documented_by(STATUS)
    def dist_status(self, line: str) -> None:
        self.parse(STATUS, line)
        self._dashboard = show_dashboard(self.cluster)

    @contextlib.contextmanager
    def _showing_outcome(self) -> Iterator[None]:
        """Show where the ranks ended up, also when the kernel's interrupt paused them."""
        cluster = self.cluster
        state, told = cluster.state, len(cluster.state.notices)
        interrupted = False
        try:
            yield
        except KeyboardInterrupt:
            interrupted = True
        with cluster.lock:
            first_new = 0
            if cluster.state is state:
                first_new = told
            for notice in cluster.state.notices[first_new:]:
                print(notice, flush=True)
            if cluster.state.verdict is not None:
                show_verdict(cluster.state.verdict)
            show_step(cluster.state)
        self._refresh_saved()
        if interrupted:
            raise Interrupted(f"The run is {cluster.state.status}.")

    def _refresh_saved(self) -> None:
        if self._dashboard is not None:
            self._dashboard.refresh_saved()
