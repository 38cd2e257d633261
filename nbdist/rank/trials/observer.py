"""The questions that a search asks a rank."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from nbdist.errors import NbdistError
from nbdist.protocol.records import MESSAGES, Error, Group
from nbdist.protocol.trials import CellTrial, Usage
from nbdist.rank.core.groups import LONG_TIMEOUT
from nbdist.rank.core.hooks import question
from nbdist.rank.core.observer import Observer
from nbdist.rank.introspect.cuda import current_gpu, gpus_in_use
from nbdist.rank.introspect.frames import describe_error
from nbdist.rank.memory import MemoryWatch
from nbdist.rank.memory.cuda import empty_cache, hold_to, room_on, share_of
from nbdist.rank.trials.allocations import Allocations
from nbdist.rank.trials.votes import AbortVote

if TYPE_CHECKING:
    from nbdist.rank.memory.training_state import Training
    from nbdist.rank.trials.preserving import Copies

_PHASES = {
    "/torch/autograd/": "backward",
    "/torch/nn/": "forward",
    "/torch/optim/": "the optimizer step",  # last, since it may call the model back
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
        watch = self.runtime.feature(MemoryWatch)
        profile = recorded.profile() if recorded else watch.profile
        all_of_the_gpu = room is not None and limit == room
        return Usage(memory.peak, limit, profile, all_of_the_gpu, watch.requested)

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
        from nbdist.rank.trials import wrappers
        from nbdist.rank.trials.preserving import Copies, preserved

        training = self._training()
        if obstacle := wrappers.obstacle(training):
            raise NbdistError(
                f"A trial could not be undone under {obstacle}; use %dist_bisect with one %."
            )
        wrappers.reset(training)
        copies, share = Copies(self.runtime.plan.world_size), shares[self.runtime.plan.rank]
        with self.runtime.feature(MemoryWatch).keeping_peak(), preserved(training, copies):
            try:
                with (
                    wrappers.same_buckets(training),
                    self._leaving_room(leave_room, share) as limit,
                    self._voting(key) as votes,
                ):
                    result = self._run(code, name, value, repeats, copies)
            finally:
                wrappers.reset(training)
                gc.collect()
        usage = result.usage
        if limit:
            usage = replace(usage, limit=limit, all_of_the_gpu=False)
        if votes is not None and votes.called_off:
            result = CellTrial(usage)
        return replace(result, usage=usage, not_restored=tuple(copies.not_restored))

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

    def _run(self, code: str, name: str, value: int, repeats: int, copies: "Copies") -> CellTrial:
        from nbdist.rank.trials.variables import variables_preserved

        cells = self.runtime.cells
        with (
            cells.as_cell() as namespace,
            variables_preserved(code, namespace, copies),
            _assignments_undone(namespace, name),
        ):
            self._start_measuring()
            try:
                exec(f"{name} = {value}", namespace)
                for _ in range(repeats):
                    cells.execute(code, namespace)
            except (Exception, SystemExit) as error:
                return self._failure(error)
            return CellTrial(self.trial_usage())

    def _failure(self, raised: BaseException) -> CellTrial:
        usage, error = self.trial_usage(), describe_error(raised)  # its frames hold the activations
        if error.type != "OutOfMemoryError" and "CUDA error: out of memory" not in error.message:
            return CellTrial(usage, error, stage=_phase(error))
        held = self.runtime.feature(MemoryWatch).holdings_at(raised)
        return CellTrial(usage, error, out_of_memory=True, stage=_phase(error), held=held)

    @contextmanager
    def _voting(self, key: str) -> Iterator[AbortVote | None]:
        dist, env = sys.modules.get("torch.distributed"), self.runtime.plan.env
        if dist is None or not dist.is_initialized():
            yield None
            return
        store = dist.TCPStore(env["MASTER_ADDR"], int(env["MASTER_PORT"]), timeout=LONG_TIMEOUT)
        votes = AbortVote(dist.PrefixStore(f"nbdist/trial/{key}", store))

        def admit(group: Group, op: str) -> None:
            if op not in MESSAGES:
                votes.meet(group.key, len(group.ranks))

        self.runtime.collectives.admit = admit
        try:
            yield votes
        finally:
            self.runtime.collectives.admit = None
            votes.leave(member.group.key for member in self.runtime.groups.by_name.values())


@contextmanager
def _assignments_undone(namespace: dict[str, Any], name: str) -> Iterator[None]:
    """Those to variables, and that to NAME if it is an attribute such as `args.batch_size`."""
    before = dict(namespace)
    owner, _, attribute = name.rpartition(".")
    holder = earlier = None
    if owner:
        holder = eval(owner, namespace)
        earlier = getattr(holder, attribute)
    try:
        yield
    finally:
        if owner and getattr(holder, attribute) is not earlier:
            setattr(holder, attribute, earlier)
        for added in namespace.keys() - before.keys():
            del namespace[added]
        namespace.update(before)


def _phase(error: Error) -> str | None:
    files = [frame.file for frame in error.frames]
    return next((phase for part, phase in _PHASES.items() if any(part in f for f in files)), None)
