"""Find a script's settings in its arguments and config files, and change them in a copy."""

import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from nbdist.launching.config_text import ConfigText
from nbdist.launching.spec import LaunchSpec
from nbdist.protocol.trials import Edit, edited

SMALL_CONFIG = 256 * 1024

_ASSIGNMENT = re.compile(r"(?:--?|\+{0,2})([A-Za-z_][\w.-]*)=")
_OPTION = re.compile(r"--?([A-Za-z_][\w.-]*)")
_BATCH = re.compile(r"(?:^|[_.:])(?:(?:micro|mini)?batch(?:_?size)?|m?bsz?|b)(?:_per_[a-z]+)?$")
_OTHER_BATCH = re.compile(r"(?:^|[_.:])(?:eval|val|valid\w*|test|global|total|effective)[_.]")


@dataclass(frozen=True)
class Setting:
    """A value, and where it is written: in one argument, or in a config."""

    key: str  # dotted, with underscores for dashes
    value: str
    argument: int | None  # that it is in, or that names its config
    span: tuple[int, int]
    config: ConfigText | None = field(default=None, repr=False)

    def is_called(self, name: str) -> bool:
        """`batch-size` names `batch_size` and `train.batch_size`, but not `eval_batch_size`."""
        return f".{self.key}".lower().endswith(f".{as_key(name)}".lower())


def as_key(name: str) -> str:
    return name.replace("-", "_")


def names_a_batch(key: str) -> bool:
    """Whether it is the size of the batch that one rank trains on at once."""
    key = as_key(key).lower()
    return bool(_BATCH.search(key)) and not _OTHER_BATCH.search(key)


def settings_of(spec: LaunchSpec) -> list[Setting]:
    return settings_in(spec.program.args, spec.cwd)


def settings_in(args: Sequence[str], cwd: str, word: str = "") -> list[Setting]:
    """Those on the command line, then those in the files that it names.

    Any file may be a config. Those that mention `word` are searched, or without one the small ones.
    """
    found = list(_in_arguments(args))
    for index, path in files_named(args, cwd).items():
        if word or path.stat().st_size <= SMALL_CONFIG:
            config = ConfigText.read(path)
            if config.mentions(word):
                found += settings_in_config(config, index)
    return found


def settings_in_config(config: ConfigText, argument: int | None = None) -> list[Setting]:
    return [Setting(as_key(v.key), v.text, argument, v.span, config) for v in config.values()]


def files_named(args: Sequence[str], cwd: str) -> dict[int, Path]:
    """By their argument."""
    paths = (Path(cwd, word[_value_start(word) :]) for word in args)
    # `Path.is_file` raises for an argument that is too long to be a name.
    return {index: path for index, path in enumerate(paths) if os.path.isfile(path)}  # noqa: PTH113


def change(spec: LaunchSpec, values: Mapping[Setting, int | str], folder: Path) -> LaunchSpec:
    """The launch with other values. A config file is copied to `folder` and edited there."""
    args = list(spec.program.args)
    for index in {setting.argument for setting in values if setting.argument is not None}:
        here = {setting: value for setting, value in values.items() if setting.argument == index}
        for setting, value in here.items():
            if setting.config is None:
                args[index] = args[index][: setting.span[0]] + str(value)
        for original, edits in edits_for(here).items():
            copy = folder / f"argument-{index}" / original.name
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(edited(original.read_bytes(), edits))
            args[index] = args[index][: _value_start(args[index])] + str(copy)
    return with_arguments(spec, args)


def edits_for(values: Mapping[Setting, int | str]) -> dict[Path, list[Edit]]:
    edits: dict[Path, list[Edit]] = {}
    for setting, value in values.items():
        if config := setting.config:
            written = json.dumps(value)  # which YAML reads too
            edits.setdefault(config.path, []).append(config.edit(setting.span, written))
    return edits


def with_arguments(spec: LaunchSpec, args: Sequence[str]) -> LaunchSpec:
    head = spec.command.removesuffix(shlex.join(spec.program.args)).rstrip()
    if spec.program.args and head == spec.command:  # the user quoted them in another way
        head = spec.title
    program = msgspec.structs.replace(spec.program, args=tuple(args))
    return replace(spec, program=program, command=f"{head} {shlex.join(args)}".rstrip())


def _value_start(word: str) -> int:
    if assignment := _ASSIGNMENT.match(word):
        return assignment.end()
    return int(word.startswith("@"))  # argparse's file of arguments


def _in_arguments(args: Sequence[str]) -> Iterator[Setting]:
    for index, word in enumerate(args):
        if assignment := _ASSIGNMENT.match(word):
            start = assignment.end()
            yield Setting(as_key(assignment[1]), word[start:], index, (start, len(word)))
        elif (option := _OPTION.fullmatch(word)) and index + 1 < len(args):
            value = args[index + 1]
            if not _OPTION.match(value):
                yield Setting(as_key(option[1]), value, index + 1, (0, len(value)))
