"""Launching from Python, and the cluster that the magics act on."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from nbdist.api.cluster import Cluster, core_of, handle_for
from nbdist.cluster import ClusterCore
from nbdist.diagnose.causes import silent_causes
from nbdist.errors import NbdistError
from nbdist.launching import LaunchOptions, LaunchSpec, parse_size, resolve
from nbdist.launching.functions import with_function
from nbdist.launching.multinode import attachment
from nbdist.operations.doctor import examine
from nbdist.protocol.devices import DeviceChoice
from nbdist.protocol.verdict import Verdict

Size = int | str

_current: ClusterCore | None = None


def launch(
    command: str | Sequence[str] | Callable[..., object] = (),
    *,
    args: Sequence[object] = (),
    nproc: int | None = None,
    device: DeviceChoice = "auto",
    env: Mapping[str, str] | None = None,
    memory_limit: Size | Mapping[int, Size] | None = None,
    track_memory: bool = False,
    hang_timeout: float | None = None,
    warm: bool | None = None,
    nnodes: int | None = None,
    listen: str | None = None,
    engine: Literal["torchrun", "slurm"] | None = None,
    srun: str | None = None,
    share_gpu: bool = False,
    ignore: str | Sequence[str] = (),
) -> Cluster:
    """Start ranks in the background, held before the script's first line.

    `command` is a script with its arguments, `-m module`, or a whole launcher line, as one string
    or as words. It may also be a function, which each rank calls with `args`. Without one, the
    ranks are idle with their group ready. The other arguments are the options of `%dist_launch`.

        with nbdist.launch("train.py --batch-size 8", nproc=2) as cluster:
            cluster.step("first_forward")
            print(cluster.eval("loss.item()"))
    """
    options = LaunchOptions(
        nproc=nproc,
        device=device,
        env=dict(env or {}),
        warm=warm,
        hang_timeout=hang_timeout,
        memory_limits=memory_limits(memory_limit),
        track_memory=track_memory,
        nnodes=nnodes,
        listen=listen,
        engine=engine,
        srun=srun,
        share_gpu=share_gpu,
        ignore=silent_causes(ignore),
    )
    if callable(command):
        return handle_for(start(with_function(resolve((), options), command, args)))
    if args:
        raise NbdistError("args is for a function: put a script's arguments in its command.")
    return handle_for(start(resolve(command, options)))


def watch(
    *,
    nproc: int | None = None,
    listen: str | None = None,
    hang_timeout: float | None = None,
    hold: bool = False,
    ignore: str | Sequence[str] = (),
) -> Cluster:
    """Wait for processes that something else starts, as `%dist_attach` does."""
    options = LaunchOptions(
        nproc, listen=listen, hang_timeout=hang_timeout, hold=hold, ignore=silent_causes(ignore)
    )
    return handle_for(start(attachment(options)))


def doctor(
    command: str | Sequence[str] = (),
    *,
    nproc: int | None = None,
    device: DeviceChoice = "auto",
    env: Mapping[str, str] | None = None,
    collectives: bool = False,
    hang_timeout: float | None = None,
    share_gpu: bool = False,
) -> Verdict:
    """Check the machine and a launch without running its script, as `%dist_doctor` does."""
    options = LaunchOptions(
        nproc, device, dict(env or {}), hang_timeout=hang_timeout, share_gpu=share_gpu
    )
    return examine(command, options, collectives=collectives, latest=_current)


def report(file: str | os.PathLike[str], cluster: Cluster | None = None) -> Path:
    """Write the run to a `.html` or `.md` file with its secrets masked, as `%dist_report` does."""
    from nbdist.views.report import write_cluster_report  # slow to import

    if cluster is None:
        core = launched()
    else:
        core = core_of(cluster)
    return write_cluster_report(file, core, core.why())


def current() -> Cluster:
    """The cluster that was launched last, by `%dist_launch` or by `launch`."""
    return handle_for(launched())


# The rest is for nbdist's own front ends.


def memory_limits(given: Size | Mapping[int, Size] | None) -> dict[int | None, int]:
    limits: Any = given if isinstance(given, Mapping) else {None: given}
    return {rank: _bytes(size) for rank, size in limits.items() if size is not None}


def _bytes(size: Size) -> int:
    if isinstance(size, str) or (type(size) is int and size > 0):
        return parse_size(size)
    return size  # which the launch refuses by the option's name


def start(spec: LaunchSpec) -> ClusterCore:
    global _current
    _current = ClusterCore(spec)
    return _current


def start_instead(spec: LaunchSpec, *, cold: bool = False) -> ClusterCore:
    """In place of the last launch. Nodes that have joined from other machines are kept."""
    if _current is not None and _current.can_carry(spec):
        _current.restart(spec=spec, cold=cold, wait=False)
        return _current
    if _current is not None and _is_edited_cell(_current, spec):
        _current.restart(spec=spec, wait=False)
        return _current
    if _current is not None:
        _current.end()
    return start(spec)


def _is_edited_cell(earlier: ClusterCore, spec: LaunchSpec) -> bool:
    both_cells = earlier.spec.program.kind == spec.program.kind == "cell"
    return both_cells and not earlier.state.stopped and spec.on_this_machine


def latest() -> ClusterCore | None:
    return _current


def launched() -> ClusterCore:
    if _current is None:
        raise NbdistError("Nothing has been launched yet; start with %dist_launch SCRIPT.")
    return _current
