"""Tab completion of the magics' options and of stage names."""

from typing import Any

from nbdist.api import runs
from nbdist.cluster.breakpoints import MOMENTS
from nbdist.cluster.stage_names import stage_names
from nbdist.magics.base import PARSERS
from nbdist.protocol.stages import STAGES


def register_completion(shell: Any) -> None:
    for name in PARSERS:
        for prefix in ("%", "%%"):
            shell.set_hook("complete_command", _complete, str_key=prefix + name)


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
