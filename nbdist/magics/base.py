"""What the magics share: their parsers, and the notebook's cluster."""

import argparse
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from IPython.core.magic import Magics, no_var_expand

from nbdist.api import runs
from nbdist.cli.options import HelpShown, Parser, parse
from nbdist.cluster import ClusterCore
from nbdist.errors import NbdistError
from nbdist.launching import split_line
from nbdist.magics.lines import fill_in, read_line

Method = TypeVar("Method", bound=Callable[..., Any])

PARSERS: dict[str, Parser] = {}  # by the magic's name, for Tab completion


def magic_parser(usage: str, description: str, example: str) -> Parser:
    name = usage.split()[0]
    parser = Parser(
        prog=name,
        usage=usage.replace("%", "%%"),
        description=description,
        epilog=f"example: {example}",
    )
    PARSERS[name.lstrip("%")] = parser
    return parser


def add_replace_option(parser: Parser) -> None:
    parser.add_argument(
        "--replace", action="store_true", help="end the current run even if it is still going"
    )


def documented_by(parser: Parser) -> Callable[[Method], Method]:
    """Put it below `@line_magic`: `%name?` and `--help` then show the parser's help."""

    def decorate(method: Method) -> Method:
        @functools.wraps(method)
        def magic(*args: Any, **kwargs: Any) -> Any:
            try:
                return method(*args, **kwargs)
            except HelpShown:
                return None

        magic.__doc__ = parser.format_help()
        # IPython would evaluate anything in braces, and so rewrite JSON arguments.
        return cast(Method, no_var_expand(magic))

    return decorate


class DistMagics(Magics):
    @property
    def cluster(self) -> ClusterCore:
        return runs.launched()

    def parse_command(
        self, parser: Parser, line: str
    ) -> tuple[argparse.Namespace, str | list[str]]:
        """Our options, and COMMAND. `{name}` stands for the notebook's variable."""
        assert self.shell is not None
        return read_line(parser, line, self.shell.user_ns)

    def parse_words(self, parser: Parser, line: str) -> tuple[argparse.Namespace, list[str]]:
        assert self.shell is not None
        return parse(parser, split_line(fill_in(line, self.shell.user_ns)))

    def parse(self, parser: Parser, line: str) -> argparse.Namespace:
        options, rest = self.parse_words(parser, line)
        if rest:
            raise NbdistError(
                f"{parser.prog} does not take {rest[0]!r} (see {parser.prog} --help)."
            )
        return options
