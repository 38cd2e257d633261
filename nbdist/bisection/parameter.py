"""The integer that a search turns: `NAME=LO..HI`, and where a launch takes it."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from nbdist.errors import NbdistError
from nbdist.launching.settings import Setting, as_key, change, settings_of, with_arguments
from nbdist.launching.spec import LaunchSpec

RANGE = re.compile(r"(?P<name>(?:env:)?[A-Za-z_][\w.-]*)=(?P<low>\d+)\.\.(?P<high>\d+)")


@dataclass(frozen=True)
class Range:
    name: str
    low: int
    high: int

    @classmethod
    def parse(cls, text: str) -> "Range":
        match = RANGE.fullmatch(text)
        if match is None:
            raise NbdistError(
                f"{text!r} is not a range; write NAME=LO..HI with whole numbers, "
                "such as batch_size=1..256."
            )
        name, low, high = match["name"], int(match["low"]), int(match["high"])
        if not 1 <= low <= high:
            raise NbdistError(
                f"The range {low}..{high} must start at 1 or more and not run downwards; "
                f"write {name}={max(min(low, high), 1)}..{max(low, high, 1)}."
            )
        return cls(name, low, high)

    def __str__(self) -> str:
        return f"{self.name}={self.low}..{self.high}"


class SearchParameter:
    """NAME in one launch: an option, a key of a config, a variable, or an option to append."""

    def __init__(self, spec: LaunchSpec, name: str) -> None:
        self._spec, self._name = spec, name
        self._variable = name.removeprefix("env:") if name.startswith("env:") else None
        self._settings = [] if self._variable else _find(spec, name)

    @property
    def current(self) -> int | None:
        """The value that the user's own launch has, if it shows."""
        written = ""
        if self._settings:
            written = self._settings[-1].value
        if self._variable:
            written = self._spec.env.get(self._variable, "")
        if written.isdecimal():
            return int(written)
        return None

    @property
    def appended(self) -> bool:
        return not self._variable and not self._settings

    def set(self, value: int, folder: Path) -> LaunchSpec:
        """The launch with this value. An edited config goes in `folder`."""
        spec = self._spec
        if self._variable:
            return replace(spec, run_env={self._variable: str(value)})
        if self._settings:
            return change(spec, dict.fromkeys(self._settings, value), folder)
        return with_arguments(spec, [*spec.program.args, *self.as_arguments(value)])

    def as_arguments(self, value: int | str) -> list[str]:
        """NAME in the style of the command's other arguments, and as the script spells it."""
        args = self._spec.program.args
        if any("=" in word for word in args) and not any(word.startswith("--") for word in args):
            return [f"{self._name}={value}"]
        spellings = [f"--{self._name}", f"--{self._name.replace('_', '-')}"]
        spellings += [f"--{as_key(self._name)}", f"-{self._name}"]
        source = _source(self._spec)
        declared = (word for word in spellings if re.search(f"['\"]{re.escape(word)}['\"]", source))
        return [next(declared, spellings[0]), str(value)]


def _find(spec: LaunchSpec, name: str) -> list[Setting]:
    """The command line wins over its configs, and a whole key over the end of a dotted one."""
    named = [setting for setting in settings_of(spec) if setting.is_called(name)]
    named = [setting for setting in named if setting.config is None] or named
    named = [setting for setting in named if setting.key == as_key(name)] or named
    keys = sorted({setting.key for setting in named})
    if len(keys) > 1:
        raise NbdistError(f"{name} could be {' or '.join(keys)}; give one of them in full.")
    return named


def _source(spec: LaunchSpec) -> str:
    if spec.program.kind != "script":
        return spec.program.target
    try:
        return Path(spec.cwd, spec.program.target).read_text(errors="replace")
    except OSError:
        return ""  # it may be on another machine
