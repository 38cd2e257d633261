"""Makes the moment at which gloo lets go of a tensor repeatable.

A worker thread of gloo's wakes the script when a collective is done, and only then drops the
tensors. Left alone, the script's next allocation would be counted sometimes with them and
sometimes without.
"""

from typing import Any

import torch

from nbdist.rank.introspect.gloo_workers import GlooWorkers

_WITHOUT_WORKER = ("c10d::send", "c10d::recv")


class PendingCollectives:
    """The collectives that may still hold tensors."""

    def __init__(self) -> None:
        self._works: list[Any] = []
        self._returning = False
        self._workers = GlooWorkers()

    def note(self, name: str, result: Any) -> None:
        """An operator of torch.distributed has run."""
        self.settle()
        if isinstance(result, tuple):
            work = result[-1]
        else:
            work = result
        # Gloo's reduce-scatter never says that it is complete; to keep it would keep its tensors.
        if name == "_c10d_functional::wait_tensor" or "reduce_scatter" in name:
            self._returning = True
        elif isinstance(work, torch.ScriptObject) and not name.startswith(_WITHOUT_WORKER):
            self._works.append(torch.distributed.Work.unbox(work))

    def settle(self) -> None:
        """Wait until gloo has dropped the tensors of every collective that is done."""
        if self._works:
            pending = [work for work in self._works if work and not work.is_completed()]
            self._returning |= len(pending) < len(self._works)
            self._works = pending
        if self._returning:
            self._returning = False
            self._workers.wait_until_idle()
