"""Keeps the template that warm ranks are forked from."""

import ast
import contextlib
import os
import signal
import socket
from collections.abc import Sequence
from pathlib import Path

import msgspec

from nbdist.node.spawning import spawn
from nbdist.protocol import framing
from nbdist.protocol.commands import Fork, Forked, Interpreter, Preload
from nbdist.protocol.events import Imported
from nbdist.protocol.program import Program

PRELOAD_DEADLINE = 300.0


class CannotFork(Exception):
    """The message says why the ranks have to start cold."""


class ForkServerClient:
    def __init__(self) -> None:
        self.pid: int | None = None
        self._control: socket.socket | None = None
        self._interpreter: Interpreter | None = None
        self._wanted = Preload((), ())
        self._sent: Preload | None = None
        self._lasting_flaw: str | None = None

    def learn(self, imported: Imported, *, from_warm_rank: bool) -> None:
        known = self._wanted
        if not from_warm_rank and imported.roots != known.roots:
            self.discard()
            known, self._lasting_flaw = Preload((), ()), None
        modules = tuple(dict.fromkeys(known.modules + imported.modules))
        self._wanted = Preload(modules, max(known.roots, imported.roots, key=len))

    def guess(self, program: Program) -> None:
        """Before any run has shown what it imports, go by the script's own import statements."""
        if not self._wanted.modules:
            self._wanted = Preload((*_imports_of(program), "torch"), ())

    def prepare(self, interpreter: Interpreter) -> None:
        """Have the template import, in the background, whatever it lacks."""
        if interpreter != self._interpreter:
            self.discard()
            self._interpreter, self._lasting_flaw = interpreter, None
        if self._lasting_flaw or self._wanted == self._sent or not self._wanted.modules:
            return
        if self._control is None:
            self._control, theirs = socket.socketpair()
            self._control.settimeout(PRELOAD_DEADLINE)
            self._control.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**20)
            with theirs, Path(os.devnull).open("wb") as silence:
                self.pid = spawn(interpreter, "template", [theirs.fileno()], [silence.fileno()] * 2)
        known = set(self._sent.modules if self._sent else ())
        new = tuple(name for name in self._wanted.modules if name not in known)
        self._sent = self._wanted
        with contextlib.suppress(OSError):  # `fork` reports a template that has died
            self._send(Preload(new, self._wanted.roots))

    def fork(self, fds: Sequence[int], *, check: bool) -> int:
        if self._lasting_flaw or self._control is None:
            raise CannotFork(self._lasting_flaw or "nothing is known to preload")
        try:
            self._send(Fork(check), fds)
            reply = msgspec.msgpack.decode(framing.receive(self._control), type=Forked)
        except (OSError, EOFError):
            reply = Forked(None, "preloading the libraries failed")
        if reply.pid is None:
            self.discard()
            if reply.lasting:
                self._lasting_flaw = reply.refusal
            else:
                self._lasting_flaw = None
            raise CannotFork(reply.refusal)
        return reply.pid

    def _send(self, command: Preload | Fork, fds: Sequence[int] = ()) -> None:
        assert self._control is not None
        socket.send_fds(self._control, [b"."], fds)
        self._control.sendall(framing.frame(command))

    def discard(self) -> None:
        if self.pid is not None:
            os.kill(self.pid, signal.SIGKILL)
        if self._control is not None:
            self._control.close()
        self.pid = self._control = self._sent = None


def _imports_of(program: Program) -> list[str]:
    try:
        tree = ast.parse(Path(program.target).read_bytes())
    except (OSError, SyntaxError, ValueError):  # a module, no program, or the rank's to report
        return []
    names = []
    for statement in tree.body:
        if isinstance(statement, ast.Import):
            names += [alias.name for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
            names.append(statement.module)
    # An optimizer or DDP imports this when it is first built, which takes each rank seconds.
    trains = any(word in ast.dump(tree) for word in ("optim", "DistributedDataParallel"))
    if trains:
        return [*names, "torch._dynamo"]
    return names
