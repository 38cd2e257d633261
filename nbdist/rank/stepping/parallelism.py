"""Device meshes, tensor parallelism and pipelines: what each process group is for."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

from nbdist.protocol.events import GroupNamed
from nbdist.protocol.parallelism import Microbatches, TensorParallel
from nbdist.protocol.records import Group
from nbdist.rank.core.observer import Observer
from nbdist.rank.core.patching import arguments_of
from nbdist.rank.introspect.backends import C10D
from nbdist.rank.introspect.frames import users_line

FEATURE = "Watching tensor and pipeline parallelism"


class Parallelism(Observer):
    def install(self) -> None:
        self._shares_input: dict[str, bool] = {}  # by tensor-parallel group
        patch = self.runtime.patch
        patch("torch.distributed.device_mesh", "DeviceMesh.__init__", self._mesh, FEATURE)
        patch("torch.distributed.tensor.parallel.api", "parallelize_module", self._plan, FEATURE)
        schedules = "torch.distributed.pipelining.schedules"
        for schedule in ("PipelineScheduleSingle", "PipelineScheduleMulti"):
            patch(schedules, f"{schedule}.__init__", self._schedule, FEATURE)

    def _mesh(self, call: Callable[..., Any], mesh: Any, /, *args: Any, **kwargs: Any) -> None:
        call(mesh, *args, **kwargs)
        if self.runtime.observing:
            for dimension in mesh.mesh_dim_names or ():
                if group := self._group_of(mesh, dimension):
                    self.runtime.emit(GroupNamed(group.key, dimension))

    def _plan(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """torch calls it again for each module in the plan, with that one's style."""
        result = call(*args, **kwargs)
        given = arguments_of(call, args, kwargs)
        style, mesh = given.get("parallelize_plan"), given.get("device_mesh")
        one_style = style is not None and not isinstance(style, dict)
        if self.runtime.observing and one_style and (group := self._group_of(mesh, None)):
            self._note_style(group, getattr(style, "input_layouts", None) or ())
        return result

    def _note_style(self, group: Group, layouts: Any) -> None:
        """The first module decides, unless a later one splits the batch."""
        known = self._shares_input.get(group.key)
        layouts = [layout for layout in layouts if layout is not None]
        if known is None:
            shares = bool(layouts) and all(layout.is_replicate() for layout in layouts)
        else:
            shares = known and not any(layout.is_shard(0) for layout in layouts)
        if shares != known:
            self._shares_input[group.key] = shares
            self.runtime.emit(TensorParallel(group.key, shares))

    def _schedule(
        self, call: Callable[..., Any], /, schedule: Any, *args: Any, **kwargs: Any
    ) -> None:
        call(schedule, *args, **kwargs)
        if not self.runtime.observing:
            return
        stage = getattr(schedule, "_stage", None) or schedule._stages[0]
        member = self.runtime.groups.membership(stage.group or sys.modules[C10D].GroupMember.WORLD)
        if member is not None:
            where = users_line()
            self.runtime.emit(Microbatches(member.group.key, schedule._n_microbatches, where))

    def _group_of(self, mesh: Any, dimension: str | None) -> Group | None:
        """None for a group of one rank, and for a slice of a mesh, which has no groups yet."""
        with contextlib.suppress(AttributeError, AssertionError, LookupError, RuntimeError):
            member = self.runtime.groups.membership(mesh.get_group(dimension))
            if member is not None and len(member.group.ranks) > 1:
                return member.group
        return None
