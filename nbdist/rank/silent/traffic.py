"""Tells from a rank's collectives what joins it to its peers."""

import math
from typing import Any, Literal

from nbdist.protocol.records import Collective, Frame, Group
from nbdist.protocol.zero import ALL_RANK_CALLS, ZERO
from nbdist.rank.introspect.tensors import plain
from nbdist.rank.silent.trained_parameters import Entry, TrainedParameters

# "loss" lies between a forward and its backward, and "update" between that and the step's end.
Phase = Literal["between", "forward", "loss", "backward", "update"]

METRICS = 8  # no more elements than this are taken for numbers to be logged

_SHARDING = ("FSDP", ZERO, *ALL_RANK_CALLS)  # their gathers carry no activations
_BOOKKEEPING = ("DDP", "join()", "SyncBatchNorm")


class Traffic:
    def __init__(self, parameters: TrainedParameters) -> None:
        self.phase: Phase = "between"
        self.joined = False
        self.model_parallel = False  # activations pass between ranks, so weights may differ
        self.partners: set[int] = set()  # the ranks that work on the same batch
        self.gradient_group: Group | None = None
        self.averaged_over: Group | None = None  # since the latest backward began
        self.averaged_at: Frame | None = None  # by hand
        self.in_bulk = False  # some gradients went as copies, so which ones is not known
        self.averages_weights = False
        self.news = False  # more weights were exchanged since the last report
        self._parameters = parameters
        self._weights: dict[int, Entry] = {}
        self._gradients: dict[int, Entry] = {}
        self._shapes: set[tuple[int, ...]] = set()
        self._size = 0  # of all the trained parameters, in elements

    def locate_tensors(self) -> None:
        self._weights, self._gradients = {}, {}
        for entry, tensor in self._parameters.alive():
            self._weights[_address(tensor)] = entry
            self._gradients[_address(tensor.grad)] = entry
        self._weights.pop(0, None)
        self._gradients.pop(0, None)
        self._shapes = {entry.shape for entry in self._parameters.entries}
        self._size = sum(math.prod(entry.shape) for entry in self._parameters.entries)

    def see(self, call: Collective, group: Group, tensors: list[Any]) -> None:
        """Any collective of the first steps."""
        if call.origin in _SHARDING:
            self._exchange_gradients(group)
        elif call.origin in _BOOKKEEPING or self._shares_weights(call, tensors):
            return
        elif call.is_message:
            if self._substantial(call, tensors):
                self._pass_activations(group.ranks if call.peer is None else [call.peer])
        elif self.phase == "forward":
            if self._substantial(call, tensors):
                self._pass_activations(group.ranks)
        elif self.phase in ("backward", "update"):
            self._see_gradients(call, group, tensors)
        elif _address(tensors[0]) in self._gradients and call.reduces:  # too late to be of use
            self.averaged_at = self.averaged_at or call.where
            self._exchange_gradients(group)
        elif call.op != "broadcast" and self._like_activations(tensors[0]):
            self._pass_activations(())

    def _see_gradients(self, call: Collective, group: Group, tensors: list[Any]) -> None:
        if self.phase == "backward":
            self.in_bulk = True
        elif known := [e for t in tensors if (e := self._gradients.get(_address(t)))]:
            for entry in known:
                entry.reduced = True
        elif self._substantial(call, tensors):
            self.in_bulk = True
            if not any(entry.model for entry in self._parameters.entries):
                self.model_parallel |= self._like_activations(tensors[0])
        else:
            return
        if self.phase == "update":
            self.averaged_at = self.averaged_at or call.where
        self._exchange_gradients(group)

    def _exchange_gradients(self, group: Group) -> None:
        self.joined, self.gradient_group = True, self.gradient_group or group
        self.averaged_over = group

    def _pass_activations(self, partners: Any) -> None:
        self.joined = self.model_parallel = True
        self.partners.update(partners)

    def _like_activations(self, tensor: Any) -> bool:
        """Outside any module's forward. With no module at all, phases cannot be told apart."""
        if not tensor.is_floating_point() or tensor.numel() == 1:
            return False
        if self.phase == "loss":
            return bool(tensor.ndim > 1 or tensor.requires_grad)
        bare = not any(entry.model for entry in self._parameters.entries)
        return bare and tensor.ndim > 1 and tuple(tensor.shape) not in self._shapes

    def _substantial(self, call: Collective, tensors: list[Any]) -> bool:
        count = sum(tensor.numel() for tensor in tensors)
        if "object" in call.origin:  # even a pickled number takes many bytes
            return bool(count > max(512, self._size))
        # A toy model, flattened, is no longer than a list of metrics.
        return bool(count > METRICS or (count > 1 and (tensors[0].ndim > 1 or count == self._size)))

    def _shares_weights(self, call: Collective, tensors: list[Any]) -> bool:
        """A gather of the weights only looks at them, as a script that checks itself does."""
        known = [entry for t in tensors if (entry := self._weights.get(_address(t)))]
        if known and "gather" not in call.op:
            self.exchanged(known)
        return bool(known)

    def may_carry_weights(self, call: Collective, tensors: list[Any]) -> bool:
        """Whether to look if the weights change after this call, as under local SGD."""
        if call.origin in _BOOKKEEPING or call.origin in _SHARDING or not self._shapes:
            return False
        if _address(tensors[0]) in self._gradients and self.phase == "update":
            return False
        if self._shares_weights(call, tensors) and "gather" not in call.op:
            return False
        return self._substantial(call, tensors) or tuple(tensors[0].shape) in self._shapes

    def exchanged(self, entries: list[Entry]) -> None:
        for entry in entries:
            self.news |= not entry.exchanged
            self.joined = self.averages_weights = entry.exchanged = True


def _address(tensor: Any) -> int:
    elements = plain(tensor)
    if elements is None:
        return 0
    return int(elements.data_ptr())
