"""`nbdist.stage`, for scripts that want a stage of their own."""

import contextlib
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def stage(name: str) -> Iterator[None]:
    """Make the block a stage that can be stepped to. Outside nbdist, this does nothing."""
    runtime = sys.modules.get("nbdist.rank.core.runtime")
    rank = runtime and runtime.Runtime.current
    if not rank or not rank.in_script:
        yield
        return
    with rank.stages.running(str(name)):
        yield
    rank.pauses.checkpoint()
