"""Logs from public bug reports. They are kept outside the repository, so these tests may skip.

NBDIST_TESTS_PUBLIC_LOGS names their folder, which lists them in an index.jsonl.
"""

import json
import os
from pathlib import Path

import pytest

from nbdist.diagnose.logs import explain
from tests.unit.diagnose.logs.manglings import BY_LAUNCHERS, BY_PASTING

BESIDE_THE_CLONE = Path(__file__).parents[5] / "shared" / "logs"
FOLDER = Path(os.environ.get("NBDIST_TESTS_PUBLIC_LOGS", BESIDE_THE_CLONE))
INDEX = FOLDER / "index.jsonl"
CASES = list(map(json.loads, INDEX.read_text().splitlines())) if INDEX.exists() else []

pytestmark = [
    pytest.mark.outside_data,
    pytest.mark.parametrize("case", CASES, ids=[case["log"] for case in CASES]),
]


def test_gives_the_expected_answer(case):
    verdict = explain(FOLDER / case["log"])
    assert verdict.cause in (case["cause"], *case["also_accept"])
    assert case["rank"] is None or verdict.ranks[:1] == [case["rank"]]
    assert case["stage"] in (None, verdict.stage)


def test_a_further_mangling_keeps_the_cause(case):
    log = (FOLDER / case["log"]).read_text()
    causes = {
        name: explain(text=how(log)).cause for name, how in (BY_LAUNCHERS | BY_PASTING).items()
    }
    fair = (case["cause"], *case["also_accept"])
    assert {name: cause for name, cause in causes.items() if cause not in fair} == {}
