"""The ways in for a process that something else has started. Nothing here imports torch."""

import os
import sys
import threading
from typing import TYPE_CHECKING, Any

from nbdist.errors import NbdistError
from nbdist.rank.core.patching import ImportWatcher

if TYPE_CHECKING:
    from nbdist.rank.attached.runtime import AttachedRuntime

_making = threading.RLock()
_runtime: "AttachedRuntime | None" = None
_armed = False


def attach(address: str | None = None, *, rank: int | None = None) -> bool:
    """Let the notebook that ran `%dist_attach` watch this process. It is never ended.

    `address` is the HOST:PORT that the notebook shows. The default is NBDIST_ADDRESS, else the
    last notebook of this user to wait. `rank` is the number to show the process under, if it has
    neither RANK nor a group yet. With no notebook there, this says so and returns False.

    As Ray's `worker_process_setup_hook`, it waits for the worker to make a process group.
    """
    if rank is not None and (not isinstance(rank, int) or rank < 0):
        raise NbdistError(f"rank must be a whole number, 0 or more, not {rank!r}.")
    if sys._getframe(1).f_globals.get("__name__", "").startswith("ray._private."):
        arm()
        return False
    runtime = _own_runtime()
    return runtime is None or runtime.join(address, rank)


def arm() -> None:
    """Attach once the process turns out to be a rank. Launchers and idle workers never do."""
    global _armed
    if not _armed:
        _armed = True
        ImportWatcher(_complain).when_imported("torch", _attach_on_first_group, "Attaching")


def _attach_on_first_group(_: object) -> None:
    if runtime := _own_runtime():
        runtime.attach_on_first_group()


def _own_runtime() -> "AttachedRuntime | None":
    """None in a rank that nbdist itself launched."""
    from nbdist.rank.attached.runtime import AttachedRuntime

    global _runtime
    with _making:
        if _runtime is None and AttachedRuntime.current is None:
            _runtime = AttachedRuntime()
    return _runtime


def _complain(feature: str, error: Exception) -> None:
    print(f"nbdist: {feature} failed, and the job continues unwatched: {error!r}", file=sys.stderr)


def hook_ray_workers(runtime_env: dict[str, Any] | None) -> dict[str, Any]:
    """Ray's RAY_RUNTIME_ENV_HOOK, which reaches the workers of a cluster that is already up."""
    from nbdist.machine.address_file import ADDRESS_VARIABLE
    from nbdist.machine.keys import KEY_VARIABLE

    given = dict(runtime_env or {})
    ours = {
        name: os.environ[name] for name in (ADDRESS_VARIABLE, KEY_VARIABLE) if name in os.environ
    }
    given["env_vars"] = ours | (given.get("env_vars") or {})
    if given.setdefault("worker_process_setup_hook", "nbdist.attach") != "nbdist.attach":
        print(
            "nbdist: the job has its own worker hook; call nbdist.attach() there.", file=sys.stderr
        )
    return given
