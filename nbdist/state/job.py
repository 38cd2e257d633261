"""The command around a run's ranks."""

from dataclasses import dataclass, field

from nbdist.protocol.verdict import Verdict
from nbdist.state.output import OutputTail


@dataclass
class JobState:
    title: str
    command: str
    output: OutputTail = field(default_factory=OutputTail)  # as a terminal would have shown it
    code: int | None = None  # its exit status, negative for a signal
    refusal: Verdict | None = None  # why its launcher's ranks cannot start
