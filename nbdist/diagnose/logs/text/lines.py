"""From text as it was pasted to clean lines, each from one writer and about one thing."""

import html
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

from nbdist.diagnose.logs.text.excerpt import Passage
from nbdist.diagnose.logs.text.prefixes import Label, peel
from nbdist.diagnose.logs.text.syntax import FRAME_START, parse_exception, parse_frame
from nbdist.diagnose.logs.text.wrapping import Numbered, unwrap

# Pastes show the escape character itself, or one of its spellings, or drop it.
_ANSI = re.compile(
    r"(?:\x1b|\\u001[bB]|\\x1[bB]|\\033|\\e|\^\[|#033|[␛\ufffd←])\[[\d;?]{0,24}[A-Za-z]"
    r"|\[\d[\d;]{0,24}m|\x1b\][^\a\x1b\n]{0,300}(?:\a|\x1b\\)"
)
_INVISIBLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f\u200b\ufeff\ufffd]")
_ESCAPE = re.compile(r"\\+(?:u[0-9a-fA-F]{4}|[nrt\"'/])")
_ESCAPED = re.compile(r'\\n(?:["\s\[]|Traceback|[\w.]{1,60}Error|$)|File \\+"|\\r\\n')
_JSON_WRAPPER = re.compile(r'^\s*(?:\{.{0,300}?"(?:log|message|msg|text|line|error|stderr)":\s*)?"')
_JSON_END = re.compile(r'(?<!\\)"(?:,\s*"\w+":.{0,300})?\}?,?\s*$')
_ENTITY = re.compile(r"&(?:quot|lt|gt|amp|nbsp|#x?\w{2,4});")
# Colab and VS Code link file names and line numbers.
_LINK = re.compile(r"\[([^][]{1,400})\]\((?:https?|vscode-[\w-]+):[^\s)]{1,600}\)")
_BOX = " \t│┃|╭╮╰╯─`"
_CUT = re.compile(r"line\s*\d+,?\s*(?:in)?$")

# Where a new line must have begun: newlines get lost, and ranks write into each other's lines.
_NEW_WRITER = re.compile(
    r"(?:\[default\d+\]:)?\[rank\d+\]:|\[default\d+\]:|\[[IWEF]\d{0,4} [\w:. ]{1,60}\.\w+:\d+\]"
    r"|[IWE]\d{4} \d\d:\d\d:\d\d|\[\d{4}-\d\d-\d\d \d\d:\d\d|(?:ERROR|WARNING):torch\."
    r"|\(\w{1,40} pid=\d+|\[[\d,]{1,12}\]<std(?:out|err)>:"
)
_NEW_TOPIC = re.compile(
    r"Traceback \(most|File [\"“][^\"”\n]{1,400}[\"”], line|During handling of the|The above exc"
    r"|terminate called|Exception ignored|Fatal Python error|│ [/.]\S{1,300}:\d+ in "
    r"|block: \[\d+,\d+,\d+\], thread|NCCL (?:INFO|WARN) "
    r"|(?<![\w/.-])/\S{1,300}:\d+: \w+Warning: "
    r"|(?P<error>(?:(?<![\w.])(?:[a-z_]\w{0,30}\.){1,8}|(?<![A-Z.]))"
    r"[A-Z][A-Za-z]{1,50}(?:Error|Exception): )"
)
_WARNING = re.compile(
    r"Warning: |(?<![\w=])WARN(?:ING)?\b|\[[Ww]arning\]|^(?:warnings\.)?warn\(|^warning:"
)
_FLATTENED = 1500  # a line as long as this has lost its newlines


@dataclass(slots=True)
class Line:
    source: str
    number: int
    text: str
    rank: int | None
    process: str  # with the source and the rank, tells the writers apart
    task: int | None
    grouped: bool  # it has the prefix that torch adds once the process group exists
    logged: bool  # it has a logger's prefix, so it continues no earlier line
    warning: bool  # or anything else below an error
    embedded: bool = False  # an exception that another line mentions, or that was glued to one

    @property
    def writer(self) -> tuple[str, int | None, int | None, str]:
        if self.grouped:  # the rank is global, and a progress bar may have overwritten a prefix
            return self.source, self.rank, None, ""
        return self.source, self.rank, self.task, self.process


def clean_lines(source: str, passages: Iterable[Passage]) -> list[Line]:
    lines: list[Line] = []
    for passage in passages:
        physical = [
            (number, text.rstrip("\r"))
            for number, text in enumerate(passage.text.split("\n"), passage.line)
            if text and text != "\r"
        ]
        for number, text in unwrap(list(_decoded(unwrap(physical)))):
            lines += _split(source, number, text)
    for above, line in pairwise(lines):
        line.warning |= above.text.endswith("Warning:")  # its text starts on the next line
    return list(_with_whole_frames(lines))


def _decoded(lines: Iterable[Numbered]) -> Iterator[Numbered]:
    for number, text in lines:
        if ("\\" in text and _ESCAPED.search(text)) or text.startswith('{"'):
            text = _ESCAPE.sub(_unescape, _JSON_WRAPPER.sub("", _without_json_end(text)))
        text = _ENTITY.sub(lambda entity: html.unescape(entity[0]), _ANSI.sub("", text))
        if "](" in text:
            text = _LINK.sub(r"\1", text)
        text = _INVISIBLE.sub("", text).replace("\xa0", " ")
        yield from ((number, part) for part in re.split(r"[\r\n]|<br ?/?>", text) if part.strip())


def _without_json_end(text: str) -> str:
    end = None
    if _JSON_WRAPPER.match(text):
        end = _JSON_END.search(text, max(0, len(text) - 320))
    return text[: end.start()] if end else text


def _unescape(match: re.Match[str]) -> str:
    code = match[0].lstrip("\\")
    if code[0] == "u":
        return chr(int(code[1:], 16)).encode(errors="ignore").decode()
    return {"n": "\n", "r": "\r", "t": " "}.get(code, code)


def _split(source: str, number: int, text: str) -> Iterator[Line]:
    for label, body in _by_writer(text):
        warning = label.level in ("W", "I", "D")
        topics = {match.start(): match for match in _NEW_TOPIC.finditer(body)}
        for index, (start, end) in enumerate(_spans(body, topics)):
            piece = body[start:end].strip(_BOX).removeprefix("**").removesuffix("**")
            embedded = index > 0 and bool(topics[start]["error"])
            if index > 0 and (not embedded or len(text) > _FLATTENED):
                warning = False
            warning = warning or _is_warning(piece)
            logged = bool(label.level) and index == 0
            if piece:
                writer = label.rank, label.process, label.task, label.grouped
                yield Line(source, number, piece, *writer, logged, warning, embedded)


def _is_warning(text: str) -> bool:
    return bool(_WARNING.search(text, 0, 400)) and not parse_exception(text)


def _by_writer(text: str) -> Iterator[tuple[Label, str]]:
    label, body = peel(text)
    spans = _spans(body, (match.start() for match in _NEW_WRITER.finditer(body)))
    for index, (start, end) in enumerate(spans):
        if index == 0:
            yield label, body[start:end]
            continue
        inner, rest = peel(body[start:end])
        # `[rank0]:[E ...]` is one writer, though it has two prefixes.
        if inner.rank is None and not peel(body[slice(*spans[index - 1])])[1].strip():
            inner = inner._replace(rank=peel(body[slice(*spans[index - 1])])[0].rank)
        yield inner._replace(process=inner.process or label.process, task=label.task), rest


def _spans(text: str, starts: Iterable[int]) -> list[tuple[int, int]]:
    indent = len(text) - len(text.lstrip(_BOX))
    return list(pairwise([indent, *(start for start in starts if start > indent), len(text)]))


def _with_whole_frames(lines: list[Line]) -> Iterator[Line]:
    """Rich, mail and editors wrap a frame's line wherever they like."""
    index = 0
    while index < len(lines):
        line, used = lines[index], 1
        if FRAME_START.match(line.text) and not _is_whole_frame(line.text):
            for count in (2, 3, 4):
                parts = lines[index : index + count]
                if parts[-1].text.startswith(("File", "Traceback")):
                    break
                if _is_whole_frame(joined := "".join(part.text for part in parts)):
                    line, used = replace(line, text=joined), count
                    break
        yield line
        index += used


def _is_whole_frame(text: str) -> bool:
    framed = parse_frame(text)
    return framed is not None and not framed[1].startswith(("(", "=")) and not _CUT.search(text)
