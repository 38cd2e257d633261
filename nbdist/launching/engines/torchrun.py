"""Nodes that the user starts, with a torchrun line on each machine."""

import os
import shlex
from collections.abc import Sequence

from nbdist.launching.engines.base import Engine
from nbdist.machine.addresses import Endpoint
from nbdist.machine.keys import KEY_VARIABLE, key_file

MOST_LINES = 4

# A torchrun of several nodes would start none until all had come, and so hide who is missing.
_TORCHRUN = "torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 1"


class TorchrunEngine(Engine):
    def __init__(self, address: Endpoint) -> None:
        self._address = address

    def instructions(self, awaited: Sequence[int]) -> list[str]:
        node = f"{key_prefix()}{_TORCHRUN} -m nbdist node {shlex.quote(str(self._address))}"
        lines = [f"{node} --node-rank {index}" for index in awaited[:MOST_LINES]]
        if len(awaited) > MOST_LINES:
            lines.append("# and so on, with each machine's node rank")
        return lines


def key_prefix() -> str:
    """The key's path, where it is not the usual one. The key itself is never in a line."""
    named = os.environ.get(KEY_VARIABLE)
    if not named:
        return ""
    return f"{KEY_VARIABLE}={shlex.quote(str(key_file()))} "
