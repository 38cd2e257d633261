"""Where a DataLoader worker was when it died. torch says only that it did."""

import faulthandler
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from nbdist.machine.oom import oom_kills
from nbdist.protocol.evidence import WorkerDeath
from nbdist.protocol.stack_dumps import read_dump
from nbdist.rank.introspect.frames import outwards, user_frame
from nbdist.rank.probes.error_context import ErrorContext, Probe

REPORT_DEADLINE = 2.0

_HANDLERS = "torch.utils.data._utils.signal_handling"


class WorkerProbe(Probe):
    def install(self) -> None:
        self._dump: Any = None  # set in a worker
        feature = "The stacks of DataLoader workers"
        self.runtime.patch(_HANDLERS, "_set_worker_signal_handlers", self._worker_starts, feature)
        self.runtime.patch("os", "_exit", self._last_call, feature)
        self.runtime.patch("os", "kill", self._last_call, feature)

    def start(self) -> None:
        self._file = Path(self.runtime.assignment.folder, f"rank{self.runtime.plan.rank}.workers")
        self._file.write_bytes(b"")
        self._oom_kills = oom_kills()

    def _worker_starts(self, call: Callable[[], None]) -> None:
        """torch's handlers replace faulthandler's. Put on top, it dumps and then calls them."""
        faulthandler.disable()
        call()
        if self._file.exists():
            self._dump = self._file.open("a")
            faulthandler.enable(self._dump)

    def _last_call(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        here = sys._getframe()
        if self._dump is not None and next(outwards(here), None) is user_frame(here):
            faulthandler.dump_traceback(self._dump)
        return call(*args, **kwargs)

    def examine(self, context: ErrorContext) -> Iterator[WorkerDeath]:
        report = ""
        if "DataLoader worker (pid" in context.message:
            report = context.message
        fetching = context.frame_of("/data/dataloader.py", "_try_get_data")
        if fetching and isinstance(context.error, OSError | EOFError):
            report = _await_report()
        elif fetching and report:
            report += _signals_of(fetching.f_locals.get("failed_workers", ()))
        if report:
            stack = next(iter(read_dump(self._file, 0)), None)
            killed = stack is None and ("Killed" in report or "unexpectedly" in report)
            yield WorkerDeath(report, stack, killed and oom_kills() != self._oom_kills)


def _signals_of(workers: Iterable[Any]) -> str:
    """torch names the signal only if its SIGCHLD handler has run before it finds a worker gone."""
    numbers = (-worker.exitcode for worker in workers if (worker.exitcode or 0) < 0)
    return "".join(f" It is killed by signal: {signal.strsignal(number)}." for number in numbers)


def _await_report() -> str:
    """A dying worker's connection breaks a moment before torch can tell that it has died."""
    give_up = time.monotonic() + REPORT_DEADLINE
    while time.monotonic() < give_up:
        try:
            sys.modules["torch"]._C._error_if_any_worker_fails()
        except RuntimeError as error:
            return str(error)
        time.sleep(0.01)
    return ""
