"""How ranks describe a value, so that it can be compared without being sent."""

from nbdist.protocol.records import Record


class ValueDigest(Record, frozen=True):
    """A whole value. Equal values have equal digests, whatever device they are on."""

    digest: str
    summary: str
    devices: tuple[str, ...] = ()
    nans: int = 0
    infs: int = 0
    sharded: bool = False  # some tensor in it is only this rank's part
    unread: tuple[str, ...] = ()  # the paths of the parts whose contents the digest lacks


class Leaf(Record, frozen=True):
    """One tensor or plain value inside a value."""

    path: str  # empty for the value itself
    digest: str
    text: str
    number: float | None = None
    shape: tuple[int, ...] | None = None  # of this rank's part; None unless it has elements to read
    nans: int = 0
    infs: int = 0
    sharded: bool = False
    unread: bool = False


class Piece(Record, frozen=True, array_like=True):
    """A run of a tensor's elements, in row-major order."""

    path: str
    start: int
    stop: int
