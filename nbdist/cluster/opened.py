"""A run that is opened from its recording. If its ranks live, each call goes to where they are."""

import contextlib
import shutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import msgspec

from nbdist.cluster import breakpoints, planning
from nbdist.cluster.core import ClusterCore
from nbdist.cluster.requests import Request
from nbdist.cluster.sessions.opened import OpenedSession
from nbdist.common.paths import expanded
from nbdist.errors import NbdistError
from nbdist.launching import LaunchSpec
from nbdist.launching.functions import redefined
from nbdist.launching.spec import encode_spec
from nbdist.protocol.breakpoints import Line, LineMode
from nbdist.protocol.records import Stack
from nbdist.protocol.verdict import Verdict


class OpenedCore(ClusterCore):
    """The kernel's interrupt ends a wait but pauses no ranks, since a restart sends one too."""

    _session: OpenedSession

    def __init__(self, file: Path, *, drives: bool = True, function: Any = None) -> None:
        """`function` is the `call` of a launch from this kernel, which a restart looks up again."""
        self._session = OpenedSession(expanded(file).absolute(), drives=drives)
        self._function = function

    @property
    def file(self) -> Path:
        return self._session.file

    @property
    def connected(self) -> bool:
        return self._session.connected

    @property
    def is_whole(self) -> bool:
        return self._session.final is not None

    @property
    def unreachable(self) -> str | None:
        return self._session.unreachable

    @property
    def pause_id(self) -> int:
        return self._session.pause_id

    @property
    def is_detached_and_paused(self) -> bool:
        return self.state.status == "paused" and self.state.furthest_step > 0

    def make_way(self) -> None:
        """A run that another notebook drives is not ours to end."""
        with contextlib.suppress(NbdistError):
            self.end()
        self.disconnect()

    def disconnect(self) -> None:
        self._session.disconnect()

    def _call(self, name: str, /, **arguments: Any) -> Any:
        with self._session.blocking():
            return self._session.call(name, arguments)

    def why(self) -> Verdict:
        return self._session.final or super().why()

    def step(self, stage: str | None = None, *, wait: bool = True) -> None:
        self._call("step", stage=stage, wait=wait)

    def resume(self, *, wait: bool = True, until_step: int | None = None) -> None:
        planning.check_step(until_step)
        self._call("resume", wait=wait, until_step=until_step)

    def next(self, mode: LineMode = "over", *, wait: bool = True) -> None:
        self._call("next", mode=mode, wait=wait)

    def wait(self, timeout: float | None = None) -> bool:
        return not self.connected or bool(self._call("wait", timeout=timeout))

    def interrupt(self, *, wait: bool = True) -> None:
        self._call("interrupt", wait=wait)

    def restart(
        self,
        stage: str | None = None,
        *,
        wait: bool = True,
        cold: bool = False,
        env: Mapping[str, str] | None = None,
        spec: LaunchSpec | None = None,
    ) -> None:
        if spec is None and self._function is not None and self.connected:
            spec = redefined(replace(self.spec, call=self._function))
        sent = spec and encode_spec(spec)
        self._call("restart", stage=stage, wait=wait, cold=cold, env=dict(env or {}), spec=sent)

    def release(self) -> None:
        if self.connected:
            self._call("release")

    def stop(self) -> None:
        if self.connected:
            self._call("stop")
            self.disconnect()

    def end(self, signal_number: int | None = None) -> None:
        if self.connected:
            self._call("end", signal_number=signal_number)
            self.disconnect()

    def break_at(
        self, where: str, condition: str | None = None, ranks: Iterable[int] | None = None
    ) -> int:
        with self.lock:
            chosen = breakpoints.read_ranks(ranks, self.state)
        return int(self._call("break_at", where=where, condition=condition, ranks=chosen))

    def clear_breaks(self, number: int | None = None) -> None:
        self._call("clear_breaks", number=number)

    def locate(self, name: str, line: int) -> Line:
        return msgspec.convert(self._call("locate", name=name, line=line), Line)

    def peek(
        self, question: str, ranks: Iterable[int], timeout: float, **arguments: Any
    ) -> Request:
        if not self.connected:
            return Request(0, set())
        arguments |= {"question": question, "ranks": list(ranks), "timeout": timeout}
        return Request.received(self._session.call("peek", arguments))

    def request(
        self,
        question: str,
        arguments: dict[str, Any],
        ranks: Iterable[int] | None,
        progress: Callable[[Request], None] | None = None,
    ) -> Request:
        if ranks is not None and self.connected:
            with self.lock:
                ranks = planning.check_ranks(ranks, self.state, may_come=True)
        given = {"question": question, "arguments": arguments, "ranks": ranks}

        def show(sent: Any) -> None:
            if progress is not None:
                progress(Request.received(sent))

        with self._session.blocking():
            try:
                sent = self._session.call("request", given | {"progress": bool(progress)}, show)
            except KeyboardInterrupt:
                self._call("interrupt_cells")
                raise
        return Request.received(sent)

    def stacks(self) -> dict[int, list[Stack]]:
        if self.connected:
            return msgspec.convert(self._call("stacks"), dict[int, list[Stack]])
        with self.lock:
            return {rank.rank: list(rank.last_stacks) for rank in self.state.ranks}

    def write_recording(self, file: IO[bytes]) -> None:
        if self.connected:
            file.write(self._call("recording"))
            return
        with self.file.open("rb") as recording:
            shutil.copyfileobj(recording, file)
