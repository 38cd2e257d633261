"""Compares a run with a rerun on one rank."""

from collections import Counter
from dataclasses import replace

import msgspec

from nbdist.cluster.core import ClusterCore
from nbdist.diagnose.live.baseline import Reference, baseline_evidence, reference_of
from nbdist.errors import NbdistError
from nbdist.operations.reruns import Tell, can_move, rerun, run_to
from nbdist.protocol.verdict import Verdict


def with_baseline(cluster: ClusterCore, tell: Tell = print) -> Verdict:
    """The verdict, with how a run on one rank compares as far as the failing stage."""
    verdict = cluster.why()
    with cluster.lock:
        reference = reference_of(cluster.state, verdict)
    if cluster.spec.nproc == 1:
        raise NbdistError("This run has one rank, so it is its own baseline; launch with -n 2.")
    if cluster.spec.is_job:
        raise NbdistError(
            f"{cluster.spec.title} decides how many ranks it starts: launch it with one yourself."
        )
    if verdict.outcome == "ok" and not reference.stages:
        raise NbdistError("The run has not completed a stage yet; %dist_step first.")
    with rerun(cluster, replace(cluster.spec, nproc=1), tell) as single:
        _follow(single, reference)
        its_verdict = single.why()
        with cluster.lock, single.lock:
            evidence = baseline_evidence(
                reference, verdict, cluster.state, single.state, its_verdict
            )
    return msgspec.structs.replace(verdict, evidence=[*verdict.evidence, *evidence])


def _follow(single: ClusterCore, reference: Reference) -> None:
    """Run just past the point that the reference came to."""
    known = Counter(reference.stages)
    rank = single.state.ranks[0]
    while can_move(single) and not rank.step:
        if Counter(rank.completed) - known:
            return
        single.step()
    run_to(single, reference.step)
