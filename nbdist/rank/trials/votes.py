"""Lets one rank drop out of a trial without leaving the others in a collective.

Before each collective, its members meet in the store. A rank that has left the trial marks its
next meeting in every group as called off, so nobody enters a call that cannot complete, and no
group has to be aborted or rebuilt.
"""

import time
from collections import Counter
from collections.abc import Iterable
from typing import Any

LONGEST_NAP = 0.005


class TrialAborted(Exception):
    """Another rank has left the trial."""


class AbortVote:
    def __init__(self, store: Any) -> None:
        self.called_off = False
        self._store = store
        self._held: Counter[str] = Counter()

    def meet(self, group: str, size: int) -> None:
        """Return once all members have come, or raise TrialAborted if one never will."""
        key = self._next(group)
        if self._store.add(f"{key}/present", 1) == size:
            self._store.compare_set(key, "", "on")
        nap = LONGEST_NAP / 100
        while not self._store.check([key]):  # `wait` would be deaf to an interrupt
            time.sleep(nap := min(2 * nap, LONGEST_NAP))
        if self._store.get(key) != b"on":
            self.called_off = True  # the error itself may be wrapped on its way out of autograd
            raise TrialAborted
        self._held[group] += 1

    def leave(self, groups: Iterable[str]) -> None:
        for group in groups:
            self._store.compare_set(self._next(group), "", "off")

    def _next(self, group: str) -> str:
        return f"{group}/{self._held[group]}"
