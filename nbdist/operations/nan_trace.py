"""Reruns a script to find the operation that first made a NaN or inf."""

import msgspec

from nbdist.cluster.core import ClusterCore
from nbdist.diagnose.live.silent.non_finite import non_finite_origins, with_origin
from nbdist.errors import NbdistError
from nbdist.operations.reruns import Tell, rerun, run_to
from nbdist.protocol.silent import NonFiniteOrigin
from nbdist.protocol.verdict import Verdict

LEAD = 2  # backwards that are traced before the one that had the number, and after it


def with_nan_trace(cluster: ClusterCore, tell: Tell = print) -> Verdict:
    """The verdict, with the module and the operation that first made its NaN or inf."""
    verdict = cluster.why()
    with cluster.lock:
        first = next(iter(non_finite_origins(cluster.state).values()), None)
    if first is None:
        raise NbdistError("No loss or gradient of this run was NaN or inf, so nothing is traced.")
    with rerun(cluster, cluster.spec, tell) as again:
        again.ask("trace_non_finite", type(None), after_backwards=max(0, first.backward - LEAD - 1))
        for step in range(first.step + 1, first.step + LEAD + 2):
            run_to(again, step)
            with again.lock:
                origins = non_finite_origins(again.state)
            if origins:
                rank = min(origins)
                asked = again.ask(
                    "non_finite_origin", object, [rank], backward=origins[rank].backward
                )
                return with_origin(
                    verdict, rank, msgspec.convert(asked[rank], NonFiniteOrigin | None)
                )
        missed = f"A rerun found no NaN or inf by step {step}"
        if (other := again.why()).outcome in ("failed", "hung"):
            missed = f"A rerun failed before the NaN or inf appeared: {other.summary}"
        else:
            missed += "; seed the script, so that it repeats"
    return msgspec.structs.replace(verdict, evidence=[*verdict.evidence, missed])
