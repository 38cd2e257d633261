"""The whole check of a machine, with the part that needs real ranks."""

from collections.abc import Sequence

from nbdist.cluster.core import ClusterCore
from nbdist.common.secrets import Secrets, secrets_in_launch
from nbdist.diagnose.doctor import conclude, findings, full_readings
from nbdist.launching import LaunchOptions, shared_environment
from nbdist.launching.devices import refusals
from nbdist.launching.jobs import whole_job
from nbdist.launching.resolution import draft, merged_options
from nbdist.operations.collectives_check import check_collectives
from nbdist.protocol.verdict import Verdict


def examine(
    command: str | Sequence[str],
    options: LaunchOptions,
    *,
    collectives: bool,
    latest: ClusterCore | None = None,
) -> Verdict:
    """Without a command it checks the `latest` launch, with these options in place of its own."""
    remarks, cell = [], None
    if not command and latest is not None and latest.spec.abilities.can_restart:
        own = whole_job(latest.spec)
        command, options = own.command, merged_options(own.options, options)
        cell = None
        if own.program.kind == "cell":
            cell = own.program.target
        remarks.append(f"This is about the last launch, {own.title}; give a command for another")
    spec, hardware = draft(command, options, cell=cell)
    if spec.is_job:
        remarks.append(f"{spec.title} starts its own ranks, so their number is not checked")
    if latest:
        own_pids = latest.state.host_pids
    else:
        own_pids = set()
    readings = full_readings(spec, hardware, own_pids)
    found = findings(readings)
    if collectives and (refusals(spec, hardware) or readings.cuda.error or readings.torch.error):
        remarks.append("The all_reduce was not tried, since these ranks cannot start")
    elif collectives and (fault := check_collectives(spec)):
        # It is certain to stop the launch, so it goes before the findings that only may.
        found = sorted([*found, fault], key=lambda finding: finding.outcome == "suspect")
    elif collectives:
        if spec.device == "cuda":
            backend = "NCCL"
        else:
            backend = "gloo"
        remarks.append(f"An all_reduce over {backend} gave the right sum on this machine's ranks")
    secrets = Secrets(secrets_in_launch(shared_environment(spec), spec.program.args))
    return secrets.mask_all(conclude(readings, found, remarks))
