"""Prove with real ranks that collectives work, or find the NCCL setting that makes them."""

from collections.abc import Callable
from dataclasses import replace

from nbdist.cluster import ClusterCore, LiveCore
from nbdist.common.grouping import group_by_value
from nbdist.common.units import duration
from nbdist.common.wording import ranks_that
from nbdist.diagnose.causes import CAUSES
from nbdist.launching import LaunchOptions, LaunchSpec
from nbdist.protocol.program import Program
from nbdist.protocol.verdict import Verdict
from nbdist.state import RankState, RunState

TIME_LIMIT = 30.0
_START_LIMIT = 180.0
_REMEDIES = (("NCCL_P2P_DISABLE",), ("NCCL_IB_DISABLE",), ("NCCL_P2P_DISABLE", "NCCL_IB_DISABLE"))
_SCRIPT = """\
import os

import torch
import torch.distributed as dist

if {cuda}:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if {cuda} else "gloo")
ranks = dist.get_world_size()
values = torch.full([2**18], dist.get_rank() + 1.0, device="cuda" if {cuda} else "cpu")
dist.all_reduce(values)
if not values.eq(ranks * (ranks + 1) // 2).all():
    raise RuntimeError("all_reduce gave a wrong sum")
dist.destroy_process_group()
"""


def all_reduce(spec: LaunchSpec) -> Verdict:
    """One attempt, by ranks that have the launch's interpreter and environment."""
    limit = spec.options.hang_timeout or TIME_LIMIT
    trial = replace(
        spec,
        program=Program("cell", _SCRIPT.format(cuda=spec.device == "cuda")),
        options=LaunchOptions(warm=False),
        master_port=None,
        local_rank_flag=None,
        plain_process=False,
        sandboxed=True,  # which also spares it the quick checks
    )
    with LiveCore(trial) as cluster:
        cluster.resume(wait=False)
        if not cluster.wait_for(_under_way, _START_LIMIT):
            return _hung(cluster, _START_LIMIT)
        if not cluster.wait(limit):
            return _hung(cluster, limit)
        return cluster.why()


def check_collectives(
    spec: LaunchSpec, attempt: Callable[[LaunchSpec], Verdict] = all_reduce
) -> Verdict | None:
    """A finding, or None if all is well."""
    first = attempt(spec)
    if first.outcome == "ok":
        return None
    if first.outcome == "hung":
        fault = "A small all_reduce hangs"
    else:
        fault = "A small all_reduce fails"
    evidence = [first.summary, *first.evidence]
    for names in _REMEDIES if spec.device == "cuda" else ():
        setting = " ".join(f"{name}=1" for name in names)
        retry = attempt(replace(spec, env=spec.env | dict.fromkeys(names, "1")))
        if retry.outcome == "ok":
            result = "it works"
        else:
            result = retry.outcome
        evidence.append(f"With {setting}: {result}")
        if retry.outcome == "ok":
            return Verdict(
                outcome=first.outcome,
                cause="nccl-transport",
                summary=f"{fault}, and {setting} fixes it.",
                evidence=evidence,
                fixes=[f"Put {setting} before the command.", *map(_lasting_fix, names)],
            )
    # The script is ours and sound, so a vaguer cause than the transport's would mislead.
    known = first.cause not in (None, "user-error", "insufficient-evidence")
    if spec.device == "cuda":
        cause = "nccl-transport"
    else:
        cause = "rendezvous-failed"
    return Verdict(
        outcome=first.outcome,
        cause=first.cause if known else cause,
        confidence=first.confidence if known else "likely",
        ranks=first.ranks,
        summary=f"{fault}, with no script of yours involved.",
        evidence=evidence,
        fixes=first.fixes if known else list(CAUSES[cause].fixes),
    )


def _under_way(state: RunState) -> bool:
    """The clock starts when every rank has imported torch and begun to join the group."""
    over = state.status in ("failed", "hung", "finished")
    return over or all(rank.open_stages or rank.stages for rank in state.ranks)


def _hung(cluster: ClusterCore, limit: float) -> Verdict:
    with cluster.lock:
        places = {r.rank: _place(r) for r in cluster.state.ranks if r.phase != "finished"}
    stuck = (
        f"{ranks_that(ranks, 'is', 'are')} {place}"
        for place, ranks in group_by_value(places).items()
    )
    return Verdict(outcome="hung", summary=f"After {duration(limit)}, {' and '.join(stuck)}.")


def _place(rank: RankState) -> str:
    if rank.stages:
        return "not past all_reduce"
    return "not past init_process_group"


def _lasting_fix(name: str) -> str:
    if name == "NCCL_P2P_DISABLE":
        return "To get peer-to-peer speed back, have PCIe ACS and the IOMMU turned off."
    return "To get InfiniBand back, check `ibstat`, NCCL_IB_HCA and `ulimit -l`."
