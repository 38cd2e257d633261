"""One `nbdist run --record` line that Slurm, torchrun or a person starts on several machines.

One of them keeps the run and its recording. The others are its nodes.
"""

import contextlib
import os
import socket
import subprocess
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from nbdist.errors import NbdistError
from nbdist.launching.environment import LOOPBACK
from nbdist.launching.flags import whole_number
from nbdist.launching.resolution import draft, resolve
from nbdist.launching.spec import LaunchOptions, LaunchSpec
from nbdist.machine.addresses import Endpoint, parse_endpoint
from nbdist.machine.network import look_up

EVERY_ADDRESS = "0.0.0.0"
PORTS = range(20_000, 29_000)  # below torch's usual ones, and those that Linux hands out

# With these, an outer torchrun describes this process. They are not for the ranks.
_OF_TORCHRUN = ("MASTER_ADDR", "MASTER_PORT", "RANK", "LOCAL_RANK", "WORLD_SIZE")


@dataclass(frozen=True)
class Share:
    """This machine's part."""

    machines: int
    index: int | None  # None where the rendezvous gives no numbers
    address: Endpoint  # of the machine that keeps the run
    keeps_run: bool
    together: bool  # all are started at the same moment


def share_of(command: Sequence[str], options: LaunchOptions) -> Share | None:
    """None if this is the only machine that runs the line."""
    if options.engine or options.srun is not None:
        return None
    started = _by_torchrun() or _by_slurm()
    spec, _ = draft(command, replace(options, listen=None, nnodes=None), here=False)
    if started and spec.is_job:
        raise NbdistError(
            f"{spec.title} is started on {started[0]} machines, and starts the ranks itself: put "
            "`nbdist run --record FILE` inside it, before its launcher's line."
        )
    line, index = spec.rendezvous, None
    if line.machines > 1 and line.address and (started or options.listen is None):
        machines, host, token = line.machines, line.address, f"{line.run_id} {spec.master_port}"
        if line.backend == "static":
            index = line.machine_rank
    elif started and (line.machines > 1 or not spec.names_launcher):
        machines, index, host, token = started
    else:
        return None
    address = Endpoint(host, PORTS[zlib.crc32(token.encode()) % len(PORTS)])
    if options.listen is not None:
        given = parse_endpoint(options.listen)
        address = Endpoint(given.host, given.port or address.port)
    keeps_run = index == 0 or (index is None and _is_first_at(address))
    return Share(machines, index, address, keeps_run, together=bool(started))


def whole_launch(command: Sequence[str], options: LaunchOptions, share: Share) -> LaunchSpec:
    """For the machine that keeps the run. Its host's name may lead to loopback only there."""
    listen = share.address
    if listen.host not in (LOOPBACK, "localhost") and options.listen is None:
        listen = listen._replace(host=EVERY_ADDRESS)
    spec = resolve(command, replace(options, nnodes=share.machines, listen=str(listen)))
    assert spec.remote is not None
    own_node = (share.address, share.index)
    return replace(spec, remote=replace(spec.remote, engine="same line", own_node=own_node))


def _by_torchrun() -> tuple[int, int, str, str] | None:
    """The number of machines, this one's, the first one's name, and what tells jobs apart."""
    env = os.environ
    if "TORCHELASTIC_RUN_ID" not in env or env.get("WORLD_SIZE", "1") == "1":
        return None
    if env.get("LOCAL_WORLD_SIZE") != "1":
        raise NbdistError(
            "nbdist run starts a machine's ranks itself: give torchrun --nproc-per-node 1, and "
            "nbdist run the number of ranks with -n."
        )
    host, port, index, _, machines = (env.pop(name) for name in _OF_TORCHRUN)
    return int(machines), int(index), host, port


def _by_slurm() -> tuple[int, int, str, str] | None:
    env = os.environ
    machines = whole_number(env.get("SLURM_STEP_NUM_NODES", 1), "SLURM_STEP_NUM_NODES")
    if whole_number(env.get("SLURM_STEP_NUM_TASKS", 1), "SLURM_STEP_NUM_TASKS") > machines:
        raise NbdistError(
            "nbdist run starts a machine's ranks itself: give srun --ntasks-per-node 1, and "
            "nbdist run the number of ranks with -n."
        )
    if machines == 1:
        return None
    step = f"{env['SLURM_JOB_ID']}.{env['SLURM_STEP_ID']}"
    return machines, int(env["SLURM_NODEID"]), _first_host(env["SLURM_STEP_NODELIST"]), step


def _first_host(nodes: str) -> str:
    question = ["scontrol", "show", "hostnames", nodes]
    with contextlib.suppress(OSError, subprocess.SubprocessError, IndexError):
        return subprocess.check_output(question, text=True, timeout=30).split()[0]
    raise NbdistError(
        f"scontrol cannot name the first of {nodes}: give the launcher that one's address, with "
        "--master-addr or --rdzv-endpoint."
    )


def _is_first_at(address: Endpoint) -> bool:
    """As in torchrun's rendezvous, several may run on the machine that the address names."""
    if not look_up(address.host).here:
        return False
    claim = socket.socket(socket.AF_UNIX)
    try:
        claim.bind(f"\0nbdist-{address.port}")
    except OSError:
        claim.close()
        return False
    claim.detach()  # it stays bound for as long as this process lives
    return True
