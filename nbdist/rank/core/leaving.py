"""A rank of an unattended run goes on as under a launcher when nbdist has failed."""

import functools
import os
import shutil
import sys
import threading
import time
import traceback
from typing import NoReturn

from nbdist.rank.core.pausing import PauseController

POLL_INTERVAL = 0.2


class SpareOutput:
    """The job's own stdout and stderr, for when the node that reads the rank's is killed."""

    def __init__(self, descriptors: tuple[int, int]) -> None:
        self._spare = descriptors
        # While a reader is left, a print does not raise BrokenPipeError.
        self._readers = [open(f"/proc/self/fd/{fd}", "rb", 0) for fd in (1, 2)]  # noqa: SIM115, PTH123
        for fd in descriptors:
            os.set_inheritable(fd, False)

    def take_over(self) -> None:
        for standard, spare, reader in zip((1, 2), self._spare, self._readers, strict=True):
            os.dup2(spare, standard)
            # DataLoader workers still write to the old pipes.
            writer = open(spare, "wb", 0)  # noqa: SIM115, PTH123
            threading.Thread(target=shutil.copyfileobj, args=[reader, writer], daemon=True).start()


def keep_moving(pauses: PauseController) -> NoReturn:
    """For good, since the script's thread may be just about to stop."""
    while True:
        place = pauses.place
        if not pauses.final:
            pauses.resume_freely()
        elif place is not None and pauses.submit(functools.partial(_exit, place.error)):
            threading.Event().wait()
        time.sleep(POLL_INTERVAL)


def _exit(error: BaseException | None) -> NoReturn:
    if isinstance(error, SystemExit):
        raise error
    if error is not None:
        traceback.print_exception(error)
    sys.exit(int(error is not None))
