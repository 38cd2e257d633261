"""Fixes are written for the notebook. In a terminal they name the commands that it has."""

import re
import shlex
from collections.abc import Sequence

from msgspec.structs import replace

from nbdist.common.secrets import Secrets, secrets_in_launch
from nbdist.protocol.verdict import Verdict

IN_A_NOTEBOOK = (
    "Next: to look inside the ranks, launch the same command from a notebook. `nbdist demo` shows "
    "how."
)

# In order. COMMAND stands for the user's own launch.
_IN_A_TERMINAL = (
    (r"`%dist_attach` or `%dist_launch`", "`nbdist attach` or `%dist_launch`"),
    (r"(`%dist_launch[^`]*`), then `%dist_why`,", r"\1"),
    (
        r"`%dist_restart(?: \w+)? (--env [^`]+)`(?:, then `%dist_continue`)?",
        r"`nbdist run \1 COMMAND`",
    ),
    (r"run `%dist_restart`", "run it again"),
    (r"`%dist_bisect (\S+=[^`]+)`", r"`nbdist bisect \1 COMMAND`"),
    (r"`%dist_launch\b(?!` (?:keeps|plots))", "`nbdist run"),
    (r"`%dist_(bisect|doctor|estimate|explain|inspect)\b", r"`nbdist \1"),
)
_MAGIC = re.compile(r"`%%?dist")
_BETWEEN_CLAUSES = re.compile(r"((?<=\.) (?=[A-Z`])|; |, and (?=`))")


def for_terminal(verdict: Verdict, launch: Sequence[str] = ()) -> Verdict:
    """`launch` is the user's options and command, where they are known."""
    fixes = [in_terminal_terms(fix, launch) for fix in verdict.fixes]
    if "" in fixes:
        fixes = [fix for fix in fixes if fix]
        if not any(fix.startswith("Next: ") for fix in fixes):
            fixes.append(IN_A_NOTEBOOK)
    return replace(verdict, fixes=fixes, also=[for_terminal(v, launch) for v in verdict.also])


def in_terminal_terms(advice: str, launch: Sequence[str] = ()) -> str:
    """What only a notebook can do is left out, which may leave nothing."""
    if not _MAGIC.search(advice):
        return advice
    for pattern, replacement in _IN_A_TERMINAL:
        advice = re.sub(pattern, replacement, advice)
    advice = _without_magics(advice)
    if not launch:
        return advice
    command = Secrets(secrets_in_launch({}, launch)).mask(shlex.join(launch))
    return advice.replace(" COMMAND`", f" {command}`")


def _without_magics(advice: str) -> str:
    body = advice.removeprefix("Next: ")
    pieces = _BETWEEN_CLAUSES.split(body)
    kept = ""
    for separator, clause in zip(["", *pieces[1::2]], pieces[::2], strict=True):
        if _MAGIC.search(clause):
            continue
        if not kept:
            kept = clause
        elif separator == " ":
            kept = f"{kept.removesuffix('.')}. {clause}"
        else:
            kept += separator + clause
    if not kept:
        return ""
    return f"{advice.removesuffix(body)}{kept.removesuffix('.')}."
