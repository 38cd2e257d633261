"""How a rerun is kept from the user's files: what the kernel asks for, and what a node can give."""

from typing import Literal

from nbdist.protocol.events import Event
from nbdist.protocol.evidence import ErrorNote
from nbdist.protocol.records import Record

Level = Literal["overlay", "landlock", "hooks"]  # the strongest first


class SandboxRequest(Record, frozen=True):
    scratch: str  # an empty folder for the trackers, and for the saves that hooks redirect
    args_without_overlay: tuple[str, ...]  # the script's, with its output folders in `scratch`
    caches: tuple[str, ...]  # the folders that its settings name for downloads


class Confinement(Record, frozen=True):
    """What a rank enters before it runs the script."""

    level: Level
    scratch: str
    logs: str  # a real folder for the tracebacks of nbdist's own bugs
    namespaces: tuple[str, ...] = ()  # of the overlay, as files to join in this order
    temporary: str | None = None  # without an overlay, this stands in for /tmp
    writable: tuple[str, ...] = ()  # without an overlay, where real files may be written


class TrainingBegan(Event, frozen=True):
    """What a rerun writes from now on is no download. The node keeps this event."""

    time: float  # by the clock of file times


class SandboxedFailure(ErrorNote, frozen=True):
    """The script failed in a sandbox, and not on a file that it could never have written."""

    level: Level
    path: str | None  # if the error names one
    redirected: bool  # hooks have kept a save, a delete or a rename from that path
