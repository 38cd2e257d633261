"""Lets a question read tensors while the script's stream is stuck behind a collective."""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from nbdist.common.wording import at
from nbdist.errors import NbdistError
from nbdist.protocol.records import Collective
from nbdist.rank.core.patching import wrap
from nbdist.rank.introspect.device import Device
from nbdist.rank.introspect.tensors import tensors_in

# Seconds to wait for the queued work: if a collective is known to lack a peer, and otherwise.
PATIENCE_WHEN_STALLED = 0.3
PATIENCE = 10.0
ALLOCATOR_PATIENCE = 1.0

_WAIT_FOR_THE_GPU = ("cuda.synchronize", "cuda.empty_cache")
_LOCK_THE_ALLOCATOR = ("_C._cuda_memoryStats", "_C._cuda_memorySnapshot")
_WAY_OUT = "Other variables can be read; %dist_interrupt frees the rank."


@contextlib.contextmanager
def never_stuck(device: Device, stalled: bool, warn: Callable[[str], None]) -> Iterator[None]:
    """In this block, whatever would wait for a stuck GPU uses another stream, or raises.

    `warn` is called if a tensor is used ahead of the work that is queued for it.
    """
    queue = device.queue
    if not queue.busy():
        yield
        return
    if queue.capturing:
        with _on_gpu_use(functools.partial(_refuse, "The script is capturing a CUDA graph")):
            yield
        return
    cuda = sys.modules["torch.cuda"]
    if stalled:
        patience = PATIENCE_WHEN_STALLED
    else:
        patience = PATIENCE
    stuck = [gpu for gpu in queue.gpus if not queue.drains(cuda.current_stream(gpu), patience)]
    if not stuck and not (stalled and queue.busy()):
        yield
        return
    waiting = f"The GPU has not got past {_named(queue.unfinished())}"
    with contextlib.ExitStack() as stack:
        for name in _WAIT_FOR_THE_GPU:
            stack.enter_context(_refusing(name, f"{waiting}, and torch.{name}() would wait for it"))
        if any(map(_allocator_is_locked, queue.gpus)):
            why = f"{waiting}, and the script waits for it with CUDA's allocator locked"
            for name in _LOCK_THE_ALLOCATOR:
                stack.enter_context(_refusing(name, why))
            stack.enter_context(_on_gpu_use(functools.partial(_refuse, why)))
        else:
            stack.enter_context(device.allocator_seen_unlocked())
            for gpu in stuck:
                stack.enter_context(on_side_stream(device, gpu))
            caveat = (
                f"{waiting}. Tensors are read as they are now: those that the script computed or "
                "changed from that call on do not have their values yet."
            )
            stack.enter_context(_on_gpu_use(functools.cache(lambda: warn(caveat))))
        yield


@contextlib.contextmanager
def on_side_stream(device: Device, gpu: int) -> Iterator[None]:
    cuda, side = sys.modules["torch.cuda"], device.queue.side_stream(gpu)
    if side is None:
        with _on_gpu_use(functools.partial(_refuse, "All of the GPU's streams are waiting")):
            yield
        return
    usual = cuda.current_stream(gpu)
    # `torch.cuda.stream` would open a context on the current device, which may be another rank's.
    with cuda.device(gpu):
        cuda.set_stream(side)
    try:
        yield
    finally:
        with cuda.device(gpu):
            cuda.set_stream(usual)
            usual.wait_stream(side)


def _named(call: Collective | None) -> str:
    if call is None:
        return "the work that is queued on it"
    return f"{call.op}{at(call.where)}"


def _refuse(why: str) -> None:
    raise NbdistError(f"{why}. {_WAY_OUT}")


def _allocator_is_locked(gpu: int) -> bool:
    """An allocation waits for the lock without the GIL, unlike a reading of the statistics."""
    torch = sys.modules["torch"]

    def allocate() -> None:
        with contextlib.suppress(RuntimeError):  # out of memory
            torch.empty(1, device=torch.device("cuda", gpu))

    probe = threading.Thread(target=allocate, name="nbdist-allocator", daemon=True)
    probe.start()
    probe.join(ALLOCATOR_PATIENCE)
    return probe.is_alive()


@contextlib.contextmanager
def _refusing(name: str, why: str) -> Iterator[None]:
    """On this thread only: the script may be about to call the same function."""
    threads = {threading.get_ident()}

    def refuse(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() in threads:
            _refuse(why)
        return call(*args, **kwargs)

    restore = wrap(sys.modules["torch"], name, refuse)
    try:
        yield
    finally:
        threads.clear()  # an overlapping question may put this wrapper back
        restore()


def _on_gpu_use(react: Callable[[], None]) -> contextlib.AbstractContextManager[Any]:
    """Call `react` before each function of torch that is given a CUDA tensor or device."""
    torch = sys.modules["torch"]

    class Watch(torch.overrides.TorchFunctionMode):  # type: ignore[name-defined]
        def __torch_function__(
            self, function: Any, _: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            kwargs = kwargs or {}
            if getattr(function, "__name__", "") != "__get__":  # such as `.shape`
                given = any(tensor.is_cuda for tensor in tensors_in((args, kwargs)))
                if given or "cuda" in str(kwargs.get("device")):
                    react()
            return function(*args, **kwargs)

    return Watch()
