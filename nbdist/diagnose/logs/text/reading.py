"""From a file or a stream to blocks of UTF-8, however it was packed and encoded."""

import codecs
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO

from nbdist.errors import NbdistError

MAX_BYTES = 2 * 1024**3
_BLOCK = 1 << 20
_SAMPLE = 1 << 16
# These hide the encoding: the NULs of a log that was rotated, the rest of a character that was cut,
# and Greek or Cyrillic letters in UTF-16, which contain no NUL.
_BEFORE_THE_TEXT = re.compile(rb"\A(?:\0{4,}|[\x80-\xbf][\x80-\xff\0]*|(?:.[\3\4]|[\3\4].)+)", re.S)
_ARCHIVES = (b"PK\x03\x04", b"\x28\xb5\x2f\xfd", b"BZh91AY", b"7z\xbc\xaf")
_NOT_TEXT = (b"\x89PNG", b"\xff\xd8\xff", b"%PDF-", b"\x7fELF", b"GIF8")
_CONTROL = bytes(set(range(32)) - set(b"\0\a\b\t\n\v\f\r\x1b"))


def read_file(path: Path) -> Iterator[bytes]:
    if path.is_dir():
        raise NbdistError(f"{path} is a folder: name the log files in it, as in {path}/*.log.")
    try:
        with path.open("rb") as stream:
            yield from read_stream(stream, str(path))
    except OSError as error:
        raise NbdistError(
            f"Cannot read {path} ({error.strerror or error}): check the path."
        ) from error


def read_stream(stream: IO[bytes], name: str) -> Iterator[bytes]:
    blocks = _unpacked(stream, name)
    first = next(blocks, b"")
    encoding = json.detect_encoding(_BEFORE_THE_TEXT.sub(b"", first))
    if not encoding.startswith("utf-8"):
        decoded = codecs.iterdecode(chain([first], blocks), encoding, "replace")
        blocks = (text.encode() for text in decoded)
        first = next(blocks, b"")
    _refuse_binary(first[:_SAMPLE], name)
    blocks = chain([first.removeprefix(codecs.BOM_UTF8)], blocks)
    if b"\n" not in first and b"%|" not in first:  # there, a lone CR redraws a progress bar
        blocks = (block if b"\n" in block else block.replace(b"\r", b"\n") for block in blocks)
    # A crash on a network file system leaves runs of NUL in a log.
    return (block.replace(b"\0", b"") for block in blocks)


def _unpacked(stream: IO[bytes], name: str) -> Iterator[bytes]:
    if stream.seekable():
        start = stream.tell()
        if stream.seek(0, io.SEEK_END) - start > MAX_BYTES:
            raise _too_large(name)
        stream.seek(start)
    head = stream.read(_BLOCK)
    blocks = _limited(chain([head], iter(lambda: stream.read(_BLOCK), b"")), name)
    if head.startswith(_ARCHIVES) or head[257:262] == b"ustar":
        raise NbdistError(f"{name} is a binary archive: unpack it and name the log files in it.")
    if head.startswith(b"\x1f\x8b"):
        return _measured(blocks, lambda packed: gzip.GzipFile(fileobj=packed, mode="rb"), name)
    if head.startswith(b"\xfd7zXZ"):
        return _measured(blocks, lzma.LZMAFile, name)
    return blocks


def _measured(
    blocks: Iterator[bytes], opener: Callable[[IO[bytes]], io.BufferedIOBase], name: str
) -> Iterator[bytes]:
    """Unpack twice. Merely counting is so much faster that a refusal comes at once."""
    with SpooledTemporaryFile(_BLOCK) as packed:
        for block in blocks:
            packed.write(block)
        packed.seek(0)
        for _ in _limited(_inflated(opener(packed), name), name):
            pass
        packed.seek(0)
        yield from _inflated(opener(packed), name)


def _inflated(packed: io.BufferedIOBase, name: str) -> Iterator[bytes]:
    block = bytearray()
    try:
        while piece := packed.read1(_BLOCK):
            block += piece
            if len(block) >= _BLOCK:
                yield bytes(block)
                block.clear()
    except EOFError:
        pass  # The job was killed while it wrote the log: what is there still counts.
    except (gzip.BadGzipFile, lzma.LZMAError, zlib.error) as error:
        raise NbdistError(f"{name} is damaged ({error}): copy it again.") from error
    yield bytes(block)


def _limited(blocks: Iterator[bytes], name: str) -> Iterator[bytes]:
    total = 0
    for block in blocks:
        total += len(block)
        if total > MAX_BYTES:
            raise _too_large(name)
        yield block


def _too_large(name: str) -> NbdistError:
    return NbdistError(
        f"{name} holds more than 2 GB: pass the part around the failure, as in "
        "`tail -c 500M LOG | nbdist explain -`."
    )


def _refuse_binary(sample: bytes, name: str) -> None:
    content = sample.replace(b"\0", b"")
    control = len(content) - len(content.translate(None, _CONTROL))
    # Random bytes read as UTF-16 have no control codes, but hardly any ASCII either.
    ascii_share = len(content.decode("ascii", "ignore")) / max(len(content), 1)
    mostly_nul = len(content) < len(sample) / 20
    garbled = control > 4 + len(content) / 25 or (len(content) > 500 and ascii_share < 0.02)
    if sample.startswith(_NOT_TEXT) or mostly_nul or garbled:
        raise NbdistError(f"{name} is binary, not a log: pass the text that the run printed.")
