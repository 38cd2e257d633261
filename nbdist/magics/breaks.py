"""The magic that sets, lists and removes breakpoints."""

import re
import shlex

from IPython.core.magic import line_magic, magics_class

from nbdist.cli.options import parse
from nbdist.errors import NbdistError
from nbdist.magics.base import DistMagics, documented_by, magic_parser
from nbdist.magics.cells import parse_ranks
from nbdist.magics.lines import fill_in
from nbdist.protocol.breakpoints import breakpoints_text

BREAK = magic_parser(
    "%dist_break [WHERE [-r RANKS] [if EXPR]] [--clear [N]]",
    "Set a breakpoint. EXPR is evaluated in your frame. When one rank stops, the others stop too. "
    "Alone, it lists the breakpoints.",
    "%dist_break train.py:41 -r 2 if loss > 5",
)
BREAK.add_argument(
    "where",
    nargs="?",
    metavar="WHERE",
    help="FILE:LINE, step (the end of any optimizer step), step:N, eval, save, spike (of the loss) "
    "or suspect (a silent fault is found)",
)
BREAK.add_argument("-r", "--ranks", metavar="RANKS", help="as in 0,2-3 (default: all)")
BREAK.add_argument(
    "--clear", nargs="*", type=int, metavar="N", help="remove that breakpoint, or all"
)

# The condition is Python, so it is not split into words. A quoted path may have an `if` in it.
_CONDITION = re.compile(r"""((?:"[^"]*"|'[^']*'|[^"'])*?)(?:^|\s)if(?![\w./-])(.*)""", re.DOTALL)


@magics_class
class BreakMagics(DistMagics):
    @line_magic
    @documented_by(BREAK)
    def dist_break(self, line: str) -> None:
        condition = None
        if parts := _CONDITION.fullmatch(line):
            line, condition = parts[1], self._filled_in(parts[2])
        options, rest = parse(BREAK, self._words(line))
        if rest:
            raise NbdistError(
                f"%dist_break does not take {rest[0]!r}. WHERE is one word, as in step:500 or "
                "train.py:41, and a condition follows `if`."
            )
        cluster = self.cluster
        if options.where is not None:
            if options.clear is not None:
                raise NbdistError("Either set a breakpoint or --clear one; %dist_break lists them.")
            number = cluster.break_at(options.where, condition, parse_ranks(options.ranks))
            print(*(point for point in cluster.state.breakpoints if point.number == number))
            return
        if condition is not None or options.ranks is not None:
            raise NbdistError("Say where to stop first, as in %dist_break step if loss > 5.")
        if options.clear is not None:
            for number in options.clear or [None]:
                cluster.clear_breaks(number)
        print(breakpoints_text(cluster.state.breakpoints))

    def _words(self, line: str) -> list[str]:
        """A cell may be named as nbdist shows it, and `>` is no shell's here."""
        assert self.shell is not None
        line = re.sub(r"<cell (In\[\d+\])>", r"\1", fill_in(line, self.shell.user_ns))
        try:
            return shlex.split(line)
        except ValueError:
            raise NbdistError(f"A quote is not closed in {line!r}.") from None

    def _filled_in(self, condition: str) -> str:
        assert self.shell is not None
        variables = self.shell.user_ns
        return re.sub(
            r"\{([A-Za-z_]\w*)\}", lambda name: str(variables.get(name[1], name[0])), condition
        )
