"""What the reruns that add evidence to a verdict have in common."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from nbdist.cluster import ClusterCore, LiveCore
from nbdist.diagnose.live.silent.non_finite import non_finite_origins
from nbdist.errors import NbdistError
from nbdist.launching import LaunchSpec
from nbdist.launching.sandbox import in_sandbox
from nbdist.protocol.devices import NEW_PROCESS_BYTES
from nbdist.state import RunState

Tell = Callable[[str], object]

HEADROOM = 1.25

_told: set[str] = set()


def run_to(cluster: ClusterCore, step: int) -> None:
    """Past any breakpoint()."""
    while can_move(cluster) and not non_finite_origins(cluster.state):
        if any(rank.step >= step for rank in cluster.state.ranks):
            return
        cluster.resume(until_step=step)


def can_move(cluster: ClusterCore) -> bool:
    with cluster.lock:
        return cluster.state.status in ("starting", "running", "paused")


@contextlib.contextmanager
def rerun(cluster: ClusterCore, spec: LaunchSpec, tell: Tell) -> Iterator[ClusterCore]:
    """A cluster of its own, so that the ranks of `cluster` can still be questioned."""
    if not spec.on_this_machine or spec.program.kind == "idle":
        raise NbdistError("Only a script that was launched on this machine can be rerun.")
    _make_room(cluster, spec.nproc, tell)
    spec = replace(spec, master_port=None, notices=(), options=replace(spec.options, warm=False))
    with (
        tempfile.TemporaryDirectory(prefix="nbdist-rerun-") as folder,
        LiveCore(in_sandbox(spec, Path(folder)), prewarm=False) as again,
    ):
        for notice in again.first_notices() or ():
            if notice not in _told and notice not in cluster.state.notices:
                _told.add(notice)
                tell(notice)
        yield again


def _make_room(cluster: ClusterCore, nproc: int, tell: Tell) -> None:
    with cluster.lock:
        state = cluster.state
        if state.stopped or has_room(state, nproc):
            return
        over = state.status in ("failed", "hung", "finished")
    if not over:
        raise NbdistError(
            "There is no memory for a rerun beside these ranks; end them with %dist_stop, which "
            "keeps the verdict, and ask again."
        )
    cluster.release()
    tell("The ranks were ended to make room for the rerun; %dist_restart brings them back.")


def has_room(state: RunState, nproc: int) -> bool:
    """Whether `nproc` more ranks fit beside these. What is unknown does not count as room."""
    sample = None
    if 0 in state.nodes:
        sample = state.nodes[0].sample
    if sample is None:
        return False
    # One rank holds the whole of a model that several have sharded.
    whole = sum if nproc < len(state.ranks) and _is_sharded(state) else max
    resident = whole([rank.resident or 0 for rank in state.ranks])
    if HEADROOM * nproc * resident > sample.host_available:
        return False
    if state.device != "cuda":
        return True
    need = whole([max(r.memory.reserved or 0, r.memory.peak or 0) for r in state.ranks])
    free = {gpu.uuid: gpu.free or 0 for gpu in sample.gpus}
    spare = [free.get(rank.memory.gpu, 0) for rank in state.ranks[:nproc] if rank.memory.gpu]
    return not need or min(spare, default=0) >= HEADROOM * need + NEW_PROCESS_BYTES


def _is_sharded(state: RunState) -> bool:
    return any(stage.wrapper not in (None, "ddp") for stage in state.ranks[0].stages)
