"""Checks on nbdist's own options, which may come straight from Python."""

import math
import os

from nbdist.common.wording import name_ranks
from nbdist.errors import NbdistError
from nbdist.launching.spec import LaunchOptions

MOST_RANKS = 512


def check_options(options: LaunchOptions) -> None:
    if options.nproc is not None and not _is_whole(options.nproc, lowest=1):
        raise NbdistError(f"The number of ranks (-n) must be 1 or more, not {options.nproc!r}.")
    if options.device not in ("auto", "cuda", "cpu"):
        raise NbdistError(f"The device must be auto, cuda or cpu, not {options.device!r}.")
    timeout = options.hang_timeout
    if timeout is not None and not (isinstance(timeout, int | float) and 0 < timeout < math.inf):
        raise NbdistError(f"--hang-timeout must be a number of seconds above 0, not {timeout!r}.")
    for name, value in options.env.items():
        if not (isinstance(name, str) and isinstance(value, str)) or "=" in name or not name:
            raise NbdistError(f"A variable needs a name and a string value, not {name}={value!r}.")
        check_text(name, value)
    for rank, limit in options.memory_limits.items():
        if rank is not None and not _is_whole(rank, lowest=0):
            raise NbdistError(f"--memory-limit needs a rank's number, not {rank!r}.")
        if not _is_whole(limit, lowest=1):
            raise NbdistError(f"--memory-limit must be a size above 0, not {limit!r}.")


def check_count(nproc: int, options: LaunchOptions, machines: int = 1) -> None:
    if nproc > MOST_RANKS * machines:
        raise NbdistError(f"{nproc} ranks are too many for one machine: use {MOST_RANKS} or fewer.")
    for rank in options.memory_limits:
        if rank is not None and rank >= nproc:
            raise NbdistError(
                f"--memory-limit names rank {rank}, but this launch has {name_ranks(range(nproc))}."
            )


def check_text(*texts: str) -> None:
    """Refuse what no process can be given as an argument or a variable."""
    for text in texts:
        try:
            passable = b"\0" not in os.fsencode(text)
        except UnicodeEncodeError:
            passable = False
        if not passable:
            raise NbdistError(f"{text[:60]!r} holds a character that no command can: remove it.")


def _is_whole(value: object, lowest: int) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= lowest
