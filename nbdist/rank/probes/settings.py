"""Notes the variables and library versions on which ranks should agree, whenever they change."""

import os
import sys
from typing import Any

from nbdist.common.masking import mask_environment
from nbdist.protocol.evidence import RankSettings
from nbdist.protocol.records import Collective
from nbdist.rank.core.observer import Observer
from nbdist.rank.introspect.frames import users_line
from nbdist.rank.probes.software import library_versions

_PREFIXES = ("NCCL_", "TORCH_NCCL_", "TORCH_DISTRIBUTED_", "GLOO_", "UCX_", "FI_", "RCCL_")
_PER_RANK = ("NCCL_DEBUG_FILE", "NCCL_HOSTID", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")


class SettingsProbe(Observer):
    def install(self) -> None:
        self._noted: dict[str, str] | None = None
        self._groups: set[str] = set()

    def stage_began(self, stage: str) -> None:
        if self._noted is not None or stage == "init_process_group":
            self._note()

    def before_collective(self, call: Collective, tensors: list[Any]) -> None:
        """NCCL reads its variables when a group is first used."""
        if tensors and call.group not in self._groups:
            self._groups.add(call.group)
            self._note()

    def failed(self, error: BaseException) -> None:
        if self._noted is not None:
            self._note()

    def _note(self) -> None:
        chosen = {
            n: v for n, v in os.environ.items() if n.startswith(_PREFIXES) and n not in _PER_RANK
        }
        # torch reads this one as it is imported, so the variable may say something else by now.
        chosen["TORCH_DISTRIBUTED_DEBUG"] = sys.modules["torch.distributed"].get_debug_level().name
        values = mask_environment(dict(sorted(chosen.items())))
        values |= {f"{name} version": number for name, number in library_versions().items()}
        if values != self._noted:
            where = users_line()
            self.runtime.emit(RankSettings(values, self._noted is None, where))
            self._noted = values
