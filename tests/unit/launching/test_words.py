import shlex
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbdist.errors import NbdistError
from nbdist.launching import parse_size, split_line


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("""a 'b c' "d \\"e\\"" f\\ g ''""", ["a", "b c", 'd "e"', "f g", ""]),
        ("a \\\n  b \\\r\n  c \\  \n d \\", ["a", "b", "c", "d"]),
        ("a \\ --flag", ["a", "--flag"]),
        ("a run#1 # it's | a comment\n b", ["a", "run#1", "b"]),
        ("""--json '{"a": "$x|y"}' *.txt""", ["--json", '{"a": "$x|y"}', "*.txt"]),
        ("~/a/ '~/b' C=~/c", [f"{Path.home()}/a/", "~/b", f"C={Path.home()}/c"]),
        ('$ARGS "$ARGS" A=$ARGS ${ARGS}x', ["-n", "2", "-n 2", "A=-n 2", "-n 2x"]),
        ("${UNSET:-29500} \\$UNSET 5$", ["29500", "$UNSET", "5$"]),
        ("MYPATH=src:$MYPATH", ["MYPATH=src:"]),
    ],
)
def test_words(monkeypatch, line, words):
    monkeypatch.setenv("ARGS", "-n 2")
    assert split_line(line) == words


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("train.py 2>&1 | tee log", "`2>&1 | tee log`"),
        ("cd src && torchrun a.py", "`&& torchrun a.py`"),
        ("train.py; touch made", "`; touch made`"),
        ("train.py --n $(nproc)", "`$(nproc)`"),
        ('train.py "`date`"', "`date`"),
        ("train.py --out $UNSET/model", "$UNSET is not set"),
        ("train.py --model $MODEL_PATH --lr 1", "$MODEL_PATH is not set"),
        ("train.py 'open", "never closed"),
    ],
)
def test_what_needs_a_shell_is_named(line, named):
    with pytest.raises(NbdistError) as refusal:
        split_line(line)
    assert named in str(refusal.value)


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.text()))
def test_quoted_words_come_back_unchanged(words):
    assert split_line(shlex.join(words)) == words


def test_sizes():
    sizes = {
        "600MiB": 600 * 2**20,
        "1.5 g": 3 * 2**29,
        "2GB": 2 * 10**9,
        "512B": 512,
        "2097152": 2**21,
        "1Ki": 1024,
    }
    assert {text: parse_size(text) for text in sizes} == sizes
    for text in ("", "-1GiB", "1,5GiB", "nan", "2 cows"):
        with pytest.raises(NbdistError, match="not a size"):
            parse_size(text)


@pytest.mark.parametrize("size", ["24", " 24576 ", "1.5", 80])
def test_a_bare_number_too_small_to_be_bytes_needs_its_unit(size):
    with pytest.raises(NbdistError, match=f"add the unit, as in {str(size).strip()}GiB"):
        parse_size(size)
