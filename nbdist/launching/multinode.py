"""Launches on other machines, and jobs that are only attached to."""

import os
import re
import shutil
import socket
import sys
from dataclasses import replace
from pathlib import Path

from nbdist.errors import NbdistError
from nbdist.launching.environment import LOOPBACK
from nbdist.launching.flags import whole_number
from nbdist.launching.parsed_command import ParsedCommand
from nbdist.launching.sharing import default_ranks, may_share, sharing
from nbdist.launching.shell_words import split_line
from nbdist.launching.spec import LaunchOptions, LaunchSpec, Remote
from nbdist.launching.validation import check_count, check_options, check_text
from nbdist.machine.addresses import Endpoint, parse_endpoint
from nbdist.protocol.program import Program

JOIN_TIMEOUT = 600.0  # as torchrun's
MOST_MACHINES = 1024

_SRUN_NODES = re.compile(r"(?:^| )(?:-N ?|--nodes[= ])([0-9]{1,9})")
_SRUN_REFUSED = re.compile(r"-n[0-9]*|--ntasks(?:-per-[a-z]+)?(?:=.*)?")


def remote_launch(request: ParsedCommand, options: LaunchOptions) -> Remote | None:
    """None for a launch whose node is the kernel's own child."""
    engine = options.engine or ("slurm" if options.srun is not None else "torchrun")
    if engine not in ("torchrun", "slurm"):
        raise NbdistError(f"The engine must be torchrun or slurm, not {engine!r}.")
    if options.srun is not None and engine != "slurm":
        raise NbdistError("--srun is for Slurm: leave it out, or pass --engine slurm.")
    srun = _srun_words(options.srun or "")
    srun_options = None
    if engine == "slurm":
        srun_options = srun
    machines = _machines(request, options, srun_options)
    if machines == 1 and engine == "torchrun" and not (options.engine or options.listen):
        return None
    if engine == "slurm":
        _fit_slurm(request, options)
    elif options.listen is None:
        request.notices.append(
            "The notebook listens on loopback only: other machines need --listen ADDRESS, "
            "or an SSH tunnel."
        )
    asked = re.search(r"\b(?:join_)?timeout=([0-9]{1,9})", request.rendezvous.settings)
    if asked:
        join_timeout = float(asked[1])
    else:
        join_timeout = options.hang_timeout or JOIN_TIMEOUT
    return Remote(
        engine=engine,
        listen=_listen(options),
        machines=machines,
        srun=tuple(srun),
        device=request.device,
        nproc=request.nproc,
        share_gpu=may_share(request, options),
        join_timeout=join_timeout,
    )


def attachment(options: LaunchOptions, command: str = "") -> LaunchSpec:
    """With a `command`, only that one's processes are told where to attach."""
    check_options(options)
    check_count(options.nproc or 1, options, machines=MOST_MACHINES)
    remote = Remote("attached", _listen(options), nproc=options.nproc)
    return LaunchSpec(
        Program("script", "attached"),
        command,
        options.nproc or 1,
        "cpu",
        sys.executable,
        str(Path.cwd()),
        options,
        remote=remote,
    )


def settled(spec: LaunchSpec, gpus: list[int]) -> LaunchSpec:
    """The launch, once each node has said how many GPUs it has."""
    remote = spec.remote
    assert remote is not None
    on_gpus = remote.device == "cuda" or (remote.device == "auto" and any(gpus))
    for_gpus = default_ranks(max(1, min(gpus)), share=remote.share_gpu)
    each = remote.nproc or (for_gpus if on_gpus else 2)
    wanted = remote.nproc
    if on_gpus or remote.device == "cpu":
        wanted = 0
    nproc = each * remote.machines
    spec = replace(spec, device="cuda" if on_gpus else "cpu", nproc=nproc, gpus_wanted=wanted)
    if remote.share_gpu:
        return sharing(spec, min(gpus))
    return spec


def _listen(options: LaunchOptions) -> Endpoint:
    if options.listen is None:
        return Endpoint(LOOPBACK)
    return parse_endpoint(options.listen)


def _machines(request: ParsedCommand, options: LaunchOptions, srun: list[str] | None) -> int:
    count: object = options.nnodes
    if srun is not None and (given := _SRUN_NODES.search(" ".join(srun))):
        if count not in (None, int(given[1])):
            raise NbdistError(f"--nnodes is {count}, but --srun asks for {given[1]}: keep one.")
        count = given[1]
    if count is None and srun is not None and request.rendezvous.machines == 1:
        count = os.environ.get("SLURM_JOB_NUM_NODES")
    machines = whole_number(request.rendezvous.machines if count is None else count, "--nnodes", 1)
    if machines > MOST_MACHINES:
        raise NbdistError(f"{machines} machines are too many: use {MOST_MACHINES} or fewer.")
    return machines


def _srun_words(text: str) -> list[str]:
    if not isinstance(text, str):
        raise NbdistError(f"srun's options must be one string, not {text!r}.")
    check_text(text)
    words = split_line(text)
    if refused := next(filter(_SRUN_REFUSED.fullmatch, words), None):
        raise NbdistError(
            f"srun starts one node of nbdist on each machine, so leave {refused} out of --srun "
            "and give the ranks of each with -n."
        )
    return words


def _fit_slurm(request: ParsedCommand, options: LaunchOptions) -> None:
    if shutil.which("srun") is None:
        raise NbdistError(
            "There is no srun on PATH: start the notebook where Slurm's commands are."
        )
    if options.listen is None:
        raise NbdistError(
            "Slurm's nodes must reach this notebook, which listens beyond loopback only when "
            f"asked: add --listen ADDRESS, such as --listen {socket.gethostname()}."
        )
    if request.env.pop("CUDA_VISIBLE_DEVICES", None) is not None:
        request.not_honoured("CUDA_VISIBLE_DEVICES", "Slurm says which GPUs each node may use")
