"""The stages that a run can be stepped to, known before it has reached them."""

import fnmatch
import itertools
import re
from pathlib import Path

from nbdist.common.wording import did_you_mean
from nbdist.errors import NbdistError
from nbdist.launching import LaunchSpec
from nbdist.protocol.stages import STAGES
from nbdist.state import RunState

_CUSTOM_STAGE = re.compile(
    r"""(?:nbdist\.|(?<![.\w])(?<!def ))stage\(\s*(?:f?["']([^"']+)["']\s*\))?"""
)
_MAX_SOURCES = 300


def stage_names(spec: LaunchSpec, state: RunState) -> list[str]:
    return [name for name in _patterns(spec, state) if "*" not in name]


def check_stage(stage: str | None, spec: LaunchSpec, state: RunState) -> None:
    if not isinstance(stage, str | None):
        raise NbdistError(f"A stage is given by its name, as in first_forward, not {stage!r}.")
    if stage is None or stage in STAGES:
        return
    patterns = _patterns(spec, state)
    if stage in patterns or any(fnmatch.fnmatchcase(stage, pattern) for pattern in patterns):
        return
    hint = did_you_mean(stage, patterns) or f"; the stages are {', '.join(patterns)}."
    raise NbdistError(f"There is no stage {stage!r}{hint}")


def _patterns(spec: LaunchSpec, state: RunState) -> list[str]:
    """The built-in stages, and those that nearby sources add. `*` is what they compute."""
    program, folder = spec.program, Path(spec.cwd)
    if program.kind == "script":
        folder = (folder / program.target).parent
    files = (file for depth in ("*.py", "*/*.py", "*/*/*.py") for file in folder.glob(depth))
    sources = [_read(file) for file in itertools.islice(files, _MAX_SOURCES)]
    if program.kind == "cell":
        sources.append(program.target)
    written = [name for text in sources if "nbdist" in text for name in _CUSTOM_STAGE.findall(text)]
    added = [re.sub(r"\{.*?\}", "*", name) or "*" for name in written]
    seen = [stage for rank in state.ranks for stage in rank.completed]
    return list(dict.fromkeys([*STAGES, *seen, *added]))


def _read(file: Path) -> str:
    try:
        return file.read_text(errors="replace")
    except OSError:
        return ""
