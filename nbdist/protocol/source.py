"""What ranks tell of their source files, and of the frames that the Source pane shows."""

from msgspec import field

from nbdist.protocol.events import Note
from nbdist.protocol.records import Frame, Record


class SourceFiles(Note, frozen=True):
    """The user's own code, as rank 0 loaded it. Later notes add files; see `RunState.sources`."""

    files: dict[str, str]  # the text by the absolute path, or by the name of a notebook's cell
    too_large: dict[str, int] = field(default_factory=dict)  # a checksum of each without room


class Listing(Record, frozen=True):
    file: str  # as a breakpoint names it
    text: str


class RankStack(Record, frozen=True):
    frames: tuple[Frame, ...]  # outermost first, with files as a breakpoint names them
    current: int | None  # the index of the one that cells run in


class FrameKey(Record, frozen=True):
    """Names a frame so that other ranks can find their own, at whichever line."""

    file: str
    function: str
    occurrence: int  # among the frames of this function, from the outermost


class Variable(Record, frozen=True):
    name: str
    text: str
    digest: str  # the same for equal values, on any device
    device: str = ""


class FrameVariables(Record, frozen=True):
    frame: Frame
    key: FrameKey
    variables: tuple[Variable, ...]


def keys_of(frames: tuple[Frame, ...]) -> list[FrameKey]:
    names = [(frame.file, frame.function) for frame in frames]
    return [FrameKey(*name, names[:index].count(name)) for index, name in enumerate(names)]
