"""Reads a breakpoint as the user gives it, and says what is wrong with it."""

import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import cast

from nbdist.cluster.planning import check_ranks
from nbdist.common.wording import did_you_mean
from nbdist.errors import NbdistError
from nbdist.launching import LaunchSpec
from nbdist.machine.source_lines import find_file, locate
from nbdist.protocol.breakpoints import Breakpoint, Kind, Line
from nbdist.state import RunState

MOMENTS = ("step", "eval", "save", "spike", "suspect")

_FORMS = "FILE:LINE, step, step:N, eval, save, spike or suspect"


def read_place(where: object, find_line: Callable[[str, int], Line]) -> Breakpoint:
    """A breakpoint that has no number yet."""
    if not isinstance(where, str):
        raise NbdistError(f"A breakpoint is at {_FORMS}, not {where!r}.")
    where = where.strip()
    if where in MOMENTS:
        return Breakpoint(0, cast(Kind, where))
    numbered = re.fullmatch(r"(.+):(-?[0-9]{1,15})", where)
    if numbered is None:
        hint = did_you_mean(where, MOMENTS) or "."
        raise NbdistError(f"A breakpoint is at {_FORMS}, not {where!r}{hint}")
    name, number = numbered[1], int(numbered[2])
    if name != "step":
        return Breakpoint(0, "line", line=find_line(name, number))
    if number < 1:
        raise NbdistError(f"Steps count from 1, so there is no step {number}.")
    return Breakpoint(0, "step", step=number)


def read_condition(condition: object) -> str | None:
    if condition is None:
        return None
    if not isinstance(condition, str):
        raise NbdistError(f'A condition is given as text, as in "loss > 5", not {condition!r}.')
    try:
        compile(condition.strip(), "<condition>", "eval")
    except (SyntaxError, ValueError) as error:
        why = getattr(error, "msg", error)
        raise NbdistError(f"The condition {condition!r} is not an expression: {why}.") from None
    return condition.strip()


def read_ranks(ranks: Iterable[int] | None, state: RunState) -> tuple[int, ...] | None:
    if ranks is None:
        return None
    return tuple(check_ranks(ranks, state, may_come=not state.ranks))


def locate_here(spec: LaunchSpec, name: str, line: int) -> Line:
    """For when there is no rank to ask."""
    folders = [spec.cwd, str(Path(spec.cwd, spec.program.target).parent), *sys.path]
    return locate(find_file(name, folders), line)
