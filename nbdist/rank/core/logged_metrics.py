"""Lightning syncs a metric long after `self.log`, when the stack no longer shows that call."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from nbdist.rank.core.context import Context
from nbdist.rank.introspect.frames import outwards
from nbdist.rank.introspect.routes import Path, path_to

FEATURE = "Finding the line that logs a metric"
MOST_METRICS = 1024

_RESULTS = "trainer.connectors.logger_connector.result"
_LOOPS = ("fit", "validate", "test")


class LoggedMetrics:
    def __init__(self, context: Context) -> None:
        self._paths: dict[int, Path] = {}  # by the id of Lightning's object for the metric
        for package in ("lightning.pytorch", "pytorch_lightning"):
            context.patch(f"{package}.{_RESULTS}", "_ResultMetric.__init__", self._make, FEATURE)

    def _make(self, call: Callable[..., Any], /, metric: Any, *args: Any, **kwargs: Any) -> None:
        call(metric, *args, **kwargs)
        if len(self._paths) < MOST_METRICS or id(metric) in self._paths:
            self._paths[id(metric)] = path_to(sys._getframe())

    def path_for(self, frame: FrameType, own: Path) -> Path:
        """The path that logged the metric which `frame` syncs, unless the script asked for it."""
        if self._paths and own and own[0][3] in _LOOPS:
            for outer in outwards(frame):
                if outer.f_code.co_name == "compute":
                    own = self._paths.get(id(outer.f_locals.get("self")), own)
        return own
