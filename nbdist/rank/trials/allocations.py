"""A profile of live bytes from the CUDA allocator's own history, which leaves torch.compile be."""

import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

LONGEST_HISTORY = 400_000


class Allocations:
    """Records on the current GPU from now until `profile` is called."""

    def __init__(self) -> None:
        cuda = sys.modules["torch.cuda"]
        self._cuda, self._index = cuda, cuda.current_device()
        self._before = cuda.memory_allocated()
        with suppress(RuntimeError):  # cudaMallocAsync keeps no history
            cuda.memory._record_memory_history(context=None, max_entries=LONGEST_HISTORY)

    def profile(self) -> tuple[int, ...]:
        try:
            history = self._cuda.memory._snapshot()["device_traces"][self._index]
            self._cuda.memory._record_memory_history(enabled=None)
        except (RuntimeError, LookupError):
            return ()
        complete = len(history) < LONGEST_HISTORY  # else it has lost its beginning
        if not complete:
            return ()
        return live_bytes(history, self._before)


def live_bytes(history: Iterable[Mapping[str, Any]], live: int) -> tuple[int, ...]:
    """After each allocation, starting from `live`."""
    profile = []
    for event in history:
        if event["action"] == "alloc":
            live += event["size"]
            profile.append(live)
        elif event["action"] == "free_completed":
            live -= event["size"]
    return tuple(profile)
