"""Every command in a fix can be pasted as it is.

The fixes are read from the source, so that those of rules that no test sets off count too.
"""

import ast
import itertools
import re
import subprocess
from pathlib import Path

import pytest
from IPython.core.interactiveshell import InteractiveShell

import nbdist
from nbdist import NbdistError
from nbdist.bisection.parameter import Range
from nbdist.cli.options import HelpShown, launch_options, parse
from nbdist.diagnose.causes import CAUSES
from nbdist.diagnose.shared.memory import use_gpus
from nbdist.launching import LaunchOptions, resolve, split_line
from nbdist.launching.shell_words import ASSIGNMENT
from nbdist.magics.base import PARSERS
from nbdist.protocol.stages import STAGES

PACKAGE = Path(nbdist.__file__).parent
ADVISERS = ("diagnose", "bisection", "launching/devices.py", "operations/collectives_check.py")
HOLE = "\0"
PLACEHOLDER = re.compile(r"(?<![\w=])[A-Z]{3,}(?![\w=])|\.\.\.|…|<\w+>")
OUR_OPTION = r"(?:-n|--env|--device|--memory-limit|--hang-timeout|--nnodes|--listen|--srun)"
VALUE = r"""(?:"[^"]*"|[^\s`]*[^\s`.,;:])"""
LAUNCH_WORDS = re.compile(rf"(?<![\w-])(?:{OUR_OPTION} |[A-Z][A-Z_0-9]+=){VALUE}")
PROGRAMS = ("nvidia-smi", "dmesg", "pip", "ulimit", "ibstat")


@pytest.fixture(autouse=True)
def notebook(project):
    nbdist.load_ipython_extension(InteractiveShell())


def texts_in(node):
    """The strings of a module, with a hole for each of an f-string's values."""
    if isinstance(node, ast.JoinedStr):
        yield "".join(part.value if is_text(part) else HOLE for part in node.values)
    elif is_text(node):
        yield node.value
    elif not (isinstance(node, ast.Expr) and is_text(node.value)):  # a docstring
        for child in ast.iter_child_nodes(node):
            yield from texts_in(child)


def is_text(node):
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def written_advice():
    paths = [PACKAGE / name for name in ADVISERS]
    files = [file for path in paths for file in (path.rglob("*.py") if path.is_dir() else [path])]
    files = [file for file in files if file.parent.name != "causes"]
    return [text for file in files for text in texts_in(ast.parse(file.read_text()))]


def catalogue_advice():
    for cause in CAUSES.values():
        yield from (*cause.fixes, cause.next_step, *(sign.fix for sign in cause.signs if sign.fix))


def check_magic(line):
    name, _, arguments = line.lstrip("%").partition(" ")
    if PLACEHOLDER.search(arguments):
        raise NbdistError("it has a placeholder")
    if name == "dist_compare":
        ast.parse(arguments, mode="eval")
        return
    try:
        options, rest = parse(PARSERS[name], split_line(arguments))
    except HelpShown:
        return
    if rest or getattr(options, "stage", None) not in (None, *STAGES):
        raise NbdistError("it has a word too many")
    if name == "dist_bisect":
        Range.parse(options.range)


def check_launch(words):
    """As they come in the text, between `%dist_launch` and the script."""
    options, rest = parse(PARSERS["dist_launch"], split_line(" ".join(words)))
    launch_options(options)
    if not all(map(ASSIGNMENT.match, rest)) or any(word.endswith("=") for word in words):
        raise NbdistError("the launch would take these words for its script")


def check(text):
    for code in re.findall("`([^`]+)`", text):
        if code.startswith("%"):
            check_magic(code)
        elif re.match(OUR_OPTION, code) and PLACEHOLDER.search(code):
            raise NbdistError("it has a placeholder")
        elif code.startswith("torchrun "):
            resolve(f"{code} train.py", LaunchOptions(device="cpu"))
        elif code.startswith(PROGRAMS):
            subprocess.run(["bash", "-n", "-c", code], check=True)
    check_launch(LAUNCH_WORDS.findall(re.sub("`%[^`]+`", "", text)))


def refusal(text):
    """None if it can be pasted with a number, or with nothing, in each hole of its commands."""
    if not re.search(rf"`|=|{OUR_OPTION}", text):
        return None
    first, *pieces = text.split(HOLE)
    for values in itertools.product(("2", ""), repeat=len(pieces)):
        try:
            return check(first + "".join(map(str.__add__, values, pieces)))
        except (NbdistError, KeyError, SyntaxError) as error:
            problem = f"{text!r}: {error}"
    return problem


def test_the_catalogue():
    assert list(filter(None, map(refusal, catalogue_advice()))) == []


def test_the_rules_the_doctor_and_the_searches():
    texts = written_advice()
    assert sum("`%dist_" in text for text in texts) > 10
    assert list(filter(None, map(refusal, texts))) == []


@pytest.mark.parametrize(
    "text",
    [
        "Use what is free: CUDA_VISIBLE_DEVICES=0,2 with -n 2.",
        "`%dist_doctor COMMAND` checks it.",
        "`%dist_restart -n 2`",
        "`%dist_bisect batch_size`",
        "`%dist_explain_it`",
        f"Set it with `--env {HOLE}=...`.",
    ],
)
def test_advice_that_cannot_be_pasted_is_noticed(text):
    assert refusal(text)


@pytest.mark.parametrize("by_bus", [False, True])
def test_the_advice_to_move_wins_over_the_commands_own_choice(by_bus):
    advised = use_gpus([0, 2], by_bus=by_bus).split("`")[1]
    own = "CUDA_VISIBLE_DEVICES=0,1,2,3 torchrun --nproc-per-node 4 train.py"
    options, command = parse(PARSERS["dist_launch"], split_line(f"--device cpu {advised} {own}"))
    spec = resolve(command, launch_options(options))
    assert (spec.nproc, spec.env["CUDA_VISIBLE_DEVICES"]) == (2, "0,2")
    assert ("CUDA_DEVICE_ORDER" in spec.env) == by_bus
