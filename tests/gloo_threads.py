"""For scripts that run on gloo without nbdist, where torch has a race at their end.

A gloo thread wakes the script first, and only then takes the GIL to free the collective. If
Python is shutting down by then, the rank aborts with `terminate called without an active
exception`. If DDP is being freed after `destroy_process_group`, the rank hangs.

This does not use nbdist's `GlooWorkers`, because the reference runs must not import nbdist.
It finds the threads by name, so it does nothing on torch 2.6, which does not name them.
"""

import atexit
import contextlib
import time
from pathlib import Path

import torch.distributed as dist


def wait_before_ending():
    destroy = dist.destroy_process_group

    def wait_and_destroy(group=None):
        wait_until_idle()
        destroy(group)

    dist.destroy_process_group = wait_and_destroy
    atexit.register(wait_until_idle)


def wait_until_idle():
    # Twice, because a thread that waits for the GIL looks asleep for an instant.
    while any_is_busy() or any_is_busy():
        time.sleep(0.01)


def any_is_busy():
    for thread in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):  # it has just ended
            name, _, rest = (thread / "stat").read_text().rpartition(") ")
            if name.endswith("gloo_runloop") and not rest.startswith("S"):
                return True
    return False
