"""Reads what one would ask of a broken run, for its recording: all stacks, and the variables."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from nbdist.cluster.core import ClusterCore
from nbdist.cluster.planning import standing_ranks
from nbdist.protocol.run_events import Entry, FramesRead, Judged
from nbdist.protocol.source import FrameKey, FrameVariables, RankStack, Variable, keys_of

Answer = TypeVar("Answer")

MOST_RANKS = 64  # whose variables are read
MOST_FRAMES = 6  # of each
LONG_WAIT = 30.0  # seconds
DEADLINE = 10.0  # for all variables together


class FrameReader:
    def __init__(self, cluster: ClusterCore, keep: Callable[[int, FramesRead], None]) -> None:
        self._cluster, self._keep = cluster, keep
        self._reading = threading.Lock()
        self._read_at: object = None
        self._trouble: Callable[[], None] | None = None

    def hear(self, entry: Entry) -> None:
        """Reads at once, since a scheduler kills the ranks with no warning."""
        if not isinstance(entry.event, Judged):
            return
        trouble = None
        if self._cluster.state.status in ("failed", "hung"):
            trouble = self._read_broken
        elif any(wait.seconds > LONG_WAIT for wait in entry.event.waits):
            trouble = self._read_stacks
        if trouble not in (None, self._trouble):
            threading.Thread(target=trouble, name="nbdist-frames", daemon=True).start()
        self._trouble = trouble

    def _read_broken(self) -> None:
        self._cluster.wait(DEADLINE)
        self.read()

    def _read_stacks(self) -> None:
        """The run may be healthy, so its tensors are left alone."""
        self.read(variables_of=0)

    def read(self, variables_of: int = MOST_RANKS) -> None:
        cluster = self._cluster
        with self._reading:
            with cluster.lock:
                state = cluster.state
                moment = None  # only a broken run stays as it is
                if state.status in ("failed", "hung"):
                    progress = [(rank.phase_since, rank.step) for rank in state.ranks]
                    moment = id(state), variables_of, progress
                begun = any(rank.phase not in ("absent", "starting") for rank in state.ranks)
                if state.stopped or not begun or (moment and moment == self._read_at):
                    return
                self._read_at, standing = moment, standing_ranks(state)[:variables_of]
            stacks, variables = cluster.stacks(), self._variables(standing)
            with cluster.lock:
                if cluster.state is state:
                    for rank, own in stacks.items():
                        # One that has died since, as at its timeout, keeps what was read then.
                        if state.ranks[rank].alive or not state.ranks[rank].frames_read:
                            self._keep(rank, FramesRead(tuple(own), tuple(variables[rank])))

    def _variables(self, ranks: list[int]) -> dict[int, list[FrameVariables]]:
        give_up = time.monotonic() + DEADLINE
        frames = {}
        for rank, stack in self._ask("stack", RankStack, ranks, give_up).items():
            pairs = zip(keys_of(stack.frames), stack.frames, strict=True)
            own = [(key, frame) for key, frame in pairs if frame.user]
            frames[rank] = dict(own[::-1][:MOST_FRAMES])
        found: dict[FrameKey, dict[int, tuple[Variable, ...]]] = {}
        for key in dict.fromkeys(key for own in frames.values() for key in own):
            inside = [rank for rank, own in frames.items() if key in own]
            frame = msgspec.to_builtins(key)
            found[key] = self._ask("variables", tuple[Variable, ...], inside, give_up, frame=frame)
        variables = defaultdict(list)
        for rank, by_key in frames.items():
            for key, place in by_key.items():
                if rank in found[key]:
                    variables[rank].append(FrameVariables(place, key, found[key][rank]))
        return variables

    def _ask(
        self, question: str, kind: type[Answer], ranks: list[int], give_up: float, **arguments: Any
    ) -> dict[int, Answer]:
        if (seconds := give_up - time.monotonic()) <= 0:
            return {}
        request = self._cluster.peek(question, ranks, seconds, **arguments)
        with self._cluster.lock:
            values = {rank: reply.value for rank, reply in request.replies.items()}
        return {r: msgspec.convert(values[r], kind) for r in ranks if values.get(r) is not None}
