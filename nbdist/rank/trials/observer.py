"""The questions that a search asks a rank."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from nbdist.errors import NbdistError
from nbdist.protocol.records import Error, Group
from nbdist.protocol.trials import CellTrial, ModelFootprint, Usage
from nbdist.rank.core.groups import LONG_TIMEOUT
from nbdist.rank.core.hooks import question
from nbdist.rank.core.observer import Observer
from nbdist.rank.introspect.cuda import current_gpu
from nbdist.rank.introspect.frames import describe_error
from nbdist.rank.memory import MemoryWatch
from nbdist.rank.memory.cuda import empty_cache, gpus_in_use, hold_to, room_on, share_of
from nbdist.rank.trials.allocations import Allocations
from nbdist.rank.trials.votes import AbortVote

if TYPE_CHECKING:
    from nbdist.rank.memory.training_state import Training

_PHASES = {
    "/torch/optim/": "the optimizer step",
    "/torch/autograd/": "backward",
    "/torch/nn/": "forward",
}


class TrialObserver(Observer):
    def start(self) -> None:
        self._canary: list[None] = []
        self._allocations: Allocations | None = None

    def stage_began(self, stage: str) -> None:
        if stage == "first_forward" and self.runtime.plan.watch.sandboxed:
            self._record_allocations()

    def _record_allocations(self) -> None:
        if current_gpu() in gpus_in_use() and not self.runtime.plan.watch.track_memory:
            self._allocations = Allocations()

    @question
    def trial_usage(self) -> Usage:
        memory, room = self.runtime.memory(), self._room_on_gpu()
        limit = min((limit for limit in (memory.limit, room) if limit is not None), default=None)
        recorded, self._allocations = self._allocations, None
        if recorded:
            profile = recorded.profile()
        else:
            profile = self.runtime.feature(MemoryWatch).profile
        return Usage(memory.peak, limit, profile, room is not None and limit == room)

    def _room_on_gpu(self) -> int | None:
        gpu = current_gpu()
        if gpu is None or gpu not in gpus_in_use():
            return None
        return room_on(gpu)

    @question
    def try_cell(
        self,
        code: str,
        name: str,
        value: int,
        repeats: int,
        key: str,
        leave_room: bool,
        shares: list[int | None],
    ) -> CellTrial:
        """Every rank runs this at once. Afterwards it is as if none had."""
        from nbdist.rank.memory.training_state import preserved
        from nbdist.rank.trials import wrappers

        training = self._training()
        if obstacle := wrappers.obstacle(training):
            raise NbdistError(
                f"A trial could not be undone under {obstacle}; use %dist_bisect with one %."
            )
        wrappers.reset(training)
        with preserved(training, self.runtime.plan.world_size):
            try:
                self._start_measuring()
                share = shares[self.runtime.plan.rank]
                with (
                    wrappers.same_buckets(training),
                    self._leaving_room(leave_room, share) as limit,
                    self._voting(key) as votes,
                ):
                    error = self._run(code, name, value, repeats)
                usage = self.trial_usage()
                if limit:
                    usage = replace(usage, limit=limit, all_of_the_gpu=False)
            finally:
                wrappers.reset(training)
                gc.collect()
        if error is None or (votes is not None and votes.called_off):
            return CellTrial(usage)
        ran_out = error.type == "OutOfMemoryError" or "CUDA error: out of memory" in error.message
        return CellTrial(usage, error, ran_out, _phase(error))

    @question
    def trial_build(self) -> ModelFootprint:
        from nbdist.rank.memory.footprint import footprint_of

        return footprint_of(self._training())

    def _training(self) -> "Training":
        from nbdist.rank.memory.training_state import Training

        if not any(item is self._canary for item in gc.get_objects()):
            gc.unfreeze()  # the script called gc.freeze(), which hides its model
        return Training()

    def _start_measuring(self) -> None:
        empty_cache()  # or the last trial's blocks would decide this one
        self.runtime.feature(MemoryWatch).reset_peak()
        self._record_allocations()

    @contextmanager
    def _leaving_room(self, for_others: bool, share: int | None) -> Iterator[int | None]:
        """Yields the limit for one trial, if others use the GPU and the rank's own is too high.

        `share` is the rank's part of a GPU that it shares with other ranks.
        """
        own, limit = self.runtime.feature(MemoryWatch).limit, share
        gpu = next(iter(gpus_in_use()), None)
        if gpu is not None and limit is None and for_others:
            limit = share_of(gpu)
        if gpu is None or limit is None or (own is not None and own <= limit):
            yield None
            return
        hold_to(limit, gpu)
        try:
            yield limit
        finally:
            hold_to(own, gpu)

    def _run(self, code: str, name: str, value: int, repeats: int) -> Error | None:
        cells = self.runtime.cells
        try:
            with cells.as_cell() as namespace, _assigned(namespace, name, value):
                for _ in range(repeats):
                    cells.execute(code, namespace)
        except (Exception, SystemExit) as error:
            return describe_error(error)  # as text: its frames hold the activations
        return None

    @contextmanager
    def _voting(self, key: str) -> Iterator[AbortVote | None]:
        dist, env = sys.modules.get("torch.distributed"), self.runtime.plan.env
        if dist is None or not dist.is_initialized():
            yield None
            return
        store = dist.TCPStore(env["MASTER_ADDR"], int(env["MASTER_PORT"]), timeout=LONG_TIMEOUT)
        votes = AbortVote(dist.PrefixStore(f"nbdist/trial/{key}", store))

        def admit(group: Group, op: str) -> None:
            if op not in ("send", "recv"):
                votes.meet(group.key, len(group.ranks))

        self.runtime.collectives.admit = admit
        try:
            yield votes
        finally:
            self.runtime.collectives.admit = None
            votes.leave(member.group.key for member in self.runtime.groups.by_name.values())


@contextmanager
def _assigned(namespace: dict[str, Any], name: str, value: int) -> Iterator[None]:
    """Set a variable, or an attribute such as `args.batch_size`, and undo all assignments."""
    before = dict(namespace)
    owner, _, attribute = name.rpartition(".")
    holder = earlier = None
    if owner:
        holder = eval(owner, namespace)
        earlier = getattr(holder, attribute)
    try:
        exec(f"{name} = {value}", namespace)
        yield
    finally:
        if owner:
            setattr(holder, attribute, earlier)
        for added in namespace.keys() - before.keys():
            del namespace[added]
        namespace.update(before)


def _phase(error: Error) -> str | None:
    files = [frame.file for frame in error.frames]
    return next((phase for part, phase in _PHASES.items() if any(part in f for f in files)), None)
