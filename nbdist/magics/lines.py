"""A magic's line: nbdist's own options, the notebook's variables, and the command."""

import argparse
import contextlib
import os
import re
import shlex
from collections.abc import Mapping

from nbdist.cli.options import parse
from nbdist.errors import NbdistError
from nbdist.launching import split_line
from nbdist.launching.shell_lines import needs_shell, without_prompt
from nbdist.launching.shell_words import written_words

_PLACEHOLDER = re.compile(r"(?<![${])\{([A-Za-z_]\w*)\}")
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|[^\\'"]+|.""", re.DOTALL)


def read_line(
    parser: argparse.ArgumentParser, line: str, variables: Mapping[str, object]
) -> tuple[argparse.Namespace, str | list[str]]:
    """The command is words, or text that a shell has to read."""
    line = fill_in(line, variables)
    own: list[str] = []
    for word in written_words(line):
        rest = without_prompt(line[word.start :])
        if _begins_command(parser, own, word.text):
            if needs_shell(rest):
                return parse(parser, own)[0], rest
            first, *others = split_line(rest) or [""]
            if " " in first and not os.path.exists(first):  # noqa: PTH110
                return parse(parser, [*own, *split_line(first), *others])  # a variable has the line
            return parse(parser, own + split_line(rest))
        own += split_line(word.text)
    return parse(parser, own)


def _begins_command(parser: argparse.ArgumentParser, own: list[str], word: str) -> bool:
    if word.startswith("-") and word != "-m" and own[-1:] != ["--"]:
        return False
    with contextlib.suppress(NbdistError):  # the word is some option's value
        return bool(parse(parser, [*own, "COMMAND"])[1])
    return False


def fill_in(line: str, variables: Mapping[str, object]) -> str:
    """Each `{name}` becomes text that no shell would split or run."""

    def fill(segment: re.Match[str]) -> str:
        def value(found: re.Match[str]) -> str:
            if found[1] not in variables:
                return found[0]
            text, quote = str(variables[found[1]]), segment[0][0]
            if quote in "'\"":
                return f"{quote}{shlex.quote(text)}{quote}"
            before = line[: segment.start() + found.start()]
            return _unquoted(text, starts_word=not before or before[-1].isspace())

        return _PLACEHOLDER.sub(value, segment[0])

    return _QUOTED.sub(fill, line)


def _unquoted(text: str, *, starts_word: bool) -> str:
    if starts_word and text.startswith("~/"):
        return f"~/{shlex.quote(text[2:])}"
    if starts_word and (not text or text.startswith("-")):  # a variable with some flags, or none
        with contextlib.suppress(NbdistError):
            return shlex.join(split_line(text))
    return shlex.quote(text)
