"""What watching a healthy run does to its GPUs, counted beside the same script under torchrun."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.standins.gpu import counters
from tests.support import TORCHRUN, launch

pytestmark = [pytest.mark.gpu(count=2), pytest.mark.simulated]

SCRIPT = Path(__file__).parent / "scripts" / "counted.py"
FINDS_COUNTERS = {"PYTHONPATH": str(Path(__file__).parents[3])}


def results(folder):
    found = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in (0, 1)]
    for result in found:
        result["contexts"] = counters.contexts(result.pop("pid"))
    return found


@pytest.mark.parametrize(
    ("loop", "binding"),
    [
        pytest.param("ddp", "set_device", marks=pytest.mark.exhaustive),
        pytest.param("ddp", "unbound", marks=pytest.mark.exhaustive),
        pytest.param("trainer", "set_device", marks=pytest.mark.exhaustive),
        ("trainer", "unbound"),
    ],
)
def test_no_wait_is_added_after_the_first_step_and_no_context(loop, binding, tmp_path_factory):
    plain, watched = (tmp_path_factory.mktemp(name) for name in ("plain", "watched"))
    command = [SCRIPT, loop, binding]
    subprocess.run([*TORCHRUN, *command, plain], env=os.environ | FINDS_COUNTERS, check=True)
    with launch(*command, watched, device="cuda", env=FINDS_COUNTERS) as cluster:
        cluster.resume()
        assert (cluster.state.status, cluster.why().outcome) == ("finished", "ok"), cluster.why()
        assert not [notice for notice in cluster.state.notices if "switched off" in notice]
    assert results(watched) == results(plain)
    assert [result["contexts"] for result in results(watched)] == [{0}, {1}]
