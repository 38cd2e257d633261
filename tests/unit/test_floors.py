import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_oldest_versions_that_are_tested_are_those_that_are_declared():
    floors = dict(re.findall(r'"([\w-]+)>=([\d.]+)', (ROOT / "pyproject.toml").read_text()))
    pins = re.findall(r"^([\w-]+)==([\d.]+)$", (ROOT / "tests/oldest.txt").read_text(), re.M)
    del floors["ray"]  # `make test-oldest` does not install it
    assert dict(pins) == floors
