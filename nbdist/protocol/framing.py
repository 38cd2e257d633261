"""Messages as bytes. Everything is typed MessagePack: nothing that arrives is ever unpickled."""

import functools
import importlib
import operator
import pkgutil
import socket
import struct
from typing import Any

import msgspec

import nbdist.protocol

MAX_MESSAGE = 256 * 2**20
_HEADER = struct.Struct("!I")


class Report(msgspec.Struct, frozen=True, array_like=True):
    """An event on its way from a node to the kernel."""

    run: int
    rank: int | None
    event: msgspec.Raw


def encode(message: object) -> bytes:
    try:
        return msgspec.msgpack.encode(message)
    except UnicodeEncodeError:  # a path or message with bytes that are not UTF-8
        return msgspec.msgpack.encode(_escaped(msgspec.to_builtins(message, builtin_types=[bytes])))


def _escaped(value: Any) -> Any:
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {_escaped(key): _escaped(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_escaped(item) for item in value]
    return value


def decode(data: bytes | msgspec.Raw, family: type) -> Any:
    """Decode any member of a tagged family, such as `Event`. Raises `msgspec.DecodeError`."""
    try:
        return _decoder(family).decode(data)
    except UnicodeDecodeError as error:  # older versions of msgspec let it through
        raise msgspec.DecodeError(str(error)) from None


@functools.cache
def _decoder(family: type) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(union_of(family))


def union_of(*families: type) -> Any:
    """The type that every member of these families has."""
    for module in pkgutil.iter_modules(nbdist.protocol.__path__, "nbdist.protocol."):
        importlib.import_module(module.name)
    return functools.reduce(
        operator.or_, (kind for family in families for kind in _members(family))
    )


def _members(family: type) -> list[type]:
    children: list[type] = family.__subclasses__()
    return [family, *(member for child in children for member in _members(child))]


def frame(message: object) -> bytes:
    """Prefix a message with its length, for a stream socket."""
    body = encode(message)
    if len(body) > MAX_MESSAGE:
        raise ValueError(f"a message of {len(body):,} bytes is over the limit of {MAX_MESSAGE:,}")
    return _HEADER.pack(len(body)) + body


def receive(stream: socket.socket) -> bytes:
    """Block until one whole message has come, and read no further."""
    (length,) = _HEADER.unpack(_read_exactly(stream, _HEADER.size))
    return _read_exactly(stream, length)


def _read_exactly(stream: socket.socket, count: int) -> bytes:
    data = bytearray()
    while len(data) < count:
        if not (chunk := stream.recv(min(count - len(data), 2**20))):
            raise EOFError
        data += chunk
    return bytes(data)


class Unframer:
    """Cuts a stream that is read without blocking into messages."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        self._buffer += data
        messages = []
        while len(self._buffer) >= _HEADER.size:
            (length,) = _HEADER.unpack_from(self._buffer)
            if length > MAX_MESSAGE:
                raise msgspec.DecodeError(f"a message of {length:,} bytes is over the limit")
            end = _HEADER.size + length
            if len(self._buffer) < end:
                break
            messages.append(bytes(self._buffer[_HEADER.size : end]))
            del self._buffer[:end]
        return messages
