"""A launch, fully decided."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import msgspec

from nbdist.errors import NbdistError
from nbdist.machine.addresses import Endpoint
from nbdist.protocol import framing
from nbdist.protocol.commands import GRACE
from nbdist.protocol.devices import DeviceChoice, DeviceKind
from nbdist.protocol.program import Program
from nbdist.protocol.run_events import Abilities
from nbdist.protocol.sandbox import SandboxRequest
from nbdist.protocol.verdict import Verdict

Launcher = Literal["torchrun", "torch.distributed.launch", "accelerate", "deepspeed"]
Stamps = dict[str, tuple[int, int]]  # by a file's path: when it was changed, and its size

_SCRIPT = re.compile(r"\S+\.(?:sh|bash|slurm|sbatch|py)")


class LaunchRefused(NbdistError):
    """The command is sound, but this machine cannot run it. The verdict says why."""

    def __init__(self, verdict: Verdict) -> None:
        super().__init__(" ".join([verdict.summary, *verdict.fixes]))
        self.verdict = verdict


@dataclass(frozen=True)
class LaunchOptions:
    """nbdist's own options, as the user gave them."""

    nproc: int | None = None
    device: DeviceChoice = "auto"
    env: dict[str, str] = field(default_factory=dict)
    warm: bool | None = None  # None: launches are cold, restarts and trials warm
    hang_timeout: float | None = None
    memory_limits: dict[int | None, int] = field(default_factory=dict)  # None: every rank
    track_memory: bool = False
    nnodes: int | None = None
    listen: str | None = None
    engine: str | None = None
    srun: str | None = None
    share_gpu: bool = False
    ignore: tuple[str, ...] = ()  # silent causes
    hold: bool = False  # attached processes, when they join and when they fail


@dataclass(frozen=True)
class Rendezvous:
    """How the command's launcher was told to find the other machines."""

    machines: int = 1
    machine_rank: int = 0
    address: str | None = None
    backend: str = "static"
    run_id: str = "none"
    settings: str = ""  # torchrun's --rdzv-conf


@dataclass(frozen=True)
class Remote:
    """Nodes that reach the kernel over the network. The last word on devices is theirs."""

    engine: str  # "torchrun", "slurm", "same line" or "attached"
    listen: Endpoint
    machines: int = 1
    srun: tuple[str, ...] = ()
    device: DeviceChoice = "auto"
    nproc: int | None = None  # on each machine; None: one for each of its GPUs
    share_gpu: bool = False
    join_timeout: float = 0.0
    fills_memory: bool = False  # on purpose, so CPU ranks need a limit
    own_node: tuple[Endpoint, int | None] | None = None  # for "same line": whom it joins, as which


@dataclass(frozen=True)
class LaunchSpec:
    program: Program
    command: str  # as the user would type it
    nproc: int  # on all machines together
    device: DeviceKind
    python: str
    cwd: str
    options: LaunchOptions = field(default_factory=LaunchOptions)
    launcher: Launcher = "torchrun"
    python_flags: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)  # from the line, its launcher and --env
    run_env: dict[str, str] = field(default_factory=dict)  # set after a warm start's imports
    master_port: int | None = None  # None: any free port
    rendezvous: Rendezvous = field(default_factory=Rendezvous)
    local_rank_flag: str | None = None  # the older launchers pass each rank its number this way
    plain_process: bool = False  # the only one, and not told that it is a rank
    grace: float = GRACE
    # For ranks that are on the CPU only for want of a working GPU: how many GPUs the command
    # would use, or None for all that are visible.
    gpus_wanted: int | None = 0
    shared_gpus: int = 0  # how many GPUs a machine's ranks share; 0 if each has its own
    notices: tuple[str, ...] = ()  # such as the flags that are not honoured
    sandboxed: bool = False  # see Watch
    sandbox: SandboxRequest | None = None  # for such a run, if its script is the user's
    leave_room: bool = False  # see Watch
    remote: Remote | None = None
    names_launcher: bool = True
    call: Any = None  # a function of the notebook, and its arguments
    pickled: bytes = b""  # those, as they were at the launch
    # A job is run as it is, and `nproc` is 0 until it has started ranks; see `launching.jobs`.
    is_job: bool = False
    at_launcher: Any = None  # for a trial, a function that changes the launch of its launcher
    # For the launch that a job's launcher was given:
    job: "LaunchSpec | None" = None
    job_files: Stamps = field(default_factory=dict)  # if one changes, a restart runs the whole job
    inherited: dict[str, str] | None = None  # in place of the kernel's variables
    recorded: bool = False  # it describes a recording, and cannot be launched

    @property
    def machines(self) -> int:
        if self.remote:
            return self.remote.machines
        return 1

    @property
    def attached(self) -> bool:
        return self.remote is not None and self.remote.engine == "attached"

    @property
    def on_this_machine(self) -> bool:
        """Whether the kernel's own readings of GPUs and memory hold for the ranks."""
        return self.remote is None and not self.recorded

    @property
    def abilities(self) -> Abilities:
        if self.attached or self.recorded:
            return Abilities(
                owns_ranks=False, can_pause=False, can_restart=False, sees_exit_status=False
            )
        return Abilities(sees_exit_status=not self.is_job)

    @property
    def cpu_chosen(self) -> bool:
        return self.device == "cpu" and self.gpus_wanted == 0

    @property
    def title(self) -> str:
        kind, target = self.program.kind, self.program.target
        if kind == "command":
            scripts = (word for word in (target, *self.program.args) if _SCRIPT.fullmatch(word))
            return Path(next(scripts, target)).name
        if kind in ("cell", "idle"):
            return kind
        return Path(target).name


def encode_spec(spec: LaunchSpec) -> bytes:
    """For another process. A notebook's function is in it already, pickled."""
    return framing.encode(replace(spec, call=None))


def decode_spec(data: bytes) -> LaunchSpec:
    return msgspec.msgpack.decode(data, type=LaunchSpec)
