"""What differs in how two runs were set up."""

import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import PurePath

from nbdist.common.grouping import shared_start
from nbdist.diagnose.diff.files import (
    code_differences,
    pair_name,
    paired,
    parsed_config,
    text_difference,
)
from nbdist.diagnose.diff.noise import Noise, is_noise, variables_of
from nbdist.diagnose.diff.result import Difference
from nbdist.protocol.loaders import Epoch
from nbdist.state import RunState

Values = Mapping[str, str]

# The sections in which a missing name is a difference. Elsewhere it is only unknown: the run has
# ended early, or has another version of the library.
_COMPLETE = ("command", "config", "DeepSpeed", "environment")
_COUNTS_RANKS = re.compile(r"--(?:nproc-per-node|nnodes|num-(?:processes|gpus|machines|nodes))")
_FLAG = re.compile(r"--?[A-Za-z][\w.-]*")
_ASSIGNMENT = re.compile(r"([-+~]{0,2}[A-Za-z_][\w./@-]*)=(.*)", re.DOTALL)
_STAGE_FACTS = {
    ("distribute", "wrapper"): "model",
    ("first_forward", "inputs"): "data",
}
_UNSHARDED_FACTS = {  # FSDP1 would count only a rank's own
    ("first_backward", "with a gradient"): "model",
    ("optimizer_step", "parameters"): "optimizer",
}


class SetupComparison:
    def __init__(self, a: RunState, b: RunState) -> None:
        self._runs = a, b
        self._noise = [Noise(run.settings.get("environment", {})) for run in self._runs]

    def differences(self) -> Iterator[Difference]:
        a, b = self._runs
        yield from self._compare("run", _layout(a), _layout(b))
        with_arguments = "command" in a.settings and "command" in b.settings
        yield from self._compare(
            "command", _command(a, with_arguments), _command(b, with_arguments)
        )
        yield from self._configs()
        yield from code_differences(a, b)
        blamed = next(
            (run.verdict.ranks[0] for run in (a, b) if run.verdict and run.verdict.ranks), 0
        )
        ours, theirs = _sections(a, blamed), _sections(b, blamed)
        for section in filter(theirs.__contains__, ours):
            yield from self._compare(section, ours[section], theirs[section])

    def _compare(self, section: str, a: Values, b: Values, file: str = "") -> Iterator[Difference]:
        for name in {**a, **b}:
            ours, theirs = a.get(name), b.get(name)
            unknown = None in (ours, theirs) and section not in _COMPLETE
            if ours == theirs or unknown or (is_noise(name) and section != "versions"):
                continue
            if self._noise[0].without(name, ours) != self._noise[1].without(name, theirs):
                yield Difference(section, f"{file} {name}".lstrip(), ours, theirs)

    def _configs(self) -> Iterator[Difference]:
        a, b = (run.settings.get("files", {}) for run in self._runs)
        pairs = list(paired(list(a), list(b)))
        ours = [path for path in a if path not in dict(pairs)]
        theirs = [path for path in b if path not in dict(pairs).values()]
        if len(ours) == len(theirs):  # as with `--config a.yaml` and `--config b.yaml`
            pairs += zip(ours, theirs, strict=True)
        for our, their in pairs:
            if a[our] == b[their]:
                continue
            name = pair_name(our, their)
            left, right = parsed_config(our, a[our]), parsed_config(their, b[their])
            if left is None or right is None:
                yield from text_difference("config", name, a[our], b[their])
            else:
                yield from self._compare("config", left, right, name)


def _layout(state: RunState) -> dict[str, str]:
    layout = {"ranks": str(len(state.ranks)), "device": state.device}
    if state.nodes:
        layout["machines"] = str(len({rank.node for rank in state.ranks}))
    used = {rank.memory.gpu for rank in state.ranks}
    gpus = (gpu for node in state.nodes.values() if node.sample for gpu in node.sample.gpus)
    if names := {gpu.name for gpu in gpus if gpu.name and gpu.uuid in used}:
        layout["GPU"] = ", ".join(sorted(names))
    return layout


def _command(state: RunState, with_arguments: bool) -> dict[str, str]:
    """The line as it was typed, and what the script got of it, through any shell script."""
    typed = _words(state.command)
    if not with_arguments:
        return _options(typed, "line")
    script, *arguments = _words(state.settings["command"].get("line", "")) or [""]
    launcher = typed[: len(typed) - shared_start(typed[::-1], arguments[::-1])]
    launcher = [word for word in launcher if PurePath(word).name != PurePath(script).name]
    variables = state.settings.get("environment", {})  # which have a section of their own
    options = {n: v for n, v in _options(launcher, "launcher").items() if n not in variables}
    return options | {"script": PurePath(script).name} | _options(arguments, "arguments")


def _words(line: str) -> list[str]:
    try:
        return shlex.split(line)
    except ValueError:  # a shell script's own quoting
        return line.split()


def _options(words: list[str], rest: str) -> dict[str, str]:
    """Each flag and each `name=value`. The other words are put under `rest`."""
    found: dict[str, list[str]] = {}
    name = rest
    for word in words:
        if assignment := _ASSIGNMENT.fullmatch(word):
            found.setdefault(_spelled(assignment[1]), []).append(assignment[2])
            name = rest
        elif _FLAG.fullmatch(word):
            name = _spelled(word)
            found.setdefault(name, [])
        else:
            found.setdefault(name, []).append(word)
            if is_noise(name) or _COUNTS_RANKS.fullmatch(name):  # these have one value
                name = rest
    return {n: " ".join(v) or "given" for n, v in found.items() if not _COUNTS_RANKS.fullmatch(n)}


def _spelled(name: str) -> str:
    """Launchers and HfArgumentParser take a flag with either sign."""
    if name.startswith("--"):
        return name.replace("_", "-")
    return name


def _sections(state: RunState, blamed: int) -> dict[str, dict[str, str]]:
    known = ("TrainingArguments", "DeepSpeed", "optimizer", "model", "torch", "versions")
    sections = {name: dict(state.settings[name]) for name in known if name in state.settings}
    if "environment" in state.settings:
        sections["environment"] = variables_of(state)
    for section, name, value in _observed(state, blamed):
        sections.setdefault(section, {})[name] = value
    return sections


def _observed(state: RunState, blamed: int) -> Iterator[tuple[str, str, str]]:
    """What ranks report for other purposes. The stages are those of a rank at fault."""
    if weights := state.settings.get("weights", {}).get("fingerprint"):
        yield "model", "initial weights", f"fingerprint {weights}"
    if not state.ranks:
        return
    rank = state.ranks[blamed if blamed < len(state.ranks) else 0]
    if "first_forward" in rank.completed:
        yield "model", "wrapper", "none"
    facts = _STAGE_FACTS
    if not any(stage.wrapper == "fsdp" for stage in rank.stages):
        facts = facts | _UNSHARDED_FACTS
    for stage in rank.stages:
        for name, value in stage.comparable.items():
            if section := facts.get((stage.stage, name)):
                yield section, name, str(value)
    steps = state.steps.ranks.get(0)
    if steps and steps.learning:
        schedule = steps.learning.schedule
        yield "optimizer", "scheduler", schedule.name if schedule else "none"
    for epoch in rank.noted(Epoch)[:1]:
        if dataset := epoch.loader.dataset:
            yield "data", "dataset length", f"{dataset.length:,}"
