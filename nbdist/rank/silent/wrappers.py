"""What a rank's wrappers promise to keep equal, and among which ranks."""

import sys
from typing import Any

from nbdist.protocol.records import Group
from nbdist.rank.core.runtime import Runtime
from nbdist.rank.silent.trained_parameters import Entry, TrainedParameters


class Wrappers:
    def __init__(self, runtime: Runtime, parameters: TrainedParameters) -> None:
        self.kind = ""  # "DDP", "FSDP", or the name of another class
        self.ddp_group: Group | None = None
        self.under_ddp: set[Entry] = set()
        self._runtime, self._parameters = runtime, parameters

    def add(self, wrapper: Any) -> None:
        """Call at once: DDP covers only the parameters that are trainable when it is made."""
        if wrapper not in self._runtime.wrappers:  # it is only split, by layers or within them
            return
        if wrapper in ddp_wrappers(self._runtime):
            self._add_ddp(wrapper)
            return
        names = " ".join(base.__name__ for base in type(wrapper).__mro__)
        fsdp = "FSDP" in names or "FullySharded" in names
        self.kind = self.kind or ("FSDP" if fsdp else type(wrapper).__name__)

    def _add_ddp(self, ddp: Any) -> None:
        member = self._runtime.groups.membership(ddp.process_group)
        if member is None or len(member.group.ranks) < 2:
            return
        self.kind, self.ddp_group = "DDP", self.ddp_group or member.group
        self._parameters.add_model(ddp)
        self._parameters.refresh()
        for name, parameter in ddp.module.named_parameters():
            if entry := self._parameters.find(parameter):
                self.under_ddp.add(entry)
                elsewhere = member.group.ranks != self.ddp_group.ranks
                entry.sharded |= elsewhere or name in ddp.parameters_to_ignore


def ddp_wrappers(runtime: Runtime) -> list[Any]:
    ddp = sys.modules["torch"].nn.parallel.DistributedDataParallel
    return [wrapper for wrapper in runtime.wrappers if isinstance(wrapper, ddp)]


def joined_otherwise() -> bool:
    """By a library that does not go through process groups."""
    agent = getattr(sys.modules.get("torch.distributed.rpc.api"), "_is_current_rpc_agent_set", bool)
    return bool(agent()) or any(name in sys.modules for name in ("horovod", "mpi4py", "hivemind"))
