"""The handle on a search."""

from typing import TYPE_CHECKING, Any

from nbdist.api.cluster import Cluster, handle_for
from nbdist.protocol.verdict import Verdict

if TYPE_CHECKING:  # a launch need not load the search
    from nbdist.bisection.search import BisectionCore, Status
    from nbdist.bisection.trial import Trial


class Bisection:
    """The search for the largest value that fits. Its attributes are live while it runs."""

    def __init__(self, core: "BisectionCore", /) -> None:
        self._core = core

    def __repr__(self) -> str:
        span = self._core.subject.range
        return f"<Bisection {span} {self.status}: fits={self.fits} fails={self.fails}>"

    @property
    def status(self) -> "Status":
        return self._core.status

    @property
    def fits(self) -> int | None:
        """The largest value that ran on every rank, below `fails`."""
        return self._core.fits

    @property
    def fails(self) -> int | None:
        """The smallest value that ran out of memory."""
        return self._core.fails

    @property
    def recommended(self) -> int | None:
        """The largest value that leaves a tenth of the memory free."""
        return self._core.recommended

    @property
    def trials(self) -> "tuple[Trial, ...]":
        """Those that have ended, in order."""
        return self._core.trials

    @property
    def verdict(self) -> Verdict | None:
        """Why the last trial broke, if that was not for lack of memory."""
        return self._core.verdict

    def findings(self) -> list[str]:
        """What the trials show, in sentences. The first is the answer."""
        return self._core.findings()

    def to_dict(self) -> dict[str, Any]:
        """The search as `--json` prints it."""
        return self._core.to_dict()

    def pause(self) -> None:
        """Let the running trial end, and start no other."""
        self._core.pause()

    def resume(self) -> None:
        """Continue the search, and return at once."""
        self._core.resume()

    def stop(self) -> None:
        """Abandon the running trial, and keep the bracket found so far."""
        self._core.stop()

    def try_value(self, value: int) -> None:
        """Make this the next trial, also when the search is paused or over."""
        self._core.try_value(value)

    def wait(self) -> "Bisection":
        """Block until no trial is running or due. An interrupt stops the search."""
        self._core.wait()
        return self

    def open(self, value: int | None = None, *, wait: bool = True) -> Cluster:
        """Stop searching, and hold a failing trial where it failed. By default, that of `fails`."""
        return handle_for(self._core.open(value, wait))
