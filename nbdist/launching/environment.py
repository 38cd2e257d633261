"""Each rank's environment and arguments, as the command's own launcher would give them."""

import sys

import msgspec

from nbdist.launching.inherited import terminal_environment
from nbdist.launching.sharing import NCCL_VARIABLES, place_of
from nbdist.launching.spec import LaunchSpec
from nbdist.protocol.program import Program, RankPlan, Watch

LOOPBACK = "127.0.0.1"
RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
_PER_RUN = (*RANK_VARIABLES, "MASTER_ADDR", "MASTER_PORT")
# Without ACCELERATE_USE_CPU, each rank's Trainer silently trains alone.
ON_THE_CPU = {"ACCELERATE_USE_CPU": "true", "CUDA_VISIBLE_DEVICES": ""}


def shared_environment(spec: LaunchSpec) -> dict[str, str]:
    """The complete environment that all ranks have in common."""
    return default_variables(spec) | _shared(inherited_environment(spec)) | own_variables(spec)


def inherited_environment(spec: LaunchSpec) -> dict[str, str]:
    if spec.inherited is None:
        return terminal_environment()
    return dict(spec.inherited)


def own_variables(spec: LaunchSpec) -> dict[str, str]:
    """Those that win over what a rank inherits."""
    if spec.device == "cpu":
        return _shared(spec.env | ON_THE_CPU | spec.options.env)
    return _shared(spec.env)


def _shared(env: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if name not in _PER_RUN}


def plan_ranks(spec: LaunchSpec) -> list[RankPlan]:
    """What differs between ranks. The node adds MASTER_PORT, once it has opened the store."""
    return [
        RankPlan(
            rank=rank,
            world_size=spec.nproc,
            device=spec.device,
            program=_program(spec, rank),
            env=_rank_variables(spec, rank) | spec.run_env,
            watch=_watch(spec, rank),
        )
        for rank in range(spec.nproc)
    ]


def plan_adopted_ranks(spec: LaunchSpec) -> tuple[RankPlan, ...]:
    """The job has given them their variables, and only --env overrides those."""
    env = _shared(spec.options.env)
    return tuple(
        RankPlan(rank, spec.nproc, spec.device, spec.program, env, _watch(spec, rank))
        for rank in range(spec.nproc)
    )


def default_variables(spec: LaunchSpec) -> dict[str, str]:
    """Those that give way to what a rank inherits."""
    env = {}
    if spec.machines == 1:
        if sys.platform == "darwin":
            env["GLOO_SOCKET_IFNAME"] = "lo0"
        else:
            env["GLOO_SOCKET_IFNAME"] = "lo"
        if spec.device == "cuda":
            env["NCCL_SOCKET_IFNAME"] = env["GLOO_SOCKET_IFNAME"]
        if spec.shared_gpus:
            env |= NCCL_VARIABLES
    if spec.launcher != "deepspeed":
        env["ROLE_NAME"] = "default"
        env["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "1"
        if spec.nproc > spec.machines:
            env["OMP_NUM_THREADS"] = "1"
    return env


def _rank_variables(spec: LaunchSpec, rank: int) -> dict[str, str]:
    place = place_of(spec, rank)
    variables: dict[str, object] = {
        "MASTER_ADDR": LOOPBACK,
        # The node serves the store on loopback; rank 0 would serve it on every interface.
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "TORCHELASTIC_RESTART_COUNT": 0,
    }
    if spec.plain_process:  # LOCAL_RANK alone would make accelerate wrap the model in DDP
        return {name: str(value) for name, value in variables.items()}
    variables |= {"RANK": rank, "LOCAL_RANK": place.local_rank, "WORLD_SIZE": spec.nproc}
    if spec.shared_gpus:
        variables["NCCL_HOSTID"] = f"nbdist-{place.host}"
    if spec.launcher == "deepspeed":
        variables |= {
            "LOCAL_SIZE": place.local_ranks,
            "CROSS_RANK": place.host,
            "CROSS_SIZE": place.hosts,
        }
    else:
        variables |= {
            "LOCAL_WORLD_SIZE": place.local_ranks,
            "GROUP_RANK": place.host,
            "GROUP_WORLD_SIZE": place.hosts,
            "ROLE_RANK": rank,
            "ROLE_WORLD_SIZE": spec.nproc,
            "TORCHELASTIC_RUN_ID": spec.rendezvous.run_id,
            "TORCHELASTIC_MAX_RESTARTS": 0,
        }
    given = _shared(spec.options.env)
    return {name: given.get(name, str(value)) for name, value in variables.items()}


def _program(spec: LaunchSpec, rank: int) -> Program:
    if spec.local_rank_flag is None:
        return spec.program
    local_rank = place_of(spec, rank).local_rank
    args = (f"{spec.local_rank_flag}={local_rank}", *spec.program.args)
    return msgspec.structs.replace(spec.program, args=args)


def _watch(spec: LaunchSpec, rank: int) -> Watch:
    limits = spec.options.memory_limits
    return Watch(
        memory_limit=limits.get(rank, limits.get(None)),
        track_memory=spec.options.track_memory,
        sandboxed=spec.sandboxed,
        may_spawn=not (spec.names_launcher or spec.is_job or spec.remote or spec.call),
        leave_room=spec.leave_room,
    )
