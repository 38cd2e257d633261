"""Ports that no other test can take between their choice and their use.

The Jupyter servers of the browser tests run this file too, and one of them has no nbdist.
"""

import contextlib
import random
import socket

from jupyter_client.connect import LocalPortCache


def free_port():
    """Below the ports that the system hands out to whoever asks for any, and nbdist's own."""
    while True:
        port = random.SystemRandom().randrange(11_000, 20_000)
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port


def use_for_kernels():
    """jupyter_client asks the system for five ports, and frees them until its kernel is up."""

    def take(cache, _ip):
        while (port := free_port()) in cache.currently_used_ports:
            pass
        cache.currently_used_ports.add(port)
        return port

    LocalPortCache.find_available_port = take
