"""Tells a pasted line that is one command from one that only a shell can read."""

import os
import re

from nbdist.errors import NbdistError
from nbdist.launching.shell_words import ASSIGNMENT, written_words

_PROMPT = re.compile(r"\A\s*(?:!(?=[\w./~])|[!$%] +)")
_TYPOGRAPHIC = re.compile(r"(?:^|=)([“”‘’„])|^([–—])\w")
# The shell sets these for itself, so they are seldom in the environment.
_SHELLS_OWN = re.compile(r"BASH\w*|E?UID|HOSTNAME|OLDPWD|PPID|RANDOM|SECONDS")


def without_prompt(text: str) -> str:
    """A line that was copied from a notebook or a terminal may begin with `!` or `$ `."""
    if _PROMPT.match(text):
        return re.sub(r"(?m)^\$ +", "", _PROMPT.sub("", text))
    return text


def needs_shell(text: str) -> bool:
    """Lines that only set variables may come before the command, and its own lines may break."""
    found, command_indent = False, None
    for word in written_words(text):
        _check_typography(re.split("['\"]", word.text)[0])  # within quotes it is text
        for piece in word.pieces:
            name = piece["bare"] or piece["braced"] or ""
            quoted = re.sub(r"\\.", "", piece["double"] or "")
            found |= bool(piece["operator"] or piece["shell"] or _only_a_shell_has(name))
            found |= _substitutes(quoted)
        if word.starts_line and command_indent is not None:
            found |= word.indent <= command_indent and not word.text.startswith("-")
        if command_indent is None and word.text != "export" and not ASSIGNMENT.match(word.text):
            command_indent = word.indent
        if found:  # and the rest may be a here-document, or other syntax that is not read here
            return True
    return False


def _only_a_shell_has(name: str) -> bool:
    return name not in os.environ and _SHELLS_OWN.fullmatch(name) is not None


def _substitutes(quoted: str) -> bool:
    """Whether text in double quotes has more than plain variables."""
    own = any(map(_only_a_shell_has, re.findall(r"\$\{?(\w+)", quoted)))
    rest = re.sub(r"\$\{[A-Za-z_]\w*(?::?-[^}`(]*)?\}", "", quoted)
    return own or re.search(r"\$[({@*0-9]|`", rest) is not None


def _check_typography(word: str) -> None:
    if typographic := _TYPOGRAPHIC.search(word):
        plain = "--"
        if typographic[1]:
            plain = "a straight quote"
        raise NbdistError(
            f"`{word[:60]}` has the typographic {typographic[1] or typographic[2]}, as text that "
            f"was copied from a web page or a chat may: type {plain} in its place."
        )
