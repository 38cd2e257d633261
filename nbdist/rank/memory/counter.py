"""Counts the bytes of live tensors, operator by operator, and on CPU holds them to a limit."""

import gc
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils._python_dispatch import TorchDispatchMode

from nbdist.common.units import size
from nbdist.protocol.memory import Part
from nbdist.rank.core.patching import wrap
from nbdist.rank.core.runtime import Runtime
from nbdist.rank.memory.gloo import PendingCollectives
from nbdist.rank.memory.labels import Labeller
from nbdist.rank.memory.live_storages import Block, LiveStorages
from nbdist.rank.memory.origins import Origin, origin_of
from nbdist.rank.memory.output_size import bytes_ahead
from nbdist.rank.memory.tensors import is_wrapper, plain_tensors, storage_of, tensors_in


class OomSnapshot(NamedTuple):
    """What was alive when memory ran out. Much of it is freed as the error travels up."""

    message: str
    blocks: list[Block]


class Counter(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, runtime: Runtime) -> None:
        super().__init__()
        self.ledger = LiveStorages()
        self.refusal: OomSnapshot | None = None  # the latest
        self._runtime = runtime
        self._device = runtime.plan.device
        if self._device == "cpu":
            self.limit = runtime.plan.watch.memory_limit
        else:
            self.limit = None
        self._thread = threading.get_ident()
        self._loans = PendingCollectives()
        self._labeller = Labeller(self.ledger, self._device)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operator would import dynamo; the runtime hides us from it

    def begin(self) -> None:
        """Count on this thread from now on."""
        self.__enter__()
        # FSDP frees and refills its gathered weights in place, which no dispatch mode sees.
        wrap(torch, "UntypedStorage.resize_", self._resize)
        # transformers reads weights on other threads, and then hands them to their modules.
        torch.nn.modules.module.register_module_parameter_registration_hook(self._adopt)
        register_optimizer_step_pre_hook(self._labeller.label_step)
        register_optimizer_step_post_hook(self._labeller.label_step)

    def label_zero(self, optimizer: Any) -> None:
        """Before a step, which frees the gradients."""
        self._labeller.label_zero(optimizer)

    def settle(self) -> None:
        """Bring the ledger up to date, on the script's thread."""
        if self._counting_here():
            self._loans.settle()
            self._runtime.status.await_beat()
        with self.ledger.lock:
            self.ledger.sweep()

    def _counting_here(self) -> bool:
        """The mode is inherited by forked workers, and by gloo's threads and autograd's."""
        ours = self._device == "cuda" or threading.get_ident() == self._thread
        return ours and self._runtime.connected

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._counting_here():
            return func(*args, **kwargs)
        if types and any(map(is_wrapper, types)):
            return NotImplemented  # it comes back as operations on the tensors inside
        name, inputs = func.name(), tensors_in(args)
        self._count(inputs)  # those from workers, NumPy or files
        if self.limit is not None:
            self._make_room(bytes_ahead(name, args, kwargs))
        try:
            result = func(*args, **kwargs)
        except torch.OutOfMemoryError as error:
            self._remember(error)
            raise
        if self._device == "cpu" and "c10d" in name:
            self._loans.note(name, result)
        try:
            self._count(tensors_in([result]), made_from=inputs)
        except torch.OutOfMemoryError:
            del result  # the traceback would keep it
            raise
        return result

    def _adopt(self, module: Any, name: str, parameter: Any) -> None:
        if parameter is not None and self._counting_here():
            self._count(list(plain_tensors(parameter)))
            self._labeller.label_weight(parameter, id(module), name)

    def _resize(self, call: Callable[..., Any], storage: Any, count: int) -> Any:
        with self.ledger.lock:
            block = None
            if self._counting_here():
                block = self.ledger.find(storage)
        if block is None:
            return call(storage, count)
        self._make_room(count - block.size)
        result = call(storage, count)
        with self.ledger.lock:
            self.ledger.enter(storage, Block(count, block.part))
            self.ledger.mark(self._runtime.stages.position(), profiled=count > block.size)
        return result

    def _count(self, tensors: list[Any], made_from: Sequence[Any] | None = None) -> None:
        try:
            news = self._changed(tensors)
            if news:
                self._enter(news, made_from)
        except torch.OutOfMemoryError:
            news.clear()
            tensors.clear()
            raise

    def _changed(self, tensors: list[Any]) -> dict[Any, tuple[int, Any]]:
        """The storages that are new or resized, each with its growth and a tensor on it."""
        news = {}
        with self.ledger.lock:
            for tensor in tensors:
                if (storage := storage_of(tensor, self._device)) is not None:
                    block = self.ledger.find(storage)
                    if growth := storage.nbytes() - (block.size if block else 0):
                        news[storage] = growth, tensor
        return news

    def _enter(self, news: dict[Any, tuple[int, Any]], made_from: Sequence[Any] | None) -> None:
        origin = origin_of(sys._getframe())
        if origin.importing:  # a warm rank would not have seen it
            return
        self._make_room(sum(growth for growth, _ in news.values()))
        part: Part = "other tensors"
        if made_from is not None:
            part = self._part(origin, made_from)
        with self.ledger.lock:
            for storage, (_, tensor) in news.items():
                block = Block.of(storage, tensor, part, origin.site, origin.module)
                self.ledger.enter(storage, block)
            # Preparing a batch takes more operators the larger it is, so it gets a single point.
            self.ledger.mark(self._runtime.stages.position(), profiled=part != "other tensors")

    def _part(self, origin: Origin, inputs: Sequence[Any]) -> Part:
        """A first guess. Parameters, gradients and optimizer state are labelled later."""
        if origin.part is not None:
            return origin.part
        if origin.module is not None:
            return "activations"
        if self._runtime.stages.in_backward:
            return "temporaries"
        in_graph = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
        if in_graph:
            return "activations"
        return "other tensors"

    def _make_room(self, wanted: int) -> None:
        if wanted <= 0:
            return
        self.settle()
        if self.limit is None or self.ledger.live + wanted <= self.limit:
            return
        gc.collect()  # when the collector last ran is a matter of chance, and must not decide
        self.settle()
        if self.ledger.live + wanted > self.limit:
            raise self._refusal(wanted, self.limit)

    def _refusal(self, wanted: int, limit: int) -> BaseException:
        error = torch.OutOfMemoryError(
            f"CPU out of memory. Tried to allocate {size(wanted)}. Live tensors hold "
            f"{size(self.ledger.live)}, and --memory-limit allows {size(limit)} of tensor bytes."
        )
        self._remember(error)
        return error

    def _remember(self, error: BaseException) -> None:
        with self.ledger.lock:
            self.refusal = OomSnapshot(str(error), self.ledger.now())
