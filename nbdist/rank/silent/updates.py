"""Fingerprints the weights around each of the first updates."""

import array
import functools
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from nbdist.protocol.silent import LOADED_STATE, Update
from nbdist.rank.silent.async_reader import AsyncReader
from nbdist.rank.silent.fingerprints import checksum
from nbdist.rank.silent.trained_parameters import Entry, OptimizerRecord, TrainedParameters

Checksums = list[int | None]  # in the order of `TrainedParameters.entries`


@dataclass
class _Step:
    after: Checksums
    facts: dict[str, Any] = field(default_factory=dict)  # the other fields of `Update`


class Updates:
    def __init__(self, parameters: TrainedParameters, readings: AsyncReader) -> None:
        self._parameters, self._readings = parameters, readings
        self._first: Checksums = []
        self._latest: Checksums = []
        self._by_optimizer: list[_Step] = []
        self._by_hand: list[_Step] = []
        self.in_lockstep = True  # the same step of each replica should leave the same weights
        self._edited = False  # the weights have changed since the last step
        self._facts: dict[str, Any] = {}
        self._gradients: list[tuple[int, int]] = []

    @property
    def by_hand(self) -> bool:
        return bool(self._by_hand) and not self._by_optimizer

    def read(self, then: Callable[[list[Entry]], object] = len) -> None:
        """Read the weights, and tell `then` of those that changed since the last reading."""
        tensors = (entry.tensor() for entry in self._parameters.entries)
        self._readings.take(list(map(checksum, tensors)), functools.partial(self._arrived, then))

    def read_afresh(self) -> None:
        """Whatever changed until now was no edit."""
        self.read(lambda _: setattr(self, "_edited", False))

    def forget(self) -> None:
        self._first, self._by_optimizer, self._by_hand = [], [], []

    def _arrived(self, then: Callable[[list[Entry]], object], now: Checksums) -> None:
        before, self._latest = self._latest, now
        self._first += now[len(self._first) :]
        for entry, value in zip(self._parameters.entries, now, strict=False):
            entry.unreadable = value is None
        triples = zip(self._parameters.entries, before, now, strict=False)
        changed = [entry for entry, old, new in triples if old != new and None not in (old, new)]
        for entry in changed:
            entry.moved = True
        self._edited |= bool(changed)
        then(changed)

    def look_for_update_by_hand(self, averaged: bool) -> None:
        comparable = self.in_lockstep

        def note(changed: list[Entry]) -> None:
            if changed and comparable:
                self._by_hand.append(_Step(self._latest, {"averaged": averaged}))

        self.read(note)

    def backward_ended(self) -> None:
        self._gradients = self._gradient_versions()

    def step_begins(self, optimizer: Any, held: OptimizerRecord, backwards: int) -> None:
        settings = _settings(optimizer, optimizer.param_groups)
        usual = held.settings or _settings(optimizer, [getattr(optimizer, "defaults", {})])
        loaded = held.settings is None and getattr(optimizer, "state", None)
        held.settings = settings
        facts = self._facts = {
            "backwards": backwards,
            "settings": f"{settings} {LOADED_STATE}" if loaded else settings,
            "retuned": settings != usual,
            "edited_gradients": self._gradients != self._gradient_versions(),
        }
        self.read(lambda _: facts.update(edited_weights=self._edited))

    def step_ended(self, averaged: bool) -> None:
        facts, comparable = self._facts, self.in_lockstep
        facts["averaged"] = averaged

        def note(_: list[Entry]) -> None:
            if comparable:
                self._by_optimizer.append(_Step(self._latest, facts))
            self._edited = False

        self.read(note)

    def _gradient_versions(self) -> list[tuple[int, int]]:
        gradients = (tensor.grad for _, tensor in self._parameters.alive())
        return [(id(gradient), gradient._version) for gradient in gradients if gradient is not None]

    def _places(self, entries: list[Entry]) -> list[int]:
        chosen = set(entries)
        return [place for place, entry in enumerate(self._parameters.entries) if entry in chosen]

    def start_of(self, entries: list[Entry]) -> int:
        return zlib.crc32(_packed(self._first, self._places(entries)))

    def of(self, entries: list[Entry]) -> tuple[Update, ...]:
        places = self._places(entries)
        steps = self._by_optimizer or self._by_hand
        return tuple(Update(_packed(step.after, places), **step.facts) for step in steps)


def _packed(checksums: Checksums, places: list[int]) -> bytes:
    values = (checksums[place] if place < len(checksums) else None for place in places)
    return array.array("q", (value or 0 for value in values)).tobytes()


def _settings(optimizer: Any, groups: list[dict[str, Any]]) -> str:
    """As in `SGD lr=0.1 momentum=0.9`. A rate that is a tensor is left out, to spare a sync."""
    described = dict.fromkeys(
        " ".join(
            f"{key}={str(value).replace(' ', '')}"
            for key, value in group.items()
            if isinstance(value, int | float | tuple) and key in getattr(optimizer, "defaults", ())
        )
        for group in groups
    )
    return " ".join([type(optimizer).__name__, *described])[:1000]
