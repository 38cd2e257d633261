"""Tab completion of the magics' options, of stage names, and of the ranks' own names."""

import contextlib
import re
from typing import Any

from IPython.core import completer

from nbdist.api import runs
from nbdist.cli.options import parse
from nbdist.cluster.breakpoints import MOMENTS
from nbdist.cluster.stage_names import stage_names
from nbdist.errors import NbdistError
from nbdist.magics.base import PARSERS
from nbdist.magics.cells import DIST, parse_ranks
from nbdist.protocol.stages import STAGES

PATIENCE = 2.0  # seconds


def register_completion(shell: Any) -> None:
    for name in PARSERS:
        for prefix in ("%", "%%"):
            shell.set_hook("complete_command", _complete, str_key=prefix + name)
    if hasattr(completer, "context_matcher"):  # from IPython 8.6, which shows a matcher the cell
        shell.Completer.custom_matchers.append(completer.context_matcher()(complete_on_ranks))


def complete_on_ranks(context: Any) -> dict[str, Any]:
    """In a `%%dist` cell or after `%dist_compare`, the kernel's own names would be wrong."""
    lines, cluster = context.full_text.lstrip().split("\n"), runs.latest()
    header, text = lines[0].split(), context.text_until_cursor
    in_cell = header[:1] == ["%%dist"] and not text.lstrip().startswith("%%dist")
    in_line = re.match(r"\s*%dist_(compare\s|break\s.*\bif\s)", text)
    if cluster is None or not (in_cell or in_line) or _is_in_string(text):
        return {"completions": []}
    ranks, up = None, 0
    with contextlib.suppress(NbdistError):
        if in_cell:
            options = parse(DIST, [word for word in header[1:] if word not in ("-h", "--help")])[0]
            ranks, up = parse_ranks(options.ranks), max(0, options.up)
    with cluster.lock:
        able = [r for r in cluster.state.ranks if r.alive and (ranks is None or r.rank in ranks)]
        first = [rank.rank for rank in sorted(able, key=lambda rank: rank.busy)[:1]]
    request = cluster.peek("complete", first, PATIENCE, text=text, up=up)
    names = [name for reply in request.replies.values() for name in reply.value or ()]
    typed = re.split(r"\W", text)[-1]
    start = context.token.removesuffix(typed)
    return {
        "completions": [completer.SimpleCompletion(start + name) for name in names],
        "suppress": True,
    }


def _is_in_string(text: str) -> bool:
    """There IPython completes file names."""
    return bool(text.count('"') % 2 or text.count("'") % 2)


def _complete(_: Any, event: Any) -> list[str] | None:
    """None leaves the word to IPython, which completes file names."""
    parser = PARSERS[event.command.lstrip("%")]
    words = event.text_until_cursor.split(" ")
    if len(words) == 1:  # still in the magic's own name
        return None
    actions = parser._option_string_actions
    if words[-1].startswith("-"):
        choices = list(actions)
    elif words[-2] in actions and actions[words[-2]].choices:
        choices = list(actions[words[-2]].choices or ())
    elif any(action.metavar == "WHERE" for action in parser._actions):
        choices = [moment for moment in MOMENTS if moment.startswith(words[-1])]
        if not choices or len(words) > 2:
            return None
    elif any(action.metavar == "STAGE" for action in parser._actions):
        cluster = runs.latest()
        if cluster:
            choices = stage_names(cluster.spec, cluster.state)
        else:
            choices = list(STAGES)
    else:
        return None
    # IPython replaces only its own idea of the word, which may start after a dash.
    cut = len(words[-1]) - len(event.symbol)
    return [choice[cut:] for choice in choices if choice.startswith(words[-1])]
