"""The file: gzip members. The first is a JSON header, and each other is a block of events."""

import functools
import gzip
import zlib
from collections.abc import Iterator, Sequence
from typing import IO, Any

import msgspec

from nbdist.protocol import framing
from nbdist.protocol.events import Event
from nbdist.protocol.run_events import Entry, RunEvent

VERSION = 1  # CONTRIBUTING.md says when it has to grow
LARGEST_FILE = 2 * 2**30
LARGEST_BLOCK = 256 * 2**20  # once it is decompressed
LARGEST_HEADER = 4096
HEADER_START = b'{"format":"nbdist recording",'

_CHUNK = 2**15
_GZIP = 31  # zlib's name for that container


class Header(msgspec.Struct, frozen=True, tag="nbdist recording", tag_field="format"):
    version: int
    nbdist: str = ""  # the release that wrote it
    id: str = ""  # by which a notebook finds the run, while it lives


class Cut(Exception):
    """The file ends within a member. The argument is what could be read of that."""


class Damaged(Exception):
    pass


def header_member(header: Header) -> bytes:
    return gzip.compress(msgspec.json.encode(header) + b"\n", mtime=0)


def block_member(entries: Sequence[Entry]) -> bytes:
    return gzip.compress(framing.encode(entries), compresslevel=1, mtime=0)


def entries_in(block: bytes) -> list[Entry]:
    try:
        return list(map(Entry._make, _decoder().decode(block)))
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise Damaged from error


@functools.cache
def _decoder() -> msgspec.msgpack.Decoder[Any]:
    event: Any = framing.union_of(Event, RunEvent)
    return msgspec.msgpack.Decoder(list[tuple[float, int, int | None, event]])


def next_member(file: IO[bytes], largest: int = LARGEST_BLOCK) -> bytes | None:
    """Leaves the file at the member that follows. None at the end."""
    inflater, content, begun = zlib.decompressobj(_GZIP), bytearray(), False
    while not inflater.eof:
        if not (chunk := file.read(_CHUNK)):
            if begun:
                raise Cut(bytes(content))
            return None
        begun = True
        try:
            content += inflater.decompress(chunk, largest + 1 - len(content))
        except zlib.error as error:
            raise Damaged from error
        if len(content) > largest:
            raise Damaged
    file.seek(-len(inflater.unused_data), 1)
    return bytes(content)


def members(file: IO[bytes]) -> Iterator[bytes]:
    return iter(functools.partial(next_member, file), None)
