"""Trials of a command that is run as it is. All of it runs in the sandbox, its preparation too."""

from dataclasses import replace
from pathlib import Path

from nbdist.bisection.safety import beside_others
from nbdist.cluster import LiveCore
from nbdist.errors import NbdistError
from nbdist.launching import LaunchSpec
from nbdist.launching.sandbox import in_sandbox
from nbdist.launching.settings import with_arguments


def launch_within(job: LaunchSpec, folder: Path) -> LaunchSpec:
    """What the job gives its launcher; or the job itself, with the ranks that it starts."""
    reached: list[LaunchSpec] = []

    def keep(launch: LaunchSpec) -> LaunchSpec:
        reached.append(launch)
        raise NbdistError("Only the launcher's line was wanted.")

    with LiveCore(replace(in_sandbox(job, folder), at_launcher=keep), prewarm=False) as cluster:
        cluster.wait_for(lambda state: state.ranks or state.verdict)
        if reached:
            return reached[0]
        if not cluster.state.ranks:
            verdict = cluster.why()
            raise NbdistError(" ".join(["In the sandbox:", verdict.summary, *verdict.evidence]))
        return replace(job, nproc=cluster.spec.nproc, device=cluster.spec.device)


def trial_of(job: LaunchSpec, usual: LaunchSpec, edited: LaunchSpec, folder: Path) -> LaunchSpec:
    """The job, whose launcher's line gets the changes that made `edited` of `usual`.

    That line may differ from run to run, as with the time in the name of a folder.
    """
    before, after = usual.program.args, edited.program.args
    changed = {i: word for i, word in enumerate(after[: len(before)]) if word != before[i]}
    outer = in_sandbox(replace(job, options=edited.options, run_env=edited.run_env), folder)
    assert outer.sandbox is not None
    scratch = Path(outer.sandbox.scratch)

    def edit(launch: LaunchSpec) -> LaunchSpec:
        args = [changed.get(index, word) for index, word in enumerate(launch.program.args)]
        launch = with_arguments(launch, [*args, *after[len(before) :]])
        return beside_others(in_sandbox(replace(launch, run_env=edited.run_env), scratch))

    return replace(outer, at_launcher=edit)
