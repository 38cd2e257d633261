"""Putting each writer's frames and exceptions back together."""

import re
from dataclasses import dataclass, field
from functools import cached_property

from nbdist.diagnose.logs.text.lines import Line
from nbdist.diagnose.logs.text.syntax import (
    CHAIN,
    TRACEBACK_START,
    Frame,
    parse_exception,
    parse_frame,
)

_MESSAGE_LINES = 14
_PATIENCE = 40  # lines of a writer after which its frames belong to no exception
_LISTING = re.compile(r"(?:❱|-+>)? ?\d+(?: |$)")  # the numbered source that rich and IPython show
_SURVIVED = re.compile(
    r"Exception ignored (?:in|on|while)|--- Logging error|Error in atexit|Error processing line"
    r"|Traceback of forward call|^Call stack:|_ARRAY_API not found|compiled using NumPy 1"
    r"|WON'T CONVERT|no attribute 'GetPrototype'"
)
_NOT_A_MESSAGE = re.compile(r"```|\S+\.cuh?:\d+: |block: \[|\d+%\||[=-]{20}")
_SPAWNED = re.compile(r"-- Process (\d{1,6}) terminated with the following error")
_RERAISED = re.compile(r"Caught \w+ in (?:DataLoader worker|replica|pin memory)|RemoteTraceback")


@dataclass(eq=False)
class Raised:
    """An exception, as far as the log shows it."""

    index: int  # of the line that names it
    type: str
    message: str
    rank: int | None
    frames: list[Frame]
    lines: list[int]  # the indices of its message's lines
    survived: bool = False  # Python printed it and carried on
    context: "Raised | None" = None  # the exception that was being handled

    @property
    def name(self) -> str:
        return self.type.rpartition(".")[2]

    @property
    def text(self) -> str:
        return f"{self.type}: {self.message}".removesuffix(": ")


@dataclass
class _Writer:
    frames: list[Frame] = field(default_factory=list)
    last: Raised | None = None
    open: Raised | None = None  # its message may go on
    headed: bool = False  # a traceback has begun, and has not come to its exception
    chained: bool = False
    survives: bool = False
    innermost_first: bool = False
    idle: int = 0  # lines since the last frame
    rank: int | None = None


class Tracebacks:
    """The exceptions in a log, the stacks of fatal signals, and which lines are source code."""

    def __init__(self, lines: list[Line]) -> None:
        self.raised: list[Raised] = []
        self.code: set[int] = set()
        self.executed: set[int] = set()  # the source lines that were running, such as a `raise`
        self.frames: list[tuple[int, Frame]] = []  # every frame, by the index of its line
        self.dumped: list[Frame] = []  # faulthandler's first stack
        self._writers: dict[object, _Writer] = {}
        previous = _Writer()
        for index, line in enumerate(lines):
            writer = self._writers.setdefault(line.writer, _Writer())
            # Only the first line of a wrapped or a multi-line message has the rank's prefix.
            bare = line.rank is None and not line.process and not line.logged
            if bare and not writer.frames and _goes_on(line, previous, writer):
                writer = previous
            self._read(index, line, writer)
            previous = writer

    @property
    def unfinished(self) -> tuple[int, list[Frame]] | None:
        """The last line and the frames of a traceback that was cut off before its exception."""
        cut = [w.frames for w in self._writers.values() if w.frames and not w.survives]
        if not cut:
            return None
        return (max(self.code), cut[0])

    def is_garbled(self, raised: Raised) -> bool:
        """Whether another rank's output came between the type and its message.

        Before 3.11, Python writes the two apart.
        """
        message = raised.message.strip()
        return not message or message.startswith(self._sources)

    @cached_property
    def _sources(self) -> tuple[str, ...]:
        return tuple({frame.code for _, frame in self.frames if len(frame.code) > 5})

    def _read(self, index: int, line: Line, writer: _Writer) -> None:
        writer.idle += 1
        if _SURVIVED.search(line.text):
            writer.survives, writer.idle = True, 0
        if framed := parse_frame(line.text):
            self._add_frame(index, writer, *framed)
            self.code.add(index)
        elif TRACEBACK_START.search(line.text):
            self._start(line, writer)
        elif CHAIN.match(line.text):
            writer.chained, writer.open = True, None
        elif spawned := _SPAWNED.search(line.text):
            writer.rank, writer.open = int(spawned[1]), None
        elif exception := self._exception(line, writer):
            self._add_exception(index, line, writer, *exception)
        elif writer.frames and _is_code(line, writer):
            self._add_code(index, line, writer)
        elif writer.open:
            self._add_to_message(index, line, writer, writer.open)

    def _start(self, line: Line, writer: _Writer) -> None:
        writer.innermost_first = "first)" in line.text or "Current thread" in line.text
        writer.headed = True
        reraised = None
        if writer.open and _RERAISED.search(writer.open.text):
            reraised = writer.last
        if writer.open and not writer.open.message and not writer.open.frames:
            self.raised.remove(writer.open)  # IPython's heading names the type
        elif reraised:  # a worker's traceback goes on from where its result was fetched
            self.raised.remove(reraised)
        # Unprefixed ranks that fail together print their headers before any frame of the other.
        writer.frames = list(reraised.frames) if reraised else []
        writer.survives = (writer.survives and writer.idle <= 8) or (line.warning and line.logged)
        writer.open, writer.idle = None, 0

    def _add_frame(self, index: int, writer: _Writer, frame: Frame, rest: str) -> None:
        if writer.idle > _PATIENCE:
            writer.frames = []
        writer.open, writer.idle = None, 0
        if not writer.innermost_first:
            frame.code = rest.strip()
            writer.frames.append(frame)
            self.frames.append((index, frame))
        elif not self.dumped or self.dumped[0].function != "<module>":
            self.dumped.insert(0, frame)

    def _add_code(self, index: int, line: Line, writer: _Writer) -> None:
        self.code.add(index)
        frame = writer.frames[-1]
        if marked := re.match(r"(?:❱|-+>) ?(\d{1,7})(.*)", line.text):
            frame.line, frame.code = int(marked[1]), marked[2].strip(" │")
        elif not frame.code and not _LISTING.match(line.text):
            self.executed.add(index)
            frame.code = line.text

    @staticmethod
    def _exception(line: Line, writer: _Writer) -> tuple[str, str] | None:
        awaited = bool(writer.frames) and writer.idle <= _PATIENCE
        if line.embedded and not awaited and (line.warning or writer.open):
            return None
        return parse_exception(line.text, expected=awaited and writer.idle > 1)

    def _add_exception(
        self, index: int, line: Line, writer: _Writer, name: str, message: str
    ) -> None:
        if line.embedded and not message:  # `except ValueError:` in a listing
            self.code.add(index)
            return
        frames = []
        if writer.idle <= _PATIENCE:
            frames = writer.frames
        if not frames and name.startswith("nccl") and writer.open:
            self._add_to_message(index, line, writer, writer.open)
            return
        rank = line.rank
        if rank is None:
            rank = writer.rank
        context = writer.last if writer.chained else None
        survived = writer.survives or bool(context and context.survived)
        survived = survived or (line.warning and not frames)
        raised = Raised(index, name, message, rank, frames, [index], survived, context)
        self.raised.append(raised)
        writer.frames, writer.last, writer.open = [], raised, raised
        writer.chained = writer.survives = writer.headed = False

    @staticmethod
    def _add_to_message(index: int, line: Line, writer: _Writer, raised: Raised) -> None:
        if len(raised.lines) >= _MESSAGE_LINES or line.warning or _NOT_A_MESSAGE.match(line.text):
            writer.open = None
        else:
            raised.lines.append(index)
            raised.message += "\n" + line.text


def _is_code(line: Line, writer: _Writer) -> bool:
    if line.logged or writer.idle > _PATIENCE:
        return False
    return (writer.idle == 1 and not writer.frames[-1].code) or bool(_LISTING.match(line.text))


def _goes_on(line: Line, previous: _Writer, own: _Writer) -> bool:
    """Whether a line without a prefix is the rest of the previous writer's message or frame."""
    if previous.open:
        return not _starts_something(line)
    return previous.headed and not own.headed and parse_frame(line.text) is not None


def _starts_something(line: Line) -> bool:
    if TRACEBACK_START.search(line.text) or parse_frame(line.text):
        return True
    return parse_exception(line.text) is not None and not line.text.startswith("nccl")
