"""The stage of a failure: by its stack, else by its cause, else by the lines above it."""

import re

from nbdist.diagnose.causes import CAUSES
from nbdist.diagnose.logs.parse.frames import SET_UP, STEP, by_priority, is_whole, passes_through
from nbdist.diagnose.logs.parse.parsed_run import ParsedRun
from nbdist.diagnose.logs.rules.finding import Finding
from nbdist.diagnose.logs.text.syntax import Frame
from nbdist.protocol.stages import STAGES

# For stacks that were cut down to their source lines.
_CALLS = by_priority({stage.name: stage.in_code for stage in STAGES.values()})
_COUNTED = re.compile(r"\b(?:epoch|step|iteration)[ =:#]+[1-9]", re.IGNORECASE)
_LOADING = re.compile(r"Loading (?:checkpoint shards|weights|safetensors[\w ]*): +(\d+)%")
_MILESTONES = (
    ("after_distribute", ("Running training", "DeepSpeedEngine configuration")),
    ("after_lora_wrap", ("trainable params: … all params",)),
)
_GROUPED = ("Completed store-based barrier", "All distributed processes registered")
_IN_A_LOOP = r":(?:_inner_training_loop|fit|train_one_epoch|train_epoch|__next__|__getitem__)$"
_IN_THE_LAUNCHER = r"elastic/agent/"
_IMPORTING = re.compile(r"ImportError|ModuleNotFoundError|Failed to import")
_NEARBY = 60


def find_stage(finding: Finding, evidence: ParsedRun) -> str | None:
    frames = finding.frames
    if set_up := _match(frames, SET_UP):
        return set_up
    usual = finding.stage or CAUSES[finding.cause].stage
    trained = evidence.progress.trained_before(finding.index) or _COUNTED.search(finding.words)
    if trained or usual == "training":
        return "training"
    if is_whole(frames):
        nearby = []
    else:
        nearby = _nearby_frames(finding, evidence)
    shown = _match(frames, STEP) or _match(nearby, (*SET_UP, *STEP))
    shown = shown or _called([*frames, *nearby], _line_above(finding, evidence))
    if shown:
        return shown
    if usual not in (None, "startup"):
        return usual
    return _by_milestones(finding, evidence) or _at_the_start(finding, evidence, usual)


def _match(frames: list[Frame], rules: tuple[tuple[str, str], ...]) -> str | None:
    return next((stage for stage, pattern in rules if passes_through(frames, pattern)), None)


def _nearby_frames(finding: Finding, evidence: ParsedRun) -> list[Frame]:
    """Ranks that fail in the same way print the same stack, so any of them can be used."""
    frames = evidence.tracebacks.frames
    return [frame for index, frame in frames if abs(index - finding.index) < _NEARBY]


def _line_above(finding: Finding, evidence: ParsedRun) -> str:
    above = evidence.log.lines[max(0, finding.index - 2) : finding.index]
    if finding.frames:
        return ""
    return " ".join(line.text[:300] for line in above)


def _called(frames: list[Frame], more_code: str) -> str | None:
    code = " ".join([*(frame.code[:300] for frame in frames[-40:]), more_code])
    return next((stage for stage, pattern in _CALLS if re.search(pattern, code)), None)


def _by_milestones(finding: Finding, evidence: ParsedRun) -> str | None:
    for stage, phrases in _MILESTONES:
        if any(index < finding.index for index in evidence.saying(*phrases)):
            return stage
    for line in reversed(evidence.log.lines[: finding.index]):
        if loading := _LOADING.search(line.text):
            if loading[1] == "100":
                return "after_model_load"
            return "model_load"
    return None


def _at_the_start(finding: Finding, evidence: ParsedRun, usual: str | None) -> str | None:
    """With no sign of any stage, a whole stack outside the training loop comes before them all."""
    if passes_through(finding.frames, f"{_IN_A_LOOP}|{_IN_THE_LAUNCHER}"):
        return None
    early = usual == "startup" or bool(_IMPORTING.search(finding.words))
    if not early and not is_whole(finding.frames):
        return None
    grouped = any(line.grouped for line in evidence.log.lines) or evidence.saying(*_GROUPED)
    if grouped:
        return "after_init_process_group"
    return "startup"
