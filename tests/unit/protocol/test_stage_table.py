"""A stage is one entry in one table, and no other file can misspell its name."""

import re
from pathlib import Path

import nbdist
from nbdist.protocol.stages import STAGES
from nbdist.rank.core.stage_facts import READERS

NAMES_A_STAGE = re.compile(
    r"""(?:stages\.(?:running|begin|abandon|is_open)\(|\bstage(?:=| == | != ))"(\w+)"|"""
    r'"(\w+)" (?:not )?in [\w.]*completed\b'
)


def test_every_stage_that_the_source_names_is_in_the_table():
    sources = (file.read_text() for file in Path(nbdist.__file__).parent.rglob("*.py"))
    named = {"".join(found) for text in sources for found in NAMES_A_STAGE.findall(text)}
    assert "first_backward" in named
    positions = {"startup", "training", *(f"after_{name}" for name in STAGES)}
    assert named - positions <= STAGES.keys()
    assert READERS.keys() <= STAGES.keys()
