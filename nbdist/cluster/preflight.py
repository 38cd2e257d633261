"""The checks of the machine that run beside every launch, and never hold it up."""

import contextlib
import threading
from collections.abc import Callable

from nbdist.cluster.lock import StateLock
from nbdist.diagnose.doctor import quick_findings
from nbdist.errors import NbdistError
from nbdist.launching import LaunchSpec
from nbdist.protocol.verdict import Verdict
from nbdist.state import RunState

Report = Callable[[list[Verdict]], None]


def check_beside(spec: LaunchSpec, state: RunState, lock: StateLock, report: Report) -> None:
    """`report` gets the findings, under `lock`, which guards the state."""
    if not spec.sandboxed:
        arguments = (spec, state, lock, report)
        threading.Thread(target=_check, args=arguments, name="nbdist-doctor", daemon=True).start()


def _check(spec: LaunchSpec, state: RunState, lock: StateLock, report: Report) -> None:
    def started() -> bool:
        """The last run's ranks are gone now, so their memory is not taken for another job's."""
        return state.status != "starting" or any(rank.pid for rank in state.ranks)

    with lock:
        if not lock.wait_for(started, timeout=600) or state.stopped:
            return
    with contextlib.suppress(NbdistError):  # the interpreter has gone, as the ranks will report
        warnings = quick_findings(spec)
        with lock:
            report(warnings)
            lock.notify_all()
