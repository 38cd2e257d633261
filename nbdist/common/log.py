"""Where nbdist's own bugs leave their tracebacks.

Each process gets a file when it first has something to write. It lies beside the run's folder
and not inside, so that it is kept when that is removed.
"""

import functools
import logging
import os
import tempfile

folder: str | None = None  # in a sandbox, whose own temporary folder does not last


def log_bug(what: str, error: BaseException) -> str:
    """Write the traceback down, and return a sentence that tells the user where."""
    try:
        logger, file = _log_of(os.getpid())
    except OSError as trouble:
        return f"Its traceback could not be saved: {trouble.strerror}."
    logger.error(what, exc_info=error)
    return f"The traceback is in {file} on {os.uname().nodename}."


def describe_bug(what: str, error: BaseException) -> str:
    """As `log_bug`, with what happened and the error in front."""
    problem = f"{what}: {type(error).__name__}: {error}"
    return f"{problem}. {log_bug(problem, error)}"


@functools.cache
def _log_of(pid: int) -> tuple[logging.Logger, str]:
    descriptor, file = tempfile.mkstemp(prefix=f"nbdist-{pid}-", suffix=".log", dir=folder)
    os.close(descriptor)
    handler = logging.FileHandler(file, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(threadName)s: %(message)s"))
    logger = logging.Logger("nbdist")  # it has no parent, so the script's handlers never see it
    logger.addHandler(handler)
    return logger, file
