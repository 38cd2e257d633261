"""The backends of a ProcessGroup, and the settings with which NCCL's are made."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

C10D = "torch.distributed.distributed_c10d"

_ERROR_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
_ABORT_AND_LIVE = "2"
_WATCHDOG_SPARES = {
    _ERROR_HANDLING: "0",  # or an error of NCCL's, such as a dead peer, ends the process
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",  # or a device-side assert does
    "TORCH_NCCL_ENABLE_MONITORING": "0",  # or the watchdog's own end does, minutes later
}


def harmless_watchdog() -> contextlib.AbstractContextManager[None]:
    """A group reads these as it is made, so the script and its children never see them."""
    variables = dict(_WATCHDOG_SPARES)
    if os.environ.get(_ERROR_HANDLING) == _ABORT_AND_LIVE:
        del variables[_ERROR_HANDLING]
    return with_variables(variables)


@contextlib.contextmanager
def with_variables(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def backends_of(group: Any) -> dict[str, Any]:
    """By name, without the wrapper that TORCH_DISTRIBUTED_DEBUG=DETAIL puts around each."""
    backends = map(group._get_backend, group._device_types)
    return {backend.name(): getattr(backend, "wrapped_pg", backend) for backend in backends}


def is_nccl(backend_name: str) -> bool:
    """torch's newer backends are called `nccl2` and `nccl-lazy`."""
    return backend_name.startswith("nccl")


def nccl_backends(group: Any) -> list[Any]:
    return [backend for name, backend in backends_of(group).items() if is_nccl(name)]


def has_failed(group: Any) -> bool:
    """Whether NCCL has reported an error to the watchdog. torch 2.6 does not say."""
    errors = [b.get_error() for b in nccl_backends(group) if hasattr(b, "get_error")]
    return any(error.name == "COMM_ERROR" for error in errors)
