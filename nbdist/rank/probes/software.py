"""Tells the kernel what only the rank knows of its process: its versions and its secrets."""

import os
import sys
from collections.abc import Callable
from typing import Any

from nbdist.common.secrets import secrets_in_launch
from nbdist.protocol.events import SecretsSeen
from nbdist.protocol.evidence import RankVersions
from nbdist.rank.core.hooks import StageObjects
from nbdist.rank.core.observer import Observer

_LIBRARIES = ("torch", "transformers", "peft", "accelerate", "trl", "deepspeed")


def library_versions() -> dict[str, str]:
    """Of those that the script has imported."""
    found = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
    try:
        found["nccl"] = ".".join(map(str, sys.modules["torch"].cuda.nccl.version()))
    except (AttributeError, KeyError, RuntimeError):  # a build without NCCL
        found["nccl"] = None
    return {name: str(version) for name, version in found.items() if version}


class VersionsProbe(Observer):
    def start(self) -> None:
        self._noted: dict[str, str] | None = None
        self._note()

    def stage_ended(self, stage: str, objects: StageObjects) -> None:
        self._note()

    def stopping(self) -> None:
        self._note()

    def _note(self) -> None:
        if (libraries := library_versions()) != self._noted:
            self._noted, system = libraries, os.uname()
            python = ".".join(map(str, sys.version_info[:3]))
            platform = f"{system.sysname} {system.release} {system.machine}"
            self.runtime.emit(RankVersions(python, platform, libraries))


class SecretsProbe(Observer):
    """Other machines have their own variables, and scripts set more, as `load_dotenv` does."""

    def install(self) -> None:
        self.runtime.patch("os", "putenv", self._set_variable, "Masking the script's secrets")

    def start(self) -> None:
        self._report(secrets_in_launch(os.environ, sys.argv))

    def _set_variable(self, call: Callable[..., Any], /, name: Any, value: Any) -> None:
        call(name, value)
        if self.runtime.connected:
            self._report(secrets_in_launch({os.fsdecode(name): os.fsdecode(value)}))

    def _report(self, values: list[str]) -> None:
        if values:
            self.runtime.emit(SecretsSeen(tuple(values)))
