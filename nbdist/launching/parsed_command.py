"""What a command asks for, filled in as it is read from left to right."""

from dataclasses import dataclass, field

from nbdist.errors import NbdistError
from nbdist.launching.inherited import terminal_environment
from nbdist.launching.spec import Launcher, Rendezvous
from nbdist.protocol.commands import GRACE
from nbdist.protocol.devices import DeviceChoice


@dataclass
class ParsedCommand:
    env: dict[str, str] = field(default_factory=dict)
    python: str | None = None
    python_flags: list[str] = field(default_factory=list)
    launcher: Launcher | None = None
    nproc: int | None = None  # None: one for each GPU
    device: DeviceChoice = "auto"
    port: int | None = None
    rendezvous: Rendezvous = field(default_factory=Rendezvous)
    local_rank_flag: str | None = None
    plain_if_alone: bool = False  # the launcher gives a single process no rank variables
    grace: float = GRACE
    notices: list[str] = field(default_factory=list)

    @property
    def environment(self) -> dict[str, str]:
        """All that the launcher would see."""
        return terminal_environment() | self.env

    def start_with(self, launcher: Launcher) -> None:
        if self.launcher:
            raise NbdistError(
                f"This command has {self.launcher} start {launcher} in every rank: keep only one."
            )
        self.launcher = launcher

    def not_honoured(self, flag: str, reason: str) -> None:
        self.notices.append(f"{flag} is not honoured: {reason}.")
