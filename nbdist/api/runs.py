"""Launching from Python, and the cluster that the magics act on."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from nbdist.api.cluster import Cluster, core_of, handle_for
from nbdist.cluster import ClusterCore, LiveCore
from nbdist.common.paths import expanded
from nbdist.diagnose.causes import silent_causes
from nbdist.errors import NbdistError
from nbdist.launching import LaunchOptions, LaunchSpec, parse_size, resolve
from nbdist.launching.functions import with_function
from nbdist.launching.multinode import attachment
from nbdist.operations.doctor import examine
from nbdist.protocol.devices import DeviceChoice
from nbdist.protocol.verdict import Verdict
from nbdist.recording.writing import check_new_file

Size = int | str
File = str | os.PathLike[str]

_current: ClusterCore | None = None
_by_recording: dict[Path, ClusterCore] = {}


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
    record: File | None = None,
    detach: bool = False,
) -> Cluster:
    """Start ranks in the background, paused before the script's first line.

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
    file = recording_file(record, detach=detach)
    if callable(command):
        spec = with_function(resolve((), options), command, args)
    elif args:
        raise NbdistError("args is for a function: put a script's arguments in its command.")
    else:
        spec = resolve(command, options)
    return handle_for(start(spec, file, detach=detach))


def watch(
    *,
    nproc: int | None = None,
    listen: str | None = None,
    hang_timeout: float | None = None,
    hold: bool = False,
    ignore: str | Sequence[str] = (),
    record: File | None = None,
) -> Cluster:
    """Wait for processes that something else starts, as `%dist_attach` does."""
    options = LaunchOptions(
        nproc, listen=listen, hang_timeout=hang_timeout, hold=hold, ignore=silent_causes(ignore)
    )
    return handle_for(start(attachment(options), recording_file(record)))


def open_run(file: File) -> Cluster:
    """Open a recording, as `%dist_open` does.

    A detached or held run is taken up again. Any other can be read as it ended.
    """
    global _current
    _current = _still_open(file) or _open(file)
    return handle_for(_current)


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


def recording_file(record: File | None, *, detach: bool = False) -> Path | None:
    if record is not None:
        return check_new_file(record)
    if detach:
        raise NbdistError("--detach needs --record FILE, by which %dist_open finds the run again.")
    return None


def start(spec: LaunchSpec, record: Path | None = None, *, detach: bool = False) -> ClusterCore:
    global _current
    if detach and record is not None:
        from nbdist.cluster.detaching import launch_detached  # it loads what listens to the network

        _current = launch_detached(spec, record)
    else:
        _current = core = LiveCore(spec)
        core.record_to(record)
    _note_file(_current, record)
    return _current


def start_instead(
    spec: LaunchSpec, record: Path | None = None, *, cold: bool = False, detach: bool = False
) -> ClusterCore:
    """In place of the last launch. Nodes that have joined from other machines are kept."""
    earlier = _current
    if isinstance(earlier, LiveCore) and not detach:
        carries = earlier.can_carry(spec)
        if carries or _is_edited_cell(earlier, spec):
            earlier.record_to(None)
            earlier.restart(spec=spec, cold=cold and carries, wait=False)
            earlier.record_to(record)
            _note_file(earlier, record)
            return earlier
    if earlier is not None:
        earlier.make_way()
    return start(spec, record, detach=detach)


def _is_edited_cell(earlier: ClusterCore, spec: LaunchSpec) -> bool:
    both_cells = earlier.spec.program.kind == spec.program.kind == "cell"
    return both_cells and not earlier.state.stopped and spec.on_this_machine


def open_instead(file: File, *, replace: bool) -> ClusterCore:
    """In place of the last launch. A detached run goes on, and can be opened again."""
    global _current
    earlier, opened = _current, _still_open(file)
    if isinstance(earlier, LiveCore) and earlier is not opened:
        state = earlier.state
        if not (replace or state.stopped or state.status == "finished"):
            raise NbdistError(
                f"The ranks of {state.title} are still alive ({state.status}); end them with "
                "%dist_stop, or add --replace."
            )
    _current = opened or _open(file)
    if earlier is not None and earlier is not _current:
        earlier.disconnect()
    return _current


def _open(file: File) -> ClusterCore:
    from nbdist.cluster.opened import OpenedCore  # it loads what connects to the network

    core = OpenedCore(Path(file))
    _note_file(core, Path(file))
    return core


def _note_file(core: ClusterCore, file: Path | None) -> None:
    for known in [path for path, other in _by_recording.items() if other is core]:
        del _by_recording[known]
    if file is not None:
        _by_recording[expanded(file).resolve()] = core


def _still_open(file: File) -> ClusterCore | None:
    """The run that this kernel records in the file, or has taken up from it, while it lives."""
    core = _by_recording.get(expanded(file).resolve())
    return core if core is not None and not core.state.stopped else None


def is_current_recording(file: File) -> bool:
    return _by_recording.get(expanded(file).resolve()) is launched()


def latest() -> ClusterCore | None:
    return _current


def launched() -> ClusterCore:
    if _current is None:
        raise NbdistError(
            "Nothing has been launched yet; start with %dist_launch COMMAND, or take up a recorded "
            "run with %dist_open FILE."
        )
    return _current
