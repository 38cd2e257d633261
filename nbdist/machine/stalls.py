"""Connections whose other end has stopped acknowledging. Nothing here sends a packet."""

import contextlib
import ipaddress
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

from nbdist.machine.open_files import descriptors_of

RETRIES = 5  # on a local network, TCP has then been trying for about 6 s

_ESTABLISHED, _RETRANSMITTING = "01", "01:"


def stalled_peers(pids: Iterable[int]) -> tuple[str, ...]:
    """The addresses to which these processes send in vain. Only Linux says."""
    stalled = dict(_stalled_sockets())
    if not stalled:
        return ()
    held = {target for pid in pids for target in descriptors_of(pid).values()}
    return tuple(sorted({peer for inode, peer in stalled.items() if f"socket:[{inode}]" in held}))


def _stalled_sockets() -> Iterator[tuple[str, str]]:
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with contextlib.suppress(OSError):
            for row in Path(table).read_text().splitlines()[1:]:
                _, _, peer, state, _, timer, retries, _, _, inode, *_ = row.split()
                sending = state == _ESTABLISHED and timer.startswith(_RETRANSMITTING)
                if sending and int(retries, 16) >= RETRIES:
                    yield inode, _address(peer.partition(":")[0])


def _address(words: str) -> str:
    packed = b"".join(struct.pack("=I", int(words[i : i + 8], 16)) for i in range(0, len(words), 8))
    address = ipaddress.ip_address(packed)
    return str(getattr(address, "ipv4_mapped", None) or address)
