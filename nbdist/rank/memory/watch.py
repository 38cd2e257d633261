"""Plugs the limit and the counter into a rank, and answers for its memory."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from nbdist.protocol.events import Notice
from nbdist.protocol.evidence import error_key
from nbdist.protocol.memory import Breakdown, OutOfMemory, RankReport
from nbdist.protocol.records import Collective, RankMemory
from nbdist.rank.core.hooks import StageObjects, question
from nbdist.rank.core.observer import Observer
from nbdist.rank.introspect.cuda import gpus_in_use
from nbdist.rank.introspect.frames import describe_error
from nbdist.rank.introspect.zero import is_deepspeed_optimizer
from nbdist.rank.memory.cuda import (
    DeviceSetup,
    cublas_workspace,
    dump_snapshot,
    read_allocator,
    refusing_gpus,
    reset_peaks,
    statistics,
)
from nbdist.rank.memory.growth import GrowthWatch, Reading

if TYPE_CHECKING:
    from nbdist.rank.memory.counter import Counter
    from nbdist.rank.memory.snapshot import MemorySnapshot

FEATURE = "Counting tensor bytes"
KEPT_STAGES = 24
BUCKETS_SETTLED = 3  # optimizer steps

_EAGER = "While tensor bytes are counted, torch.compile is off and the model runs eagerly."


class MemoryWatch(Observer):
    """Whatever imports torch is imported late here: the script has to be the first."""

    def install(self) -> None:
        self._counter: Counter | None = None
        self._device_setup: DeviceSetup | None = None
        self._stages: list[Breakdown] = []
        self._growth = GrowthWatch()
        self._gpus: list[int] = []
        self._earlier_peak = 0  # on the GPU, from before a trial reset torch's own
        self._requested_before = 0
        self._begun: set[str] = set()  # stages
        self._buckets: set[tuple[int, int]] = set()  # DDP's, by address and size

    def start(self) -> None:
        watch, on_cpu = self.runtime.plan.watch, self.runtime.plan.device == "cpu"
        limited = watch.memory_limit is not None
        if not on_cpu and (limited or watch.track_memory or watch.leave_room):
            self._device_setup = DeviceSetup(self.runtime)
        if watch.track_memory or (on_cpu and limited):
            self.runtime.imports.when_imported("torch", self._count, FEATURE)
            self.runtime.patch("torch", "compile", self._compile, FEATURE)

    def _count(self, _: ModuleType) -> None:
        from nbdist.rank.memory.counter import Counter

        self._counter = Counter(self.runtime)
        self._counter.begin()

    def _compile(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Compiled code allocates unseen, and `fullgraph` would raise under the counter."""
        self.runtime.emit(Notice(_EAGER))
        compiled = call(*args, **kwargs)
        sys.modules["torch"].compiler.set_stance("force_eager")
        return compiled

    def stage_began(self, stage: str) -> None:
        self._begun.add(stage)
        if self._device_setup is not None:
            self._device_setup.catch_up()

    def stage_ended(self, stage: str, objects: StageObjects) -> None:
        self.stage_began(stage)
        if self._counter is not None and len(self._stages) < KEPT_STAGES:
            now = self._snapshot().now(stage, self._on_gpu().allocated)
            self._stages.append(Breakdown(stage, now.parts))

    def stage_amended(self, stage: str) -> None:
        if len(self._stages) == len(self.runtime.stages.completed):
            self._stages.pop()
        self.stage_ended(stage, self.runtime.stages.objects)

    def before_collective(self, call: Collective, tensors: list[Any]) -> None:
        """DDP shows its buckets only here. It rebuilds them once, within its first steps."""
        stages = self.runtime.stages
        if stages.step < BUCKETS_SETTLED and stages.in_backward and call.op == "all_reduce":
            dense = (tensor for tensor in tensors if not tensor.is_sparse)
            self._buckets.update((tensor.data_ptr(), tensor.nbytes) for tensor in dense)

    def before_step(self, optimizer: Any) -> None:
        if self._counter is not None and is_deepspeed_optimizer(optimizer):
            self._counter.label_zero(optimizer)

    def after_step(self, optimizer: Any) -> None:
        step = self.runtime.stages.step
        if self._counter is not None:
            self._counter.settle()
            ledger = self._counter.ledger
            self._growth.after_step(Reading(len(ledger), ledger.live, step), ledger)
            return
        if step == 1:
            self._gpus = gpus_in_use()
        for gpu in self._gpus[:1]:
            count, held = (statistics(gpu, k)["current"] for k in ("allocation", "allocated_bytes"))
            self._growth.after_step(Reading(count, held, step), None)

    def failed(self, error: BaseException) -> None:
        if note := self.holdings_at(error):
            self.runtime.emit(note)

    def holdings_at(self, error: BaseException) -> OutOfMemory | None:
        """None unless memory ran out."""
        described = cause = describe_error(error)
        while "out of memory" not in cause.message and "ALLOC_FAILED" not in cause.message:
            if cause.cause is None or "torch" not in sys.modules:
                return None
            cause = cause.cause
        from nbdist.rank.memory.footprint import footprint_of

        snapshot, position = self._snapshot(), self.runtime.stages.position(error)
        refusal = self._counter and self._counter.refusal
        if refusal and cause.message.startswith(refusal.message):
            held = snapshot.of(position, refusal.blocks, None)
        else:
            held = snapshot.now(position, self._on_gpu().allocated)
        about, build = error_key(described.type, described.message), footprint_of(snapshot.training)
        held = replace(held, holdings=())
        growth, gpus = self._growth.growth, self._refusing_gpus(error)
        return OutOfMemory(held, build, growth, read_allocator(), gpus, about=about)

    def _refusing_gpus(self, error: BaseException) -> tuple[str, ...]:
        if self.runtime.plan.device != "cuda":
            return ()
        try:
            return refusing_gpus(error, int(self.runtime.plan.env.get("LOCAL_RANK", 0)))
        except RuntimeError:  # CUDA cannot start at all
            return ()

    def amend_memory(self, memory: RankMemory) -> RankMemory:
        watch = self.runtime.plan.watch
        memory = replace(memory, limit=self.limit)
        if self.runtime.plan.device == "cuda":
            return self._with_earlier_peak(memory)
        if self._counter is None:
            to_count = watch.track_memory or watch.memory_limit is not None
            if to_count and "torch" not in sys.modules:
                return replace(memory, allocated=0)
            return memory
        ledger = self._counter.ledger
        with ledger.lock:
            ledger.sweep()
            return replace(memory, allocated=ledger.live, peak=ledger.peak)

    @property
    def limit(self) -> int | None:
        if self._device_setup:
            return self._device_setup.limit
        return self.runtime.plan.watch.memory_limit

    @property
    def profile(self) -> tuple[int, ...]:
        """Live bytes after each operator of the training steps. Empty unless they are counted."""
        if not self._counter:
            return ()
        return tuple(self._counter.ledger.profile)

    @property
    def requested(self) -> int | None:
        """All bytes that were allocated, freed since or not. No rounding or timing changes it."""
        if self.runtime.plan.device == "cuda":
            total = sum(statistics(gpu, "requested_bytes")["allocated"] for gpu in gpus_in_use())
            return (total - self._requested_before) or None  # cudaMallocAsync does not count it
        if self._counter is None:
            return None
        return self._counter.ledger.requested

    def reset_peak(self) -> None:
        """Measure the peak, the profile and the requests from here on."""
        self._reset_gpu_peak(0)
        self._requested_before += self.requested or 0
        if self._counter is not None:
            self._counter.settle()
            with self._counter.ledger.lock:
                self._counter.ledger.reset_peak(self.runtime.stages.position())

    @contextmanager
    def keeping_peak(self) -> Iterator[None]:
        """Around a trial: afterwards the peak is the run's own again."""
        with ExitStack() as undo:
            undo.callback(self._reset_gpu_peak, self._on_gpu().peak or 0)
            if self._counter is not None:
                undo.enter_context(self._counter.ledger.keeping_peak())
            yield

    def _reset_gpu_peak(self, earlier: int) -> None:
        self._earlier_peak = earlier
        reset_peaks()

    def _with_earlier_peak(self, memory: RankMemory) -> RankMemory:
        if memory.peak is None:
            return memory
        return replace(memory, peak=max(memory.peak, self._earlier_peak))

    @question
    def memory_report(self) -> RankReport:
        stages, limit = self.runtime.stages, self.limit
        place = self.runtime.pauses.place
        position = stages.position(place.error if place else None)
        if "torch.optim.optimizer" not in sys.modules:  # the script has yet to import torch
            watch = self.runtime.plan.watch
            return RankReport(Breakdown(position, {}), watch.track_memory or bool(limit), limit)
        snapshot, on_gpu = self._snapshot(), self._on_gpu()
        peak = None
        if self._counter:
            peak = snapshot.at_peak(on_gpu.peak)
        return RankReport(
            snapshot.now(position, on_gpu.allocated),
            tracked=peak is not None,
            limit=limit,
            peak_bytes=peak.total if peak else on_gpu.peak,
            peak=peak,
            stages=tuple(self._stages),
            growth=self._growth.growth,
            allocator=read_allocator(),
        )

    @question
    def memory_snapshot(self) -> bytes:
        return dump_snapshot()

    def _snapshot(self) -> "MemorySnapshot":
        from nbdist.rank.memory.snapshot import MemorySnapshot

        return MemorySnapshot(
            self.runtime.plan.device, self._counter, self._buckets, self._overhead()
        )

    def _overhead(self) -> int:
        """Bytes that the allocator counts and that are no tensor's. Backward has its own thread."""
        allocator, begun = read_allocator(), self._begun
        if allocator is None:
            return 0
        threads = bool(begun & {"generate", "first_forward"}) + ("first_backward" in begun)
        return allocator.rounding + threads * cublas_workspace()

    def _on_gpu(self) -> RankMemory:
        if self.runtime.plan.device == "cuda":
            return self._with_earlier_peak(self.runtime.device.memory())
        return RankMemory()
