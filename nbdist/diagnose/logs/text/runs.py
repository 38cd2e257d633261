"""Telling apart the runs in one paste."""

import re

from nbdist.diagnose.logs.text.lines import Line
from nbdist.diagnose.logs.text.syntax import TRACEBACK_START

_ENDED = re.compile(r"Root Cause|exits with return code|CalledProcessError")
_LAUNCHED = re.compile(
    r"Setting OMP_NUM_THREADS|The following values were not passed|WORLD INFO DICT"
    r"|(?:^|[$#%!] ?)(?:\w+=\S+ )*(?:torchrun|accelerate launch|deepspeed|python3?) [-\w/.]"
)
_IN_SUMMARY = re.compile(r"traceback ?: ?$")
_LAUNCHER_FRAME = re.compile(r"bin/|runpy|launch|cli\.py|elastic|distributed/run")
_MOST_RUNS = 20


def split_runs(lines: list[Line]) -> list[list[Line]]:
    """A run begins at a launch after a failure, or at a failure after a launcher's final report."""
    runs: list[list[Line]] = [[]]
    failed = ended = False
    for index, line in enumerate(lines):
        traceback = bool(TRACEBACK_START.match(line.text))
        launched = failed and _LAUNCHED.search(line.text, 0, 300)
        fails_anew = ended and traceback and _is_a_ranks(lines, index)
        if (launched or fails_anew) and len(runs) < _MOST_RUNS:
            runs.append([])
            failed = ended = False
        runs[-1].append(line)
        ended = ended or bool(_ENDED.search(line.text))
        failed = failed or ended or traceback
    return runs


def _is_a_ranks(lines: list[Line], index: int) -> bool:
    """Summaries repeat a rank's traceback, and launchers that wrap launchers add their own."""
    following = "".join(line.text for line in lines[index + 1 : index + 2])
    return not _IN_SUMMARY.search(lines[index - 1].text) and not _LAUNCHER_FRAME.search(following)
