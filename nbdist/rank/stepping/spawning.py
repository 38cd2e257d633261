"""Notices a script that was launched as a rank, and goes on to spawn ranks of its own."""

import threading
from collections.abc import Callable
from typing import Any

from nbdist.protocol.jobs import StartsOwnRanks
from nbdist.rank.core.observer import Observer


class SpawnWatch(Observer):
    def install(self) -> None:
        module = "torch.multiprocessing.spawn"
        self.runtime.patch(module, "start_processes", self._spawn, "Watching mp.spawn")

    def _spawn(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        runtime = self.runtime
        has_group = "init_process_group" in runtime.stages.completed
        if runtime.in_script and runtime.plan.watch.may_spawn and not has_group:
            runtime.emit(StartsOwnRanks())
            threading.Event().wait()  # until the node ends this process
        return call(*args, **kwargs)
