"""Tells weights, gradients and optimizer state from other tensors, and names their modules."""

import gc
from collections.abc import Iterator, Set
from typing import Any

import torch

from nbdist.common.weight_names import RESERVED_PARTS
from nbdist.protocol.memory import Part
from nbdist.rank.introspect import zero
from nbdist.rank.memory.live_storages import Block, LiveStorages
from nbdist.rank.memory.tensors import plain_tensors, storage_of
from nbdist.rank.memory.training_state import Training

Paths = dict[int | None, tuple[str, ...]]  # by the module's id


def visible_tensors(device: str, buckets: Set[tuple[int, int]]) -> LiveStorages:
    """A ledger of what Python can see now. What only autograd or DDP holds is not in it.

    `buckets` has the addresses and sizes of DDP's buckets.
    """
    ledger = LiveStorages()
    for item in gc.get_objects():
        if issubclass(type(item), torch.Tensor):
            for tensor in plain_tensors(item):
                storage = storage_of(tensor, device)
                if storage is None:
                    continue
                if (block := ledger.find(storage)) is None:
                    ledger.enter(storage, block := Block.of(storage, tensor, "other tensors"))
                if (storage.data_ptr(), storage.nbytes()) in buckets:
                    block.part = "DDP and FSDP buffers"
                elif item.requires_grad and not isinstance(item, torch.nn.Parameter):
                    block.part = "activations and temporaries"
    return ledger


class Labeller:
    def __init__(self, ledger: LiveStorages, device: str) -> None:
        self._ledger, self._device = ledger, device

    def label_all(self, training: Training) -> None:
        for module in training.modules:
            for name, weight in list(vars(module).get("_parameters", {}).items()):
                if weight is not None:
                    self.label_weight(weight, id(module), name)
            for name, buffer in list(vars(module).get("_buffers", {}).items()):
                self._label(buffer, "other tensors", id(module), name)
        for optimizer in training.optimizers:
            self.label_step(optimizer)
        for optimizer in training.zero_optimizers:
            self.label_zero(optimizer)

    def label_zero(self, optimizer: Any) -> None:
        """DeepSpeed keeps each kind in flat tensors, which belong to no single module."""
        weights = [getattr(weight, "ds_tensor", weight) for weight in zero.parameters_of(optimizer)]
        kinds: list[tuple[list[Any], Part, str]] = [
            (zero.master_weights(optimizer), "optimizer state", "master weights"),
            (zero.state_tensors(optimizer), "optimizer state", "flat state"),
            (zero.buckets(optimizer), "DDP and FSDP buffers", "buckets"),
            (zero.gradients(optimizer), "gradients", "flat gradients"),
            (weights, "trainable parameters", "flat weights"),
        ]
        for tensors, part, name in kinds:
            for tensor in tensors:
                self._label(tensor, part, None, f"DeepSpeed's {name}")

    def label_step(self, optimizer: Any, *_: Any) -> None:
        """Gradients must be labelled around each step, for they are gone soon after."""
        for group in vars(optimizer).get("param_groups", ()):
            for weight in group["params"]:
                owner = next(self._blocks(weight), None)
                if owner:
                    module, name = (owner.module, owner.name)
                else:
                    module, name = (None, "")
                self.label_weight(weight, module, name)
                state = optimizer.state.get(weight)
                for tensor in state.values() if isinstance(state, dict) else [state]:
                    self._label(tensor, "optimizer state", module, name)

    def label_weight(self, weight: Any, module: int | None, name: str) -> None:
        part: Part = "trainable parameters" if weight.requires_grad else "frozen parameters"
        if (partition := getattr(weight, "ds_tensor", None)) is not None:
            self._label(weight, "DDP and FSDP buffers", module, name)  # ZeRO-3's gathered copy
            self._label(partition, part, module, name)
        elif not any(map(_is_gathered, self._blocks(weight))):
            self._label(weight, part, module, name)
        if weight.is_leaf:
            self._label(weight.grad, "gradients", module, name)

    def _label(self, tensor: Any, part: Part, module: int | None, name: str) -> None:
        for block in self._blocks(tensor):
            block.part, block.module, block.name = part, module, name

    def _blocks(self, value: Any) -> Iterator[Block]:
        for tensor in plain_tensors(value):
            storage = storage_of(tensor, self._device)
            if storage is None:
                continue
            with self._ledger.lock:
                block = self._ledger.find(storage)
            if block is not None:
                yield block


def _is_gathered(block: Block) -> bool:
    """While a module runs, FSDP lends it a whole copy of its weights."""
    return block.part == "DDP and FSDP buffers" and block.module is not None


def module_paths(training: Training) -> Paths:
    """Each path starts with the class of its model."""
    modules = [module for module in training.modules if "_modules" in vars(module)]
    children = {id(child) for module in modules for child in module._modules.values()}
    paths: Paths = {}
    for root in (module for module in modules if id(module) not in children):
        model = root
        if isinstance(root, torch.nn.parallel.DistributedDataParallel):
            model = root._modules.get("module", root)
        paths[id(root)] = title = (type(model).__name__,)
        for name, module in model.named_modules():
            steps = (step for step in name.split(".") if step and step not in RESERVED_PARTS)
            paths.setdefault(id(module), (*title, *steps))
    return paths
