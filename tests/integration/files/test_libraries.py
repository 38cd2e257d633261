"""What transformers, peft and accelerate save and load."""

from pathlib import Path

import pytest

from tests.support import launch, marked_line, rerun

SCRIPT = Path(__file__).with_name("hub_script.py")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with launch(SCRIPT, "healthy", tmp_path_factory.mktemp("hub"), warm=True) as cluster:
        yield cluster


def test_saves_resumes_and_partial_loads_are_ok(cluster):
    cluster.resume()
    assert cluster.why().outcome == "ok", cluster.why()
    assert not [notice for notice in cluster.state.notices if "switched off" in notice]


@pytest.mark.parametrize(
    ("name", "cause", "advice"),
    [
        ("compiled_model", "weights-not-loaded", "Strip the prefix `_orig_mod.`"),
        ("compiled_adapter", "weights-not-loaded", "Strip the prefix `_orig_mod.`"),
        ("no_barrier", "file-race", "Put a barrier between"),
    ],
)
def test_a_fault_that_the_healthy_script_avoids_is_named(cluster, tmp_path, name, cause, advice):
    verdict = rerun(cluster, SCRIPT, name, tmp_path)
    assert (verdict.cause, verdict.location.line) == (cause, marked_line(SCRIPT, f"<- {name}"))
    assert advice in verdict.fixes[0]
