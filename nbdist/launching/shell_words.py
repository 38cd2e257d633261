"""Split a pasted line as a shell would, without running one."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from nbdist.errors import NbdistError

ASSIGNMENT = re.compile(r"([A-Za-z_][A-Za-z0-9_]*)=(.*)", re.DOTALL)

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_VARIABLE = rf"\$(?P<bare>{_NAME})|\$\{{(?P<braced>{_NAME})(?:(?P<test>:?-)(?P<default>[^}}]*))?\}}"
_SUBSTITUTION = r"(?P<shell>\$[({]|`|\$[@*0-9])"
# A backslash and a space between words is a continuation whose line break was lost in pasting.
_GAP = re.compile(r"(?:\s|\\\s|\\\Z|\#[^\n]*)*")
_PIECE = re.compile(
    rf"""\\[ \t]*\r?\n | \\(?P<escaped>.) | '(?P<single>[^']*)' | "(?P<double>(?:\\.|[^"\\])*)"
    | {_VARIABLE} | {_SUBSTITUTION} | (?P<operator>[0-9]?[<>]|[|&;]) | (?P<open>['"])
    | (?P<plain>\S)""",
    re.VERBOSE | re.DOTALL,
)
_IN_DOUBLE_QUOTES = re.compile(rf"\\\r?\n|\\(?P<escaped>[$`\"\\])|{_VARIABLE}|{_SUBSTITUTION}")
_SIZE = re.compile(r"([0-9]{1,18}(?:\.[0-9]*)?|\.[0-9]+) *(?:([kmgt])(ib|i|b)?|b)?")

SMALLEST_WITHOUT_UNIT = 2**20


class Word(NamedTuple):
    """As it is written."""

    text: str
    start: int
    pieces: list[re.Match[str]]
    starts_line: bool
    indent: int  # of its line


def written_words(text: str) -> Iterator[Word]:
    position = 0
    while (gap := _GAP.match(text, position)) and gap.end() < len(text):
        start, pieces = gap.end(), list(_pieces(text, gap.end()))
        position = pieces[-1].end()
        starts_line = "\n" in re.sub(r"\\[ \t]*\r?\n", "", gap[0])
        line = text[text.rfind("\n", 0, start) + 1 : position]
        yield Word(text[start:position], start, pieces, starts_line, len(line) - len(line.lstrip()))


def split_line(text: str) -> list[str]:
    """Honour quotes, continuations, comments, `~` and `$VAR`. Refuse what needs a real shell."""
    words: list[str] = []
    variables = os.environ | {"PWD": str(Path.cwd())}
    for word in written_words(text):
        if word.starts_line and all(w == "export" or ASSIGNMENT.match(w) for w in words):
            variables |= {w.partition("=")[0]: w.partition("=")[2] for w in words}
        words += _expand(word.pieces, variables)
    return words


def parse_size(size: str | int) -> int:
    """Read `600MiB` or `1.5G` as binary units, `2GB` as decimal ones, and a number as bytes."""
    text = str(size).strip().lower()
    match = _SIZE.fullmatch(text)
    if not match:
        raise NbdistError(f"{size!r} is not a size: write it as in 600MiB or 1.5GiB.")
    number, prefix, suffix = match.groups()
    if text == number and 0 < float(number) < SMALLEST_WITHOUT_UNIT:
        raise NbdistError(
            f"A size of {number} would mean {number} bytes: add the unit, as in {number}GiB or "
            f"{number}MiB."
        )
    base = 1000 if suffix == "b" else 1024
    return int(float(number) * base ** " kmgt".index(prefix or " "))


def _pieces(text: str, position: int) -> Iterator[re.Match[str]]:
    while piece := _PIECE.match(text, position):
        yield piece
        position = piece.end()


def _expand(pieces: list[re.Match[str]], variables: Mapping[str, str]) -> list[str]:
    """One written word, which an unquoted variable may turn into none or several."""
    written = "".join(piece[0] for piece in pieces)
    value = "".join(_text(piece, variables) for piece in pieces)
    if assignment := ASSIGNMENT.match(written):
        name, _, value = value.partition("=")
        return [f"{name}={_home(assignment[2], value)}"]
    if written.startswith("$") and all(piece["bare"] or piece["braced"] for piece in pieces):
        return value.split()  # as in `torchrun $DISTRIBUTED_ARGS train.py`
    return [_home(written, value)]


def _home(written: str, value: str) -> str:
    expandable = written.startswith("~") and value.isprintable()
    if expandable:
        return os.path.expanduser(value)  # noqa: PTH111 (Path drops a final /)
    return value


def _text(piece: re.Match[str], variables: Mapping[str, str]) -> str:
    if piece["operator"]:
        raise NbdistError(
            f"Only a command is run by a shell, so remove `{_line_from(piece)}`, or quote it if "
            "it is an argument."
        )
    if piece["open"]:
        raise NbdistError(f"The quote that opens at `{_line_from(piece)}` is never closed.")
    if piece["double"] is not None:
        return _in_double_quotes(piece["double"], variables)
    return piece["single"] or piece["plain"] or _substituted(piece, variables)


def _in_double_quotes(text: str, variables: Mapping[str, str]) -> str:
    return _IN_DOUBLE_QUOTES.sub(lambda piece: _substituted(piece, variables), text)


def _substituted(piece: re.Match[str], variables: Mapping[str, str]) -> str:
    if piece["shell"]:
        raise NbdistError(
            f"Only a command is run by a shell, so write out the value of `{_line_from(piece)}`, "
            "or put it in single quotes if it is plain text."
        )
    name = piece["bare"] or piece["braced"]
    if not name:
        return piece["escaped"] or ""
    value = variables.get(name)
    if piece["test"] and (value is None or (piece["test"] == ":-" and not value)):
        return _in_double_quotes(piece["default"], variables)
    neighbours = piece.string[: piece.start()][-1:] + piece.string[piece.end() :][:1]
    if value is None and name.endswith("PATH") and ":" in neighbours:
        return ""  # PYTHONPATH=src:$PYTHONPATH is written without caring whether it is set
    if value is None:
        # A shell would put nothing here, and turn $OUT/model into /model.
        raise NbdistError(f"${name} is not set here: set it, or write its value into the command.")
    return value


def _line_from(piece: re.Match[str]) -> str:
    return piece.string[piece.start() :].splitlines()[0][:60].rstrip()
