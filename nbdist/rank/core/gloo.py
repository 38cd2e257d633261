"""Lets gloo's threads free their last collective, for which they need the GIL."""

import atexit
from collections.abc import Callable
from types import ModuleType
from typing import Any

from nbdist.rank.core.observer import Observer
from nbdist.rank.introspect.backends import C10D
from nbdist.rank.introspect.gloo_workers import GlooWorkers


class GlooEnding(Observer):
    """Otherwise a healthy rank now and then hangs or aborts at its end, as it does in torch."""

    def install(self) -> None:
        feature = "Ending a process group on gloo"
        self.runtime.patch(C10D, "destroy_process_group", _destroy, feature)
        self.runtime.imports.when_imported(C10D, _wait_at_exit, feature)


def _destroy(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The threads are joined with the GIL held: by torch 2.6 here, or later when DDP is freed."""
    GlooWorkers().wait_until_idle()
    return call(*args, **kwargs)


def _wait_at_exit(_: ModuleType) -> None:
    """A thread that asks for the GIL while Python shuts down aborts the process."""
    atexit.register(GlooWorkers().wait_until_idle)
