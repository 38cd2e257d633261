"""The process that warm ranks are forked from: libraries imported, and no script run."""

import contextlib
import gc
import importlib
import importlib.util
import os
import socket
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import msgspec

from nbdist.protocol import framing
from nbdist.protocol.commands import Fork, Forked, Preload, TemplateCommand
from nbdist.protocol.user_code import is_users
from nbdist.rank.core.patching import wrap

_PER_RANK_VARIABLES = frozenset({"RANK", "LOCAL_RANK"})
# These read the rank at import only to prefix their log lines, or read it again when it matters.
_INDIFFERENT_TO_RANK = ("torch", "transformers")


class ForkServer:
    def __init__(self, control: socket.socket) -> None:
        self._control = control
        self._stamps: dict[str, tuple[int, int] | None] = {}
        self._flaw: str | None = None
        self.roots: tuple[str, ...] = ()

    def serve(self) -> list[int]:
        """Returns only in a forked rank, with the descriptors that the node sent for it."""
        while True:
            try:
                _, fds, _, _ = socket.recv_fds(self._control, 1, 4)
                command = framing.decode(framing.receive(self._control), TemplateCommand)
            except (EOFError, OSError):
                os._exit(0)
            if isinstance(command, Preload):
                self._preload(command)
                continue
            assert isinstance(command, Fork)
            flaw = self._flaw or (self._staleness() if command.check else None)
            pid = None if flaw else _fork_orphan()
            if pid == 0:
                self._control.close()
                _reseed()
                return fds
            for fd in fds:
                os.close(fd)
            self._control.sendall(framing.frame(Forked(pid, flaw, bool(self._flaw))))

    def _preload(self, command: Preload) -> None:
        self.roots = command.roots
        with self._watching_environment():
            for name in command.modules:
                if name not in sys.modules and _installed(name.partition(".")[0]):
                    with contextlib.suppress(Exception, SystemExit):  # the rank will meet it too
                        importlib.import_module(name)
            _build_tables()
        self._flaw = self._flaw or _unfit_to_fork()
        files = (vars(module).get("__file__") for module in _modules())
        folders = [entry for entry in sys.path if entry.endswith("-packages")]
        for path in (*folders, *files):
            if isinstance(path, str) and path not in self._stamps:
                self._stamps[path] = _stamp(path)
        gc.freeze()  # or each rank's first collection would copy every page

    @contextlib.contextmanager
    def _watching_environment(self) -> Iterator[None]:
        def read(original: Any, environ: Any, name: Any) -> Any:
            if name in _PER_RANK_VARIABLES:
                reader = _reading_package()
                if reader is not None and reader not in _INDIFFERENT_TO_RANK:
                    self._flaw = self._flaw or f"{reader} reads {name} when it is imported"
            return original(environ, name)

        unwrap = wrap(os, "_Environ.__getitem__", read)
        try:
            yield
        finally:
            unwrap()

    def _staleness(self) -> str | None:
        for path, stamp in self._stamps.items():
            if _stamp(path) != stamp:
                if path.endswith("-packages"):
                    return "a package was installed, upgraded or removed"
                return f"{path.rpartition('-packages/')[2]} has changed"
        return None


def _build_tables() -> None:
    """transformers 5 compiles a thousand constant patterns when it meets its first model."""
    with contextlib.suppress(Exception):  # then each rank does so, as a cold one would
        sys.modules["transformers.conversion_mapping"].get_checkpoint_conversion_mapping("")


def _modules() -> list[Any]:
    return [module for module in list(sys.modules.values()) if hasattr(module, "__dict__")]


def _installed(root: str) -> bool:
    try:
        spec = importlib.util.find_spec(root)
    except (ImportError, ValueError):
        return False
    return bool(spec and spec.origin and not (spec.has_location and is_users(spec.origin)))


def _reading_package() -> str | None:
    frame: Any = sys._getframe()
    while frame is not None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package != "nbdist" and package not in sys.stdlib_module_names:
            return package
        frame = frame.f_back
    return None


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)  # noqa: PTH116 (thousands of these are in every restart)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


def _unfit_to_fork() -> str | None:
    threads = [thread for thread in threading.enumerate() if thread is not threading.main_thread()]
    if threads:
        return f"a library starts a thread ({threads[0].name}) when it is imported"
    cuda = sys.modules.get("torch.cuda")
    if cuda is not None:
        # Only a child can tell: even `is_available()` spoils a fork, and leaves no other sign.
        if (pid := os.fork()) == 0:
            os._exit(int(cuda._is_in_bad_fork()))
        if os.waitpid(pid, 0)[1]:
            return "a library touches CUDA when it is imported"
    return None


def _fork_orphan() -> int:
    """Fork twice, so that the node adopts the rank and learns how it ends."""
    reading, writing = os.pipe()
    if (middle := os.fork()) == 0:
        os.close(reading)
        middle = os.getpid()
        if (pid := os.fork()) != 0:
            os.write(writing, msgspec.msgpack.encode(pid))
            os._exit(0)
        os.close(writing)
        os.setsid()
        while os.getppid() == middle:
            time.sleep(0.0005)
        return 0
    os.close(writing)
    with os.fdopen(reading, "rb") as pipe:
        os.waitpid(middle, 0)
        return msgspec.msgpack.decode(pipe.read(), type=int)


def _reseed() -> None:
    """Unseeded, fresh interpreters draw different numbers. `random` sees to this by itself."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
