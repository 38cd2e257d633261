"""Addresses as users write them, and which of this machine's the others can reach."""

import ipaddress
import re
import socket
from typing import NamedTuple

from nbdist.errors import NbdistError

_ADDRESS = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|(\w[\w.-]*))(?::([0-9]{1,5}))?", re.ASCII)


class Endpoint(NamedTuple):
    host: str
    port: int = 0  # 0: any free port

    def __str__(self) -> str:
        if ":" in self.host:
            return f"[{self.host}]:{self.port}"
        return f"{self.host}:{self.port}"

    def resolved(self) -> "Endpoint":
        try:
            found = socket.getaddrinfo(self.host, None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            raise NbdistError(
                f"The name {self.host} does not resolve on {socket.gethostname()}: "
                "give a numeric address."
            ) from None
        ipv4_first = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return Endpoint(str(ipv4_first[4][0]), self.port)


def parse_endpoint(text: str, *, needs_port: bool = False) -> Endpoint:
    match = None
    if isinstance(text, str):
        match = _ADDRESS.fullmatch(text)
    port = int(match[3] or 0) if match else 0
    if not match or port > 65535 or (needs_port and not port):
        if needs_port:
            form = "HOST:PORT, as the notebook shows it"
        else:
            form = "HOST or HOST:PORT"
        raise NbdistError(f"{text!r} is not an address: write {form}.")
    return Endpoint(match[1] or match[2], port)


def is_loopback(number: str) -> bool:
    return ipaddress.ip_address(number).is_loopback


def source_towards(endpoint: Endpoint) -> str:
    """This machine's address on the route to a numeric one. Nothing is sent."""
    if ":" in endpoint.host:
        family = socket.AF_INET6
    else:
        family = socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(endpoint)
        return str(probe.getsockname()[0])
