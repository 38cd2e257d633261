"""What ranks tell the Source pane."""

from nbdist.protocol.records import Frame, Record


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


def keys_of(frames: tuple[Frame, ...]) -> list[FrameKey]:
    names = [(frame.file, frame.function) for frame in frames]
    return [FrameKey(*name, names[:index].count(name)) for index, name in enumerate(names)]
