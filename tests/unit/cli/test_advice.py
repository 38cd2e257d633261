import re

import pytest

from nbdist.cli import COMMANDS
from nbdist.cli.advice import IN_A_NOTEBOOK, for_terminal, in_terminal_terms
from nbdist.cli.output import without_output_options
from nbdist.diagnose.causes import CAUSES
from nbdist.protocol.verdict import Verdict

LAUNCH = ["-n", "2", "train.py", "--pwd", "made-up-9921"]


def test_every_cause_is_advised_with_commands_that_exist():
    for cause in CAUSES.values():
        fixes = [*cause.fixes, f"Next: {cause.next_step}"]
        advised = for_terminal(Verdict(outcome="failed", summary="", fixes=fixes)).fixes
        assert advised[-1].startswith("Next: ")
        assert "%dist" not in " ".join(advised)
        assert set(re.findall(r"`nbdist (\w+)", " ".join(advised))) <= set(COMMANDS)


@pytest.mark.parametrize(
    ("in_a_notebook", "in_a_terminal"),
    [
        (
            "Fix train.py:3, then run `%dist_restart`. `%%dist -r 1` runs in its frame.",
            "Fix train.py:3, then run it again.",
        ),
        (
            "`%dist_restart first_forward --env A=1`, then `%dist_continue` finds the line.",
            "`nbdist run --env A=1 -n 2 train.py --pwd ***` finds the line.",
        ),
        (
            "Next: `%dist_memory` shows what is held, and `%dist_bisect size=1..8` what fits.",
            "Next: `nbdist bisect size=1..8 -n 2 train.py --pwd ***` what fits.",
        ),
        ("Free 2 GiB or more; `%dist_memory` shows what is held.", "Free 2 GiB or more."),
        ("Use 100% of the data; shuffle it.", "Use 100% of the data; shuffle it."),
    ],
)
def test_a_fix_names_the_terminals_own_commands(in_a_notebook, in_a_terminal):
    assert in_terminal_terms(in_a_notebook, LAUNCH) == in_a_terminal


def test_what_needs_a_notebook_says_so_once_also_in_further_findings():
    fixes = ["Seed it.", "`%dist_compare model` shows it.", "`%dist_stacks` shows where."]
    finding = Verdict(outcome="suspect", summary="", fixes=fixes)
    verdict = for_terminal(Verdict(outcome="suspect", summary="", also=[finding]))
    assert verdict.also[0].fixes == ["Seed it.", IN_A_NOTEBOOK]


def test_the_scripts_own_options_stay_in_the_advised_command():
    command = ["train.py", "--json"]
    words = ["--json", "-n", "2", "--report", "a.md", *command]
    assert without_output_options(words, command) == ["-n", "2", *command]
