"""When nbdist fails in an unattended run, the node sees the training to its end as a launcher."""

import contextlib
import os
import select
import sys
from collections.abc import Sequence
from typing import Protocol

from nbdist.machine.outlasting import wait_as_launcher
from nbdist.node.process import RankProcess
from nbdist.protocol import commands as cmd
from nbdist.protocol import events as ev

_STREAMS = {"stdout": 1, "stderr": 2}


class Job(Protocol):
    process: RankProcess

    def stop_taking_over(self) -> None: ...
    def relay(self, rank: int, event: ev.Event) -> None: ...
    def return_status(self, status: int | None) -> None: ...


def finish_alone(ranks: Sequence[RankProcess], job: Job | None, grace: float) -> int:
    """Returns the exit status."""
    living = [process for process in ranks if not process.exited]
    with contextlib.suppress(OSError):
        print(
            "nbdist: the training goes on, and is no longer watched or recorded. "
            f"`kill {os.getpid()}` ends it.",
            file=sys.stderr,
            flush=True,
        )
    for process in living:
        process.send(cmd.Leave(0))

    def pass_output_on(seconds: float) -> None:
        sources = [*living, job.process] if job else living
        poller = select.poll()
        for fd in (fd for process in sources for fd in process.readable()):
            poller.register(fd, select.POLLIN)
        poller.poll(seconds * 1000)
        for process in sources:
            with contextlib.suppress(Exception):  # what has failed once may do so again
                process.flush()
                for event in process.read():
                    _pass_on(process, event, job)

    if job is not None:
        job.stop_taking_over()
    status = wait_as_launcher((process.pid for process in living), grace, pass_output_on)
    pass_output_on(0)
    if job is not None and not job.process.exited:
        job.return_status(status if living else 1)
        status = wait_as_launcher([job.process.pid], grace, pass_output_on)
        pass_output_on(0)
    return status


def _pass_on(process: RankProcess, event: ev.Event, job: Job | None) -> None:
    if job is not None and process is not job.process:
        job.relay(process.rank, event)
    elif isinstance(event, ev.Output):
        with open(_STREAMS[event.stream], "wb", closefd=False) as stream:
            stream.write(event.text.encode())
