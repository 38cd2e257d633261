"""Watches the first steps of training, reports what it saw, and then gets out of the way."""

from collections.abc import Callable
from typing import Any

from nbdist.protocol.records import Collective, Group
from nbdist.protocol.silent import FirstSteps, Lines
from nbdist.rank.core.hooks import StageObjects
from nbdist.rank.core.observer import Observer
from nbdist.rank.introspect.cuda import capturing
from nbdist.rank.introspect.frames import users_line
from nbdist.rank.introspect.tensors import tensors_in, unobserved
from nbdist.rank.introspect.zero import parameters_of
from nbdist.rank.silent import sources
from nbdist.rank.silent.async_reader import AsyncReader
from nbdist.rank.silent.batches import BatchWatch
from nbdist.rank.silent.origins import Origins
from nbdist.rank.silent.tensor_refs import swap_tensors
from nbdist.rank.silent.traffic import Traffic
from nbdist.rank.silent.trained_parameters import (
    Entry,
    OptimizerRecord,
    TrainedParameters,
    leaves_of,
)
from nbdist.rank.silent.updates import Updates
from nbdist.rank.silent.wrappers import Wrappers, joined_otherwise

WINDOW = 10  # optimizer steps; also the backwards whose batches are compared
SHORTEST_WINDOW = 2
READINGS = 1000  # tensors times steps, for a longer window than that
AFTER_FIRST_STEP = 3  # more of those backwards, since all before may have been on a dummy batch
MAX_LOOKS = 32  # at the weights, around collectives that may be averaging them
MAX_UNSYNCED = 64

FEATURE = "Checking what the optimizer holds"


class FirstStepsWatch(Observer):
    def install(self) -> None:
        self._parameters, self._readings = TrainedParameters(), AsyncReader()
        self._origins = Origins(self.runtime)
        self._wrappers = Wrappers(self.runtime, self._parameters)
        self._traffic = Traffic(self._parameters)
        self._updates = Updates(self._parameters, self._readings)
        self._feeding = BatchWatch(self.runtime, self._parameters, self._traffic, self._readings)
        self._open = True
        self._backwards = self._backwards_at_step = self._steps = 0
        self._last_compared = WINDOW  # the number of a backward
        self._looks, self._looking = 0, False
        self._groups: dict[str, Group] = {}
        self._sent: FirstSteps | None = None
        self._due = False  # there may be something new to report
        self.runtime.patch(
            "torch.optim.optimizer", "Optimizer.add_param_group", self._hold, FEATURE
        )
        self.runtime.patch("torch.utils", "swap_tensors", swap_tensors, "Moving a sharded model")
        join = "torch.distributed.algorithms.join"
        self.runtime.patch(join, "Join.__exit__", self._leave_join, "Allowing for DDP's join()")

    @property
    def _watching(self) -> bool:
        return self._open and not capturing()

    @property
    def replicas_should_be_equal(self) -> bool:
        """After the first steps, and unless the ranks are known to go their own ways."""
        return not self._open and self._updates.in_lockstep and not self._traffic.averages_weights

    def replicated_tensors(self) -> tuple[str | None, set[int]]:
        """The key of the group that trains one model, and the ids of what its ranks share."""
        group = self._wrappers.ddp_group or self._traffic.gradient_group
        if group is None:
            return None, set()
        # What has moved without averaging was compared in full, and may be a rank's own.
        shared = (e for e in self._replicated() if not (e.moved and self._is_unsynced(e)))
        return group.key, {id(entry.tensor()) for entry in shared}

    def held_by_any_optimizer(self) -> set[int]:
        """The parameters' ids. An optimizer that has not stepped yet counts too."""
        optimizers = list(self._parameters.optimizers)
        return {id(p) for optimizer in optimizers for p in parameters_of(optimizer)}

    # Setting up

    def _hold(self, call: Callable[..., Any], /, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        result = call(optimizer, *args, **kwargs)
        if self.runtime.observing:
            self._held(optimizer)
            self._due |= not self._open
        return result

    def _held(self, optimizer: Any) -> OptimizerRecord:
        held = self._parameters.optimizers.get(optimizer)
        if held is None:
            earlier = frozenset(entry for entry in self._parameters.entries if entry.had_gradient)
            stages = len(self.runtime.stages.completed)
            held = OptimizerRecord(users_line(), stages, earlier, temporary=self._steps > 0)
            self._parameters.optimizers[optimizer] = held
        return held

    def stage_ended(self, stage: str, objects: StageObjects) -> None:
        if stage == "first_forward" and self._watching:
            self._feeding.leave()
            self._feeding.listen()
        elif stage == "distribute":
            self._wrapped(objects.model)

    def _wrapped(self, wrapper: Any) -> None:
        if self._backwards and not self._wrappers.kind:
            self._start_over()
        if not self._open:
            return
        with unobserved():
            self._wrappers.add(wrapper)
            self._updates.read_afresh()  # so that a rank which now edits its replica will show
        self._origins.watch_additions()

    def _start_over(self) -> None:
        """What each rank trained before the first wrapper was its own affair."""
        self._readings.drain()
        self._open, self._backwards, self._backwards_at_step, self._steps = True, 0, 0, 0
        self._updates.forget()
        self._feeding.feeds.clear()
        if self._sent is not None:
            self._report()

    # The steps

    def before_forward(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._origins.stop_watching_additions()
        if self._watching:
            self._feeding.enter(module, args, kwargs)

    def before_backward(self, tensors: Any) -> None:
        self._traffic.phase = "backward"
        self._traffic.averaged_over = None
        self._backwards += 1
        if self._looking or self._due or self._traffic.news or self._readings.behind:
            self._catch_up()
        if self._backwards > self._last_compared or not self._watching:
            return
        outputs = list(tensors_in(tensors))
        if self._backwards == 1:
            self._origins.note("backward")
            if self._feeding.forward_at is None and not self.runtime.wrappers:
                self._parameters.add_loose(leaves_of(outputs))
        with unobserved():
            self._feeding.backward_begins(outputs)

    def after_backward(self) -> None:
        self._traffic.phase = "update"
        if not self._watching:
            return
        if self._backwards <= WINDOW:
            self._survey()
        self._updates.backward_ended()
        if self._backwards < self._last_compared:
            self._feeding.listen()
        elif self._updates.by_hand:
            self._close()
        else:
            self._feeding.stop()

    def _survey(self) -> None:
        for wrapper in self.runtime.wrappers:
            self._parameters.add_model(wrapper)
        with unobserved():
            self._parameters.refresh()
            self._traffic.locate_tensors()
            if self._backwards == 1:
                self._updates.read()
            elif not self._steps:
                self._updates.look_for_update_by_hand(self._traffic.gradient_group is not None)

    def before_step(self, optimizer: Any) -> None:
        held = self._held(optimizer)
        if not held.stepped:
            held.had_gradients |= not self._open  # too late to be checked
            held.stepped = True
        if not self._watching:
            return
        if not self._steps:
            self._origins.note("step")
            self._origins.lines["optimizer"] = held.made_at
        with unobserved():
            self._parameters.refresh()
            self._parameters.note_step(optimizer, held)
            self._updates.step_begins(optimizer, held, self._backwards - self._backwards_at_step)

    def after_step(self, optimizer: Any) -> None:
        self._traffic.phase = "between"
        self._steps += 1
        if not self._watching:
            return
        averaged = self._traffic.averaged_over is not None
        self._held(optimizer).averaged |= averaged
        with unobserved():
            self._updates.step_ended(averaged)
        self._backwards_at_step = self._backwards
        if self._steps == 1:
            self._last_compared = max(WINDOW, self._backwards + AFTER_FIRST_STEP)
            self._feeding.listen()
        if self._steps >= self._window():
            self._close()
        if self.runtime.stages.pauses_after_step():
            self._readings.drain()
            self._report()

    def _window(self) -> int:
        """Reading every tensor takes time, and a sample of them is compared from then on."""
        return max(SHORTEST_WINDOW, min(WINDOW, READINGS // max(1, len(self._parameters.entries))))

    def _leave_join(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The ranks have taken different numbers of steps, and join() makes their weights equal."""
        self._updates.in_lockstep = False
        return call(*args, **kwargs)

    def before_collective(self, call: Collective, tensors: list[Any]) -> None:
        if not self._open and self._traffic.phase == "backward" and call.reduces:
            self._note_ddps_averaging(call)
        if not tensors or not (self._open or self._weights_may_travel()):
            return
        group = self._group(call.group)
        if group is None or len(group.ranks) < 2 or capturing():
            return
        with unobserved():
            if self._open:
                self._traffic.see(call, group, tensors)
            if self._weights_may_travel():
                self._look_for_averaging(call, tensors)

    def _note_ddps_averaging(self, call: Collective) -> None:
        """It may stop at any step, as under post-local SGD after its warm-up."""
        group = self._wrappers.ddp_group
        if group is not None and call.group == group.key:
            self._traffic.averaged_over = group

    def _weights_may_travel(self) -> bool:
        """Between steps, unless DDP keeps the replicas equal anyway."""
        traffic, ddp_group = self._traffic, self._wrappers.ddp_group
        between = traffic.phase == "between" or (traffic.phase == "update" and not self._steps)
        return between and (ddp_group is None or traffic.averaged_over != ddp_group)

    def _look_for_averaging(self, call: Collective, tensors: list[Any]) -> None:
        """This goes on after the first steps: local SGD may not average for hundreds."""
        carries = self._traffic.may_carry_weights(call, tensors)
        if carries and not self._looking and self._looks < MAX_LOOKS:
            self._looks, self._looking = self._looks + 1, True
            self._updates.read()

    def _group(self, key: str) -> Group | None:
        if key not in self._groups:
            self._groups = {m.group.key: m.group for m in self.runtime.groups.by_name.values()}
        return self._groups.get(key)

    # Reporting

    def _close(self) -> None:
        self._open, self._due = False, True
        self._feeding.stop()
        self._catch_up()

    def _catch_up(self) -> None:
        if capturing():
            return
        if self._looking:
            self._looking = False
            with unobserved():
                self._updates.read(self._traffic.exchanged)
        self._readings.poll()
        self._due |= self._traffic.news and not self._open
        if self._due and not self._readings.behind:
            self._report()

    def failed(self, error: BaseException) -> None:
        self._feeding.stop()
        self._origins.stop_watching_additions()

    def finished(self) -> None:
        self._feeding.stop()
        self._origins.stop_watching_additions()
        if not self._backwards:
            return
        self._catch_up()
        with unobserved():
            if self._steps:
                self._updates.read()
            elif self._open:
                self._updates.look_for_update_by_hand(self._traffic.gradient_group is not None)
        self._readings.drain()
        self._open = False
        self._report(ended=True)

    def _report(self, *, ended: bool = False) -> None:
        self._due = self._traffic.news = False
        self._parameters.note_optimizers()
        note = self._summary(ended)
        if note != self._sent:
            self._sent = note
            self.runtime.emit(note)

    def _summary(self, ended: bool) -> FirstSteps:
        traffic, wrappers, compared = self._traffic, self._wrappers, self._replicated()
        group = wrappers.ddp_group or traffic.gradient_group
        peers = set(group.ranks if group else ()) - {self.runtime.plan.rank}
        exchanged = traffic.averages_weights
        unsynced = list(filter(self._is_unsynced, compared))[:MAX_UNSYNCED]
        whole_run = ended and self._backwards > 1
        return FirstSteps(
            final=not self._open,
            replicas=group.key if group else "",
            wrapper=wrappers.kind,
            joined=traffic.joined or joined_otherwise(),
            tunes_inputs=self._parameters.trains_only_inputs(),
            shares_batch=bool(traffic.partners & peers)
            or (traffic.model_parallel and not wrappers.kind),
            may_average=not (ended or exchanged) and sources.averages_weights(self._origins.files),
            averages_weights=exchanged,
            names="\n".join(entry.name for entry in compared),
            unsynced={entry.name: entry.shape for entry in unsynced},
            start=self._updates.start_of(compared or self._ahead_of_split_layers()),
            updates=self._updates.of(compared),
            feeds=tuple(self._feeding.feeds),
            sampler=self._origins.sampler,
            neglect=self._parameters.neglect(self._steps, whole_run, self.runtime.stages.completed),
            lines=self._lines(unsynced),
        )

    def _lines(self, unsynced: list[Entry]) -> Lines:
        origins = self._origins
        suspects = sources.suspects(tuple(origins.files))
        added = None
        if unsynced:
            added = origins.added.get(id(unsynced[0].tensor()))
        return Lines(
            forward=self._feeding.forward_at,
            bypass=self._feeding.bypass_at,
            averaging=self._traffic.averaged_at,
            **origins.lines,
            **suspects | {"addition": added or suspects["addition"]},
        )

    def _replicated(self) -> list[Entry]:
        """The parameters that every replica must hold alike."""
        if self._wrappers.kind not in ("", "DDP", "FSDP"):
            return []  # DeepSpeed publishes weights in its own time
        weights = (e for e in self._parameters.entries if not self._parameters.is_input(e))
        whole = (e for e in weights if not (e.sharded or e.exchanged))
        if self._traffic.model_parallel:
            return [entry for entry in whole if entry in self._wrappers.under_ddp]
        covered = self._wrappers.under_ddp
        return [
            e for e in whole if e in covered or ((e.optimizers or e.moved) and not e.is_scratch)
        ]

    def _ahead_of_split_layers(self) -> list[Entry]:
        """They make the input of those layers. A later one may be split by hand, as experts are."""
        entries = [entry for entry in self._parameters.entries if entry.model]
        return entries[: next((place for place, e in enumerate(entries) if e.sharded), 0)]

    def _is_unsynced(self, entry: Entry) -> bool:
        if self._wrappers.kind:
            return entry not in self._wrappers.under_ddp and not entry.reduced
        return not (entry.reduced or self._traffic.in_bulk)
