"""The check of a machine and a launch, before anything runs."""

import msgspec

from nbdist.diagnose.doctor.judge import conclude, findings
from nbdist.diagnose.doctor.preflight_evidence import with_warnings
from nbdist.diagnose.doctor.readings import full_readings, launch_environment, quick_readings
from nbdist.launching import LaunchSpec
from nbdist.launching.devices import survey
from nbdist.machine.interpreter import inspect_interpreter
from nbdist.machine.processes import own_processes
from nbdist.protocol.verdict import Verdict

__all__ = ["conclude", "findings", "full_readings", "quick_findings", "with_warnings"]


def quick_findings(spec: LaunchSpec) -> list[Verdict]:
    """The checks that need no torch. Call it from a thread: it may wait for a broken driver."""
    env, own = launch_environment(spec), own_processes()
    hardware = survey(inspect_interpreter(spec.python, env), env, cpu_chosen=spec.cpu_chosen)
    found = findings(quick_readings(spec, hardware, own.pids))
    # The launch goes ahead, so whether it fails is for the run itself to show.
    return [msgspec.structs.replace(finding, outcome="suspect") for finding in found]
