"""Nodes that come with processes which something else has started."""

import shlex
from collections.abc import Sequence

from nbdist.launching.engines.base import Engine
from nbdist.launching.engines.torchrun import key_prefix
from nbdist.machine import address_file
from nbdist.machine.addresses import Endpoint


class AttachedEngine(Engine):
    def __init__(self, address: Endpoint, *, public: bool) -> None:
        """A `public` one is also found by processes that are given no address."""
        self._address = address
        if public:
            address_file.post(address)

    def instructions(self, awaited: Sequence[int]) -> list[str]:
        return [
            f"{key_prefix()}nbdist attach --to {shlex.quote(str(self._address))} -- COMMAND",
            f'# or in each process: nbdist.attach("{self._address}")',
        ]

    def stop(self) -> None:
        address_file.withdraw(self._address)
