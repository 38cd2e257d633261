"""What `nbdist run --record` adds for a job that nobody watches."""

import argparse
import math
import os
import socket
import sys
from dataclasses import replace
from pathlib import Path

from nbdist.cluster import LiveCore
from nbdist.cluster.serving import RunServer
from nbdist.common.units import duration
from nbdist.errors import NbdistError
from nbdist.launching import LaunchOptions, LaunchSpec, resolve, same_line
from nbdist.launching.environment import LOOPBACK
from nbdist.launching.multinode import JOIN_TIMEOUT
from nbdist.machine.addresses import Endpoint, parse_endpoint
from nbdist.machine.keys import load_keys
from nbdist.machine.lifetime import adopt_orphans
from nbdist.node.joining import PATIENCE, launch_ranks
from nbdist.recording.writing import check_new_file
from nbdist.state import RunState

TO_SHOW_PROGRESS = 60.0  # seconds in which the other ranks may show that only a node has failed


def check_hold(options: argparse.Namespace) -> None:
    if options.hold is None:
        return
    if not options.record:
        raise NbdistError("--hold needs --record FILE, by which a notebook finds the ranks.")
    if not 0 <= options.hold < math.inf:
        raise NbdistError(f"--hold takes a number of minutes, as in --hold 30, not {options.hold}.")


def plan(
    command: list[str], options: LaunchOptions, record: str, output: int
) -> tuple[LaunchSpec, Path]:
    """On all but one of several machines, this serves as a node and does not return."""
    share = same_line.share_of(command, options)
    if share is not None:
        load_keys(create=True)
    if share is not None and not share.keeps_run:
        patience = PATIENCE if share.together else JOIN_TIMEOUT
        launch_ranks(share.address, share.index, patience, spare_output=(output, 2))
    file = check_new_file(_of_this_attempt(Path(record)))
    adopt_orphans()  # the ranks, should their node be killed
    if share is not None:
        return same_line.whole_launch(command, options, share), file
    spec = resolve(command, replace(options, listen=None))
    if spec.remote is not None:  # otherwise --listen is only for the notebook of --hold
        spec = resolve(command, options)
    return spec, file


def _of_this_attempt(file: Path) -> Path:
    """Slurm runs the same line again after a preemption."""
    attempt = os.environ.get("SLURM_RESTART_COUNT", "0")
    if attempt == "0" or not file.exists():
        return file
    again = file.with_stem(f"{file.stem}.restart{attempt}")
    print(f"nbdist: the job was requeued, so this is recorded in {again}.", file=sys.stderr)
    return again


def hold(cluster: LiveCore, minutes: float, listen: str | None) -> None:
    """Under Slurm or on several machines, the notebook is likely to be on another one."""
    host = LOOPBACK
    if listen is not None:
        host = parse_endpoint(listen).host
    elif "SLURM_JOB_ID" in os.environ:
        host = same_line.EVERY_ADDRESS
    elif cluster.spec.remote is not None:
        host = cluster.spec.remote.listen.host
    held = f"The ranks are held on {socket.gethostname()} for {duration(minutes * 60)}."
    try:
        server = RunServer(cluster, Endpoint(host), held)
    except NbdistError as error:
        cluster.tell(f"The ranks cannot be held. {error}")
        return
    try:
        server.serve(minutes * 60)
    finally:
        server.close()


def trains_without_its_node(cluster: LiveCore) -> bool:
    """A node may be lost while its ranks live. Then the others go on taking steps."""

    def is_decided(state: RunState) -> bool:
        return bool(state.failed_ranks or not state.lost_nodes or state.furthest_step > before + 1)

    with cluster.lock:
        state = cluster.state
        if state.stopped or not state.out_of_reach:
            return False
        before = state.furthest_step
        cluster.wait_for(is_decided, TO_SHOW_PROGRESS)
        finished = any(rank.phase == "finished" for rank in state.ranks)
        moved = finished or state.furthest_step > before + 1
        return bool(state.lost_nodes and moved and not state.failed_ranks)
