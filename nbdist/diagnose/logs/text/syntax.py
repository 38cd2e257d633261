"""How Python and its friends print frames and exceptions."""

import re
from dataclasses import dataclass

_FUNCTION = r"(?P<function>[\w<>.]+)"
_LINE = r"(?P<line>\d{1,7})"
_FRAMES = [
    re.compile(pattern)
    for pattern in (
        # Markdown takes `<module>` for a tag, and drops it.
        rf"File\s*[\"“”'](?P<file>[^\"“”']+)[\"“”'],\s*line\s*{_LINE}"
        rf"(?:,?\s*in\s*{_FUNCTION}|,?\s*(?:in)?$)",
        rf"(?P<file>\S+\.py):{_LINE}\s*in\s*{_FUNCTION}$",  # rich
        rf"File (?P<file>\S+):{_LINE}(?:, in {_FUNCTION}|$)",  # IPython 8
        rf"(?P<file>Cell In ?\[\d+\]), line {_LINE}(?:, in {_FUNCTION})?",
        # IPython 7 gives the line only in the listing that follows.
        rf"(?P<file>\S+\.py|<ipython-input\S+>) in {_FUNCTION}(?:\(| line: \d+>|$)(?P<line>)",
    )
]
FRAME_START = re.compile(r"File\s*(?:$|[\"“])|[/.~]\S*/\S+(?: in)?$")
TRACEBACK_START = re.compile(
    r"Traceback\s*\(most|recent\s*call\s*last\)|(?:[Tt]hread \S+|Stack) .{0,40}first\)"
    r"|Current thread 0x"  # a wrap may have cut off the rest
)
CHAIN = re.compile(r"During handling of the above|The above exception was the direct")

EXCEPTION_ENDINGS = "Error|Exception|Interrupt|Exit|StopIteration|Failed|Failure|Conflict"
_NAME = rf"(?:[A-Za-z_]\w*\.)*(?:(?:[A-Z_]\w{{0,80}}?)(?:{EXCEPTION_ENDINGS})(?:_\w+)?|Exception)"
_NAME += r"|(?:\w+\.){1,8}(?:errors|exceptions)\.[A-Z]\w{1,80}(?=:)"  # known by its module
# Ranks that write at once give `RuntimeErrorRuntimeError: : message`.
_EXCEPTION = re.compile(rf"(?P<type>{_NAME})(?P=type)*(?:\(\w+\))?(?:\s?:[: ]*(?P<message>.*)|$)")
_ANY_EXCEPTION = re.compile(
    r"(?P<type>(?:[A-Za-z_]\w*\.)+[A-Za-z]\w*(?=:)|(?:\w+\.)*[A-Z][a-z]+[A-Z]\w+|StopIteration)"
    r"(?::\s*(?P<message>.*)|$)"
)


@dataclass(slots=True)
class Frame:
    file: str
    line: int | None
    function: str
    code: str = ""


def parse_frame(text: str) -> tuple[Frame, str] | None:
    """The frame that starts the text, and what follows it."""
    if " in" not in text and "line" not in text and not text.startswith(("File", "/", ".", "~")):
        return None
    for pattern in _FRAMES:
        if match := pattern.match(text):
            line = int(match["line"]) if match["line"] else None
            file = re.sub(r"\\+", "/", match["file"])
            return Frame(file, line, match["function"] or "<module>"), text[match.end() :]
    return None


def parse_exception(text: str, *, expected: bool = False) -> tuple[str, str] | None:
    """The type and message. Where one is `expected`, its name need not end in `Error`."""
    match = _EXCEPTION.match(text)
    if match is None and expected:
        match = _ANY_EXCEPTION.match(text)
    if match is None or match["type"].endswith("Warning"):
        return None
    return match["type"], match["message"] or ""
