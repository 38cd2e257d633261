"""Everything that one run's log shows."""

import signal

from nbdist.diagnose.causes import Sighting, sightings
from nbdist.diagnose.causes.phrase import occurrences, says
from nbdist.diagnose.causes.victim_errors import ECHOES, NOT_ECHOES
from nbdist.diagnose.logs.parse.exits import Exit, find_exits
from nbdist.diagnose.logs.parse.log import Log
from nbdist.diagnose.logs.parse.progress import find_progress
from nbdist.diagnose.logs.parse.tracebacks import Tracebacks
from nbdist.diagnose.logs.text.lines import Line

# Optional parts that failed to load. What these warnings go on to say is no evidence.
_NOISE = (
    "Failed to load image Python extension",
    "xFormers can't load C++/CUDA extensions",
    "Could not load dynamic library",
    "Could not load the custom kernel",
    "Failed to load cpm_kernels",
    "Failed to import from vllm._C",
    "An issue occurred while importing",
    "Skipping import of cpp extensions",
    "package not found, consider installing",
    "compiler_compat/ld:",
    "bitsandbytes was compiled without GPU support",
)
_OF_OPTIONAL_PARTS = ("version-mismatch", "extension-build-failed")
_NOISE_REACH = 350
_LAUNCHER_KILLS = ("forcefully exiting via", "Forcefully terminating all other processes")


class ParsedRun:
    def __init__(self, lines: list[Line]) -> None:
        self.log = Log(lines)
        _number_across_nodes(self.log)
        self.tracebacks = Tracebacks(lines)
        self.exits = find_exits(self.log)
        self.progress = find_progress(self.log, self.tracebacks.code)
        self.victim_lines = sorted(set(self.saying(*ECHOES)) - set(self.saying(*NOT_ECHOES)))
        self._messages = {
            index: raised for raised in self.tracebacks.raised for index in raised.lines
        }
        for index, raised in self._messages.items():
            if lines[index].rank is None:  # a message that was wrapped, or has several lines
                lines[index].rank = raised.rank
        self.victims = {lines[index].rank for index in self.victim_lines} - {None}
        self._noise = {
            self.log.index_at(offset)
            for phrase in _NOISE
            for start, end in occurrences(phrase, self.log.squashed)
            for offset in range(start, min(end + _NOISE_REACH, len(self.log.squashed)), 10)
        }
        self.sightings: dict[int, list[Sighting]] = {}
        for sighting in sightings(self.log.squashed):
            index = self.log.index_at(sighting.start)
            if self._counts(sighting, index):
                self.sightings.setdefault(index, []).append(sighting)

    def saying(self, *phrases: str) -> list[int]:
        """The lines that say any of the phrases, other than as source code."""
        return [index for index in self.log.saying(*phrases) if index not in self.tracebacks.code]

    def first_exits(self) -> list[Exit]:
        """The exits that no other brought on. A launcher may see a victim go first."""
        own = [e for e in self.exits if e.code != -signal.SIGTERM or e.is_root] or self.exits
        if self.saying(*_LAUNCHER_KILLS):
            own = [e for e in own if e.code != -signal.SIGKILL or e.is_root]
        own = [exit for exit in own if exit.rank not in self.victims]
        early = [exit for exit in own if exit.first or (self.victim_lines and exit.code < 0)]
        return sorted(early or own[:1], key=lambda exit: exit.rank is None)

    def in_message(self, index: int) -> bool:
        return index in self._messages

    def is_spoken_for(self, index: int) -> bool:
        """Whether the line is a sign, noise, or part of a traceback."""
        known = (self.sightings, self._noise, self._messages, self.tracebacks.code)
        return any(index in lines for lines in known)

    def _counts(self, sighting: Sighting, index: int) -> bool:
        if index in self.tracebacks.code and index not in self.tracebacks.executed:
            return False
        raised = self._messages.get(index)
        if raised is None and index in self._noise and sighting.cause.id in _OF_OPTIONAL_PARTS:
            return False
        around = self.log.between(raised.index if raised else index, index + 1)
        return not says(around, *sighting.sign.unless)


def _number_across_nodes(log: Log) -> None:
    """`--tee` counts ranks within the node, while torchrun's summary gives both numbers."""
    pairs = log.matches(r"rank:(\d{1,6})\(localrank:(\d{1,4})\)")
    firsts = {int(match[1]) - int(match[2]) for _, match in pairs}
    first = firsts.pop() if len(firsts) == 1 else 0
    for line in log.lines:
        if line.rank is not None and line.rank < first and not line.grouped:
            line.rank += first
