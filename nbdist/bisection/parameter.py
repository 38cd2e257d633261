"""The integer that a search turns: `NAME=LO..HI`, and where a launch takes it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from nbdist.errors import NbdistError
from nbdist.launching.config_text import ConfigText
from nbdist.launching.settings import (
    Setting,
    as_key,
    change,
    edits_for,
    files_named,
    settings_in,
    settings_in_config,
    with_arguments,
)
from nbdist.launching.spec import LaunchSpec
from nbdist.protocol.trials import EDITS_VARIABLE, Edit, FilesRead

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
        self._word = name.rpartition(".")[2]
        self._declared = _declared_option(spec, name)
        self._settings = [] if self._variable else self._in_the_command()
        self.appended = not self._variable and not self._settings
        self._unnamed: list[Setting] = []  # in configs that the script finds by itself

    @property
    def current(self) -> int | None:
        """The value that the user's own launch has, if it shows."""
        written = ""
        if settings := self._unnamed or self._settings:
            written = settings[-1].value
        if self._variable:
            written = self._spec.env.get(self._variable, "")
        if written.isdecimal():
            return int(written)
        return None

    @property
    def may_break_the_script(self) -> bool:
        """It may lack the option, or look for other files beside its config."""
        return self.appended or any(setting.config for setting in self._settings)

    def set(self, value: int, folder: Path) -> LaunchSpec:
        """The launch with this value. An edited config goes in `folder`."""
        spec = self._spec
        if self._variable:
            return replace(spec, run_env={self._variable: str(value)})
        if self.appended:
            spec = with_arguments(spec, [*spec.program.args, *self.as_arguments(value)])
        else:
            spec = change(spec, dict.fromkeys(self._settings, value), folder)
        return _with_edits(spec, edits_for(dict.fromkeys(self._unnamed, value)))

    def unset(self) -> LaunchSpec:
        """The user's own launch, to see which files it reads."""
        return _with_edits(self._spec, {})

    def look_in(self, files: FilesRead, *, instead: bool) -> list[Path]:
        """From now on, set it in those of these configs that have it, and return them.

        With `instead`, the command is left as it is.
        """
        if self._variable or self._unnamed:
            return []
        configs = self._mentioning(files.opened)
        self._unnamed = self._called([s for config in configs for s in settings_in_config(config)])
        if self._unnamed and instead:
            self._settings, self.appended = [], False
        return list(edits_for(dict.fromkeys(self._unnamed, 0)))

    def out_of_reach(self, files: FilesRead) -> list[Path]:
        """The files that may well set it, and in which it is not edited."""
        if self._variable:
            return []
        edited = {s.config.path.resolve() for s in (*self._settings, *self._unnamed) if s.config}
        named = files_named(self._spec.program.args, self._spec.cwd).values()
        configs = self._mentioning([*(str(path.resolve()) for path in named), *files.opened])
        modules = [
            module
            for module in self._mentioning(files.imported)
            if any(setting.is_called(self._name) for setting in settings_in_config(module))
        ]
        paths = dict.fromkeys(config.path for config in (*configs, *modules))
        return [path for path in paths if path not in edited]

    def _mentioning(self, files: Iterable[str]) -> list[ConfigText]:
        configs = (ConfigText.read(Path(file)) for file in files)
        return [config for config in configs if config.mentions(self._word)]

    def _in_the_command(self) -> list[Setting]:
        """An option wins over the configs, also one that the script only declares."""
        found = settings_in(self._spec.program.args, self._spec.cwd, self._word)
        given = self._called([setting for setting in found if setting.config is None])
        if given or self._declared:
            return given
        return self._called(found)

    def _called(self, settings: list[Setting]) -> list[Setting]:
        """A whole key wins over the end of a dotted one."""
        named = [setting for setting in settings if setting.is_called(self._name)]
        named = [setting for setting in named if setting.key == as_key(self._name)] or named
        if len(keys := sorted({setting.key for setting in named})) > 1:
            files = sorted({f" in {s.config.path}" for s in named if s.config})
            raise NbdistError(
                f"{self._name} could be {' or '.join(keys)}{' and'.join(files)}; give one of them "
                "in full."
            )
        return named

    def as_arguments(self, value: int | str) -> list[str]:
        """NAME in the style of the command's other arguments, and as the script spells it."""
        args = self._spec.program.args
        if any("=" in word for word in args) and not any(word.startswith("--") for word in args):
            return [f"{self._name}={value}"]
        return [self._declared or f"--{self._name}", str(value)]


def _declared_option(spec: LaunchSpec, name: str) -> str | None:
    spellings = [f"--{name}", f"--{name.replace('_', '-')}", f"--{as_key(name)}", f"-{name}"]
    source = _source(spec)
    declared = (word for word in spellings if re.search(f"['\"]{re.escape(word)}['\"]", source))
    return next(declared, None)


def _with_edits(spec: LaunchSpec, edits: dict[Path, list[Edit]]) -> LaunchSpec:
    by_path = {str(path): each for path, each in edits.items()}
    return replace(spec, run_env={EDITS_VARIABLE: msgspec.json.encode(by_path).decode()})


def _source(spec: LaunchSpec) -> str:
    if spec.program.kind != "script":
        return spec.program.target
    try:
        return Path(spec.cwd, spec.program.target).read_text(errors="replace")
    except OSError:
        return ""  # it may be on another machine
