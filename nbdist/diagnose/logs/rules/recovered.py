"""Whether a run lived through an error."""

from nbdist.diagnose.logs.parse.frames import is_whole
from nbdist.diagnose.logs.parse.parsed_run import ParsedRun
from nbdist.diagnose.logs.parse.tracebacks import Raised
from nbdist.diagnose.logs.rules.errors import is_messenger
from nbdist.diagnose.logs.rules.finding import UNKNOWN, Finding

_STEPS_TO_OUTLIVE = 2


def outlived(index: int, evidence: ParsedRun, *, catchable: bool = False) -> bool:
    """Whether the run went on after this line, so that it cannot have ended it.

    Steps below an error may be another rank's, or buffered output, so they excuse only an error
    that looks as if the script caught it.
    """
    progress = evidence.progress
    later = sum(step > index for step in progress.steps[-_STEPS_TO_OUTLIVE:])
    if progress.finished is not None and progress.finished > index:
        return not evidence.exits or (catchable and later > 0)
    if not catchable or later < _STEPS_TO_OUTLIVE:
        return False
    last = [raised for raised in evidence.tracebacks.raised[-20:] if not is_messenger(raised)]
    return not evidence.exits or any(raised.index > progress.steps[-1] for raised in last)


def looks_caught(raised: Raised, finding: Finding, evidence: ParsedRun) -> bool:
    """An uncaught error has the whole stack, and torch's prefix once there is a group."""
    if evidence.log.lines[raised.index].grouped:
        return False
    return finding.cause in ("user-error", UNKNOWN) or (
        bool(raised.frames) and not is_whole(raised.frames)
    )
