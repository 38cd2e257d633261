"""What nbdist itself works with. Users get a `Cluster`, which describes the shared calls."""

import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import IO, Any, TypeVar

import msgspec

from nbdist.cluster.lock import StateLock
from nbdist.cluster.requests import Request
from nbdist.cluster.sessions.base import BaseSession, Listener
from nbdist.common.grouping import group_by_value
from nbdist.common.secrets import Secrets
from nbdist.common.wording import name_ranks, sentence
from nbdist.diagnose.live import verdict_so_far
from nbdist.errors import NbdistError, RankError
from nbdist.launching import LaunchSpec
from nbdist.launching.functions import dumps
from nbdist.protocol.breakpoints import Line, LineMode
from nbdist.protocol.records import Stack
from nbdist.protocol.values import unpack
from nbdist.protocol.verdict import Verdict
from nbdist.recording.writing import create_file
from nbdist.state import RunState

Answer = TypeVar("Answer")
Core = TypeVar("Core", bound="ClusterCore")

PEEK_DEADLINE = 15.0


class ClusterCore(ABC):
    """A `LiveCore` has started its ranks, and an `OpenedCore` comes from a recording."""

    _session: BaseSession

    def __enter__(self: Core) -> Core:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def spec(self) -> LaunchSpec:
        return self._session.spec

    @property
    def state(self) -> RunState:
        return self._session.state

    @property
    def lock(self) -> StateLock:
        """Hold it while reading `state` of ranks that may be running."""
        return self._session.lock

    @property
    def waiting(self) -> bool:
        """Whether a call on the kernel's main thread is waiting for the ranks."""
        return self._session.blocks_kernel

    def listen(self, listener: Listener) -> None:
        """Call `listener` with every change of the run, on another thread and under the lock."""
        self._session.listeners.append(listener)

    @property
    def secrets(self) -> Secrets:
        return self._session.masker.secrets

    def unlisten(self, listener: Listener) -> None:
        with self.lock:
            self._session.listeners.remove(listener)

    # What each kind does in its own way

    @property
    @abstractmethod
    def pause_id(self) -> int:
        """It changes whenever the ranks are moved."""

    @abstractmethod
    def step(self, stage: str | None = None, *, wait: bool = True) -> None: ...

    @abstractmethod
    def resume(self, *, wait: bool = True, until_step: int | None = None) -> None: ...

    @abstractmethod
    def next(self, mode: LineMode = "over", *, wait: bool = True) -> None: ...

    @abstractmethod
    def wait(self, timeout: float | None = None) -> bool: ...

    @abstractmethod
    def interrupt(self, *, wait: bool = True) -> None: ...

    @abstractmethod
    def restart(
        self,
        stage: str | None = None,
        *,
        wait: bool = True,
        cold: bool = False,
        env: Mapping[str, str] | None = None,
        spec: LaunchSpec | None = None,
    ) -> None:
        """With `spec`, these nodes carry another launch, if they can."""

    @abstractmethod
    def release(self) -> None:
        """End the ranks and wait until their memory is free. A restart is still warm."""

    @abstractmethod
    def stop(self) -> None:
        """A job that has failed ends as under its launcher: with SIGTERM, and time to handle it."""

    @abstractmethod
    def end(self, signal_number: int | None = None) -> None:
        """Without a signal, the ranks are killed as soon as none is in the middle of a write."""

    @abstractmethod
    def break_at(
        self, where: str, condition: str | None = None, ranks: Iterable[int] | None = None
    ) -> int: ...

    @abstractmethod
    def clear_breaks(self, number: int | None = None) -> None: ...

    @abstractmethod
    def locate(self, name: str, line: int) -> Line: ...

    @abstractmethod
    def peek(
        self, question: str, ranks: Iterable[int], timeout: float, **arguments: Any
    ) -> Request:
        """Ask without being noticed as a cell. Ranks that take longer are left out."""

    @abstractmethod
    def request(
        self,
        question: str,
        arguments: dict[str, Any],
        ranks: Iterable[int] | None,
        progress: Callable[[Request], None] | None = None,
    ) -> Request:
        """Put a question, and wait until it is answered or the ranks in it are stuck."""

    @abstractmethod
    def stacks(self) -> dict[int, list[Stack]]: ...

    @abstractmethod
    def write_recording(self, file: IO[bytes]) -> None:
        """The run so far. Raises OSError."""

    def make_way(self) -> None:
        """For another launch."""
        self.end()

    def disconnect(self) -> None:
        """The kernel turns to another run, so ranks that depend on it are ended."""
        self.end()

    @property
    def is_detached_and_paused(self) -> bool:
        """Whether it is a detached or held run that has trained, and may yet be continued."""
        return False

    def can_carry(self, spec: LaunchSpec) -> bool:
        """Whether nodes on other machines have joined that a restart as `spec` would keep."""
        return False

    # What follows from those

    def save(self, path: str | os.PathLike[str]) -> Path:
        file = create_file(path)
        try:
            with file:
                self.write_recording(file)
        except BaseException as error:
            Path(file.name).unlink()
            if isinstance(error, OSError):
                raise NbdistError(f"Cannot write {path} ({error.strerror}).") from None
            raise
        return Path(file.name)

    def ask_any(self, question: str, kind: type[Answer], **arguments: Any) -> Answer | None:
        """What one rank says, by choice a paused one. None if no rank can answer."""
        with self.lock:
            awake = [r for r in self.state.ranks if r.alive and not (r.silent or r.suspended)]
            first = sorted(awake, key=lambda rank: rank.busy)[:1]
        request = self.peek(question, [rank.rank for rank in first], PEEK_DEADLINE, **arguments)
        for reply in request.replies.values():
            if reply.error is not None:
                raise NbdistError(reply.error.message)
            if reply.answered:
                return msgspec.convert(reply.value, kind)
        return None

    def why(self) -> Verdict:
        with self.lock:
            return verdict_so_far(self.state)

    def execute(
        self,
        code: str,
        ranks: Iterable[int] | None = None,
        *,
        progress: Callable[[Request], None] | None = None,
        up: int = 0,
    ) -> Request:
        """Run statements in each rank's paused frame. What they print and raise is in `replies`."""
        return self.request("cell", {"code": code, "up": up}, ranks, progress)

    def eval(self, expression: str, ranks: Iterable[int] | None = None) -> list[Any]:
        values = self.ask("evaluate", Any, ranks, code=expression)
        return [unpack(value) for value in values.values()]

    def push(self, ranks: Iterable[int] | None = None, /, **variables: Any) -> None:
        self.ask("assign", type(None), ranks, pickled=dumps(variables, variables))

    def ask(
        self,
        question: str,
        kind: type[Answer],
        ranks: Iterable[int] | None = None,
        **arguments: Any,
    ) -> dict[int, Answer]:
        """Call a rank-side `question`. Raises `RankError` unless every rank answers it."""
        request = self.request(
            question, msgspec.to_builtins(arguments, builtin_types=[bytes]), ranks
        )
        if problem := self.problem_with(request):
            raise RankError(problem)
        if question == "evaluate":
            for caveat in request.caveats:
                warnings.warn(caveat, RuntimeWarning, stacklevel=4)  # the caller of Cluster.eval
        replies = sorted(request.replies.items())
        return {rank: msgspec.convert(reply.value, kind) for rank, reply in replies}

    def problem_with(self, request: Request) -> str | None:
        """In one line, why a request did not end well."""
        with self.lock:
            errors = {rank: f"{e.type}: {e.message}" for rank, e in request.errors.items()}
            silent = [rank for rank, reply in request.replies.items() if not reply.answered]
            if errors:
                return "; ".join(
                    f"{name_ranks(r)}: {text}" for text, r in group_by_value(errors).items()
                )
            if silent and self.state.status in ("hung", "failed"):
                return self.why().summary
            if not silent:
                return None
            return f"{sentence(name_ranks(silent))} did not answer."

    def first_notices(self, timeout: float | None = None) -> list[str] | None:
        """What the nodes said before they started the ranks. None if that takes longer."""

        def spawned(state: RunState) -> bool:
            if state.status != "starting":
                return True
            if state.job is not None and not state.ranks:
                return bool(state.notices)
            return all(rank.pid for rank in state.ranks)

        with self.lock:
            if self.wait_for(spawned, timeout) or self.state.stopped:
                return list(self.state.notices)
        return None

    def wait_for(
        self, condition: Callable[[RunState], object], timeout: float | None = None
    ) -> bool:
        """Wait until `condition(state)` holds. False after a timeout or a stop."""
        return self._session.wait(lambda: condition(self.state), timeout)
