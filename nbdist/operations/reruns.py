"""Harmless reruns that add to a verdict: on one rank, or tracing a NaN to its origin."""

import contextlib
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import msgspec

from nbdist.cluster.core import ClusterCore
from nbdist.diagnose.live.baseline import Reference, baseline_evidence, reference_of
from nbdist.diagnose.live.silent.non_finite import non_finite_origins, with_origin
from nbdist.errors import NbdistError
from nbdist.launching import LaunchSpec
from nbdist.launching.sandbox import UNPROTECTED, in_sandbox
from nbdist.protocol.devices import NEW_PROCESS_BYTES
from nbdist.protocol.silent import NonFiniteOrigin
from nbdist.protocol.verdict import Verdict
from nbdist.state import RunState

Tell = Callable[[str], object]

HEADROOM = 1.25
LEAD = 2  # backwards that are traced before the one that had the number, and after it

_warned = False


def with_baseline(cluster: ClusterCore, tell: Tell = print) -> Verdict:
    """The verdict, with how a run on one rank compares as far as the failing stage."""
    verdict = cluster.why()
    with cluster.lock:
        reference = reference_of(cluster.state, verdict)
    if cluster.spec.nproc == 1:
        raise NbdistError("This run has one rank, so it is its own baseline; launch with -n 2.")
    if verdict.outcome == "ok" and not reference.stages:
        raise NbdistError("The run has not completed a stage yet; %dist_step first.")
    with _rerun(cluster, replace(cluster.spec, nproc=1), tell) as single:
        _follow(single, reference)
        with single.lock:
            evidence = baseline_evidence(reference, verdict, single.state, single.why())
    return msgspec.structs.replace(verdict, evidence=[*verdict.evidence, *evidence])


def _follow(single: ClusterCore, reference: Reference) -> None:
    """Run just past the point that the reference came to."""
    known = Counter(stage.stage for stage in reference.stages)
    rank = single.state.ranks[0]
    while _can_move(single) and not rank.step:
        if Counter(rank.completed) - known:
            return
        single.step()
    _run_to(single, reference.step)


def with_nan_trace(cluster: ClusterCore, tell: Tell = print) -> Verdict:
    """The verdict, with the module and the operation that first made its NaN or inf."""
    verdict = cluster.why()
    with cluster.lock:
        first = next(iter(non_finite_origins(cluster.state).values()), None)
    if first is None:
        raise NbdistError("No loss or gradient of this run was NaN or inf, so nothing is traced.")
    with _rerun(cluster, cluster.spec, tell) as again:
        again.ask("trace_non_finite", type(None), after_backwards=max(0, first.backward - LEAD - 1))
        for step in range(first.step + 1, first.step + LEAD + 2):
            _run_to(again, step)
            with again.lock:
                born = non_finite_origins(again.state)
            if born:
                rank = min(born)
                asked = again.ask("non_finite_birth", object, [rank], backward=born[rank].backward)
                return with_origin(
                    verdict, rank, msgspec.convert(asked[rank], NonFiniteOrigin | None)
                )
        missed = f"A rerun found no NaN or inf by step {step}"
        if (other := again.why()).outcome in ("failed", "hung"):
            missed = f"A rerun failed before the NaN or inf appeared: {other.summary}"
        else:
            missed += "; seed the script, so that it repeats"
    return msgspec.structs.replace(verdict, evidence=[*verdict.evidence, missed])


def _run_to(cluster: ClusterCore, step: int) -> None:
    """Past any breakpoint()."""
    while _can_move(cluster) and not non_finite_origins(cluster.state):
        if any(rank.step >= step for rank in cluster.state.ranks):
            return
        cluster.resume(until_step=step)


def _can_move(cluster: ClusterCore) -> bool:
    with cluster.lock:
        return cluster.state.status in ("starting", "running", "paused")


@contextlib.contextmanager
def _rerun(cluster: ClusterCore, spec: LaunchSpec, tell: Tell) -> Iterator[ClusterCore]:
    """A cluster of its own, so that the ranks of `cluster` can still be questioned."""
    global _warned
    if not spec.on_this_machine or spec.program.kind == "idle":
        raise NbdistError("Only a script that was launched on this machine can be rerun.")
    _make_room(cluster, spec.nproc, tell)
    if not _warned:
        _warned = True
        tell(UNPROTECTED)
    spec = replace(spec, master_port=None, notices=(), options=replace(spec.options, warm=False))
    with (
        tempfile.TemporaryDirectory(prefix="nbdist-rerun-") as folder,
        ClusterCore(in_sandbox(spec, Path(folder)), prewarm=False) as again,
    ):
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
