"""Starting a search from Python, a magic or the terminal. Only one runs at a time."""

import sys
from collections.abc import Mapping, Sequence

from nbdist.api import runs
from nbdist.api.bisection import Bisection
from nbdist.bisection.cell_trials import Reruns
from nbdist.bisection.launch_trials import Relaunches
from nbdist.bisection.parameter import Range
from nbdist.bisection.search import BisectionCore
from nbdist.cluster import ClusterCore
from nbdist.cluster.planning import check_ours
from nbdist.errors import NbdistError
from nbdist.launching import LaunchOptions, LaunchSpec, resolve
from nbdist.launching.resolution import with_options
from nbdist.protocol.devices import DeviceChoice
from nbdist.protocol.trials import TRIAL_STEPS
from nbdist.views.text import step_text

_latest: BisectionCore | None = None
# A trial in the stepper, and the user's own launch.
_opened: tuple[ClusterCore, LaunchSpec] | None = None


def bisect(
    span: str,
    command: str | Sequence[str] = (),
    *,
    cell: str | None = None,
    steps: int = TRIAL_STEPS,
    background: bool = False,
    replace: bool = False,
    nproc: int | None = None,
    device: DeviceChoice = "auto",
    env: Mapping[str, str] | None = None,
    memory_limit: runs.Size | Mapping[int, runs.Size] | None = None,
    share_gpu: bool = False,
) -> Bisection:
    """Find the largest value in `span` that fits on every rank, as `%dist_bisect` does.

    Each trial relaunches `command`, by default that of the last launch, whose ranks are ended
    first. With `cell`, each trial reruns that code on the live ranks instead.

        search = nbdist.bisect("batch_size=1..256", "train.py", memory_limit="2GiB")
        print(search.fits, search.fails, search.recommended)
    """
    limits = runs.memory_limits(memory_limit)
    options = LaunchOptions(
        nproc, device, dict(env or {}), memory_limits=limits, share_gpu=share_gpu
    )
    search = Bisection(prepare(span, command, options, cell=cell, steps=steps, replace=replace))
    search.resume()
    if background:
        return search
    return search.wait()


def prepare(
    span: str,
    command: str | Sequence[str],
    options: LaunchOptions,
    *,
    cell: str | None = None,
    steps: int = TRIAL_STEPS,
    replace: bool = False,
) -> BisectionCore:
    """A search that is paused before its first trial. A wrong call ends no ranks."""
    global _latest
    values = Range.parse(span)
    if not isinstance(steps, int) or steps < 1:
        raise NbdistError(f"--steps must be 1 or more, not {steps!r}.")
    if cell is not None:
        if command or options != LaunchOptions():
            raise NbdistError("A cell runs on the live ranks; give launch options to %dist_launch.")
        check_ours(runs.launched().spec, "run trials on")
        stop()
        _latest = BisectionCore(Reruns(runs.launched(), cell, values, steps))
        return _latest
    if command:
        spec = resolve(command, options)
    else:
        spec = with_options(_last_launch(), options)
    check_ours(spec, "relaunch")
    trials = Relaunches(spec, values, steps, lambda trial: _open(trial, spec), _clear_the_way)
    _make_room(replace=replace)
    stop()
    if not spec.on_this_machine:
        trials.borrow(_nodes_for(spec), spec)
    _latest = BisectionCore(trials)
    return _latest


def stop() -> None:
    """Stop the search that is running in the background, if one is."""
    if _latest is not None:
        _latest.stop()


def under_way() -> bool:
    return _latest is not None and _latest.status == "searching"


def _last_launch() -> LaunchSpec:
    cluster = runs.launched()
    if _opened and _opened[0] is cluster and cluster.spec.sandboxed:
        return _opened[1]
    return cluster.spec


def _make_room(*, replace: bool) -> None:
    """Ranks that are kept alive keep their memory."""
    cluster = runs.latest()
    if cluster is None or not cluster.spec.abilities.can_restart:
        return
    training = cluster.state.status == "running" and cluster.state.ranks[0].step
    if (training or cluster.is_detached_and_paused) and not replace:
        raise NbdistError(
            f"{cluster.state.title} is still training; end it with %dist_stop or --replace."
        )
    cluster.release()


def _clear_the_way(spare: ClusterCore | None, replacing: bool) -> None:
    """Since the search began, a trial may have been opened, or the user may have launched again."""
    cluster = runs.latest()
    if cluster is None or cluster is spare or cluster.state.stopped:
        return
    on_our_gpus = cluster.spec.device == "cuda" and cluster.spec.abilities.owns_ranks
    if not replacing and not on_our_gpus:
        return
    if cluster.spec.sandboxed:  # a trial
        cluster.release()
    elif replacing:
        raise NbdistError(
            f"This would end {cluster.state.title}, which was started after the search; end it "
            "with %dist_stop first."
        )
    else:
        raise NbdistError(
            f"The ranks of {cluster.state.title} hold the GPUs; end them with %dist_stop first."
        )


def _nodes_for(spec: LaunchSpec) -> ClusterCore:
    """The nodes that have joined, so that nobody has to start them again for each search."""
    cluster = runs.latest()
    if cluster is not None and cluster.can_carry(spec):
        return cluster
    cluster = runs.start_instead(spec)
    with cluster.lock:
        print(step_text(cluster.state), file=sys.stderr)  # the lines to run
    return cluster


def _open(trial: LaunchSpec, original: LaunchSpec) -> ClusterCore:
    global _opened
    stop()  # a later search would fight it for the memory
    cluster = runs.start_instead(trial)
    _opened = cluster, original
    return cluster
