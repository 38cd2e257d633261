"""Messages on a connection that may break and come back: none is lost, and none comes twice.

A message is a list of frames. The first says what it is, and is the same in every version.
"""

import struct
from collections import deque

from nbdist.protocol.framing import MAX_MESSAGE

HELLO, WELCOME, REFUSED, DATA = b"hello", b"welcome", b"refused", b"data"

BEAT = 1.0  # seconds between signs of life, in both directions
MAX_FRAME = 2**20  # all that an unauthenticated peer can make the listener hold
MAX_BODY = MAX_MESSAGE + 64 * MAX_FRAME

_COUNTS = struct.Struct("!QQ")


class Malformed(ValueError):
    pass


class Wire:
    """One end's record of what it has sent and received."""

    def __init__(self) -> None:
        self._unconfirmed: deque[tuple[int, bytes]] = deque()
        self._sent = self._received = 0
        self.backlog = 0  # bytes that the other end has not confirmed
        self.owed = 0  # bytes that this end has not confirmed

    def wrap(self, body: bytes) -> list[bytes]:
        self._sent += 1
        self._unconfirmed.append((self._sent, body))
        self.backlog += len(body)
        return self._frames(self._sent, body)

    def beat(self) -> list[bytes]:
        return self._frames(0, b"")

    def again(self) -> list[list[bytes]]:
        """What a broken connection may have swallowed."""
        return [self._frames(number, body) for number, body in self._unconfirmed]

    def unwrap(self, frames: list[bytes]) -> bytes | None:
        """The body, or None for a beat and for a message that is out of turn."""
        if len(frames) < 2 or frames[0] != DATA or len(frames[1]) != _COUNTS.size:
            raise Malformed("it is not framed as nbdist's messages are")
        number, confirmed = _COUNTS.unpack(frames[1])
        while self._unconfirmed and self._unconfirmed[0][0] <= confirmed:
            self.backlog -= len(self._unconfirmed.popleft()[1])
        if number != self._received + 1:
            return None
        self._received, length = number, sum(map(len, frames[2:]))
        self.owed += length
        if length > MAX_BODY:
            raise Malformed(f"its {length:,} bytes are over the limit of {MAX_BODY:,}")
        return b"".join(frames[2:])

    def _frames(self, number: int, body: bytes) -> list[bytes]:
        self.owed, piece = 0, MAX_FRAME // 2  # encryption adds to each
        pieces = (body[start : start + piece] for start in range(0, len(body), piece))
        return [DATA, _COUNTS.pack(number, self._received), *pieces]
