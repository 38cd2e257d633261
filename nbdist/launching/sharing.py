"""More ranks than GPUs, over real NCCL.

NCCL refuses two ranks on one GPU of a host, and scripts pick their GPU by LOCAL_RANK. So a
machine's ranks are laid out as several hosts, each with at most one rank on a GPU.
"""

import math
from dataclasses import dataclass, replace

from nbdist.common.wording import counted
from nbdist.launching.parsed_command import ParsedCommand
from nbdist.launching.spec import LaunchOptions, LaunchSpec

SHARE_VARIABLE = "NBDIST_SHARE_GPU"

# Hosts that are one machine talk over loopback. With MNNVL, NCCL would merge them again.
NCCL_VARIABLES = {"NCCL_NET": "Socket", "NCCL_MNNVL_ENABLE": "0"}


@dataclass(frozen=True)
class Place:
    """Where a rank is told that it runs. Without sharing, a host is a machine."""

    local_rank: int
    local_ranks: int
    host: int
    hosts: int


def may_share(request: ParsedCommand, options: LaunchOptions) -> bool:
    return options.share_gpu or request.environment.get(SHARE_VARIABLE) == "1"


def default_ranks(gpus: int, *, share: bool) -> int:
    """For one machine. Whoever asks to share a single GPU wants more than one rank."""
    if share and gpus == 1:
        return 2
    return gpus


def sharing(spec: LaunchSpec, gpus: int) -> LaunchSpec:
    """The launch on machines with this many GPUs each, which it may share."""
    ranks = spec.nproc // spec.machines
    if spec.device == "cuda" and 0 < gpus < ranks:
        return replace(spec, shared_gpus=gpus)
    return replace(spec, shared_gpus=0)


def sharing_notices(spec: LaunchSpec) -> list[str]:
    if not spec.shared_gpus:
        return []
    return [
        f"{spec.nproc // spec.machines} ranks share {counted(spec.shared_gpus, 'GPU')}, which is "
        "slow. LOCAL_RANK is the number of a rank's GPU, so several ranks have LOCAL_RANK 0."
    ]


def place_of(spec: LaunchSpec, rank: int) -> Place:
    ranks_per_machine = spec.nproc // spec.machines
    ranks_per_host = spec.shared_gpus or ranks_per_machine
    hosts_per_machine = math.ceil(ranks_per_machine / ranks_per_host)
    machine, on_machine = divmod(rank, ranks_per_machine)
    host, local_rank = divmod(on_machine, ranks_per_host)
    return Place(
        local_rank=local_rank,
        local_ranks=min(ranks_per_host, ranks_per_machine - host * ranks_per_host),
        host=machine * hosts_per_machine + host,
        hosts=spec.machines * hosts_per_machine,
    )
