"""A job is a command that is run as it is. These messages take over where its ranks begin."""

from nbdist.protocol.commands import NodeCommand
from nbdist.protocol.devices import DeviceKind
from nbdist.protocol.events import Event
from nbdist.protocol.verdict import Verdict

# Set in a job to the file that each of its Pythons runs first. The node's socket is beside it.
HOOK_VARIABLE = "NBDIST_JOB_HOOK"
SOCKET_FILE = "node.socket"
OPTIONS_FILE = "options"  # nbdist's own, for `launching.handover`


class LauncherReached(Event, frozen=True):
    """The job waits for the exit status of a launcher. The session keeps this event to itself."""

    launch: bytes | None  # a LaunchSpec
    refusal: Verdict | None = None  # why there is none


class RankAppeared(Event, frozen=True):
    """One of the job's own processes is about to join a process group."""

    rank: int
    world_size: int
    device: DeviceKind


class StartsOwnRanks(Event, frozen=True):
    """The script that was launched as a rank spawns ranks itself, so it has to run as a job."""


class JobEnded(Event, frozen=True):
    code: int  # negative for a signal


class ReturnStatus(NodeCommand, frozen=True):
    """Let the job go on, as if its launcher had printed `text` and exited."""

    status: int
    text: str = ""


class EndRanks(NodeCommand, frozen=True):
    """End the ranks, and leave the job running."""
