import functools
from contextlib import ExitStack

import pytest

from tests.integration.memory.trained import SCRIPT, Trainings
from tests.support import launch, write_script


@pytest.fixture(scope="package")
def trainings_on(tmp_path_factory):
    """Gives a device's `Trainings`, and launches its ranks only once."""
    script = write_script(tmp_path_factory.mktemp("trained"), SCRIPT)
    with ExitStack() as clusters:

        @functools.cache
        def start(device):
            cluster = launch(script, "fsdp2", 8, "none", warm=True, device=device)
            clusters.enter_context(cluster).resume()
            return Trainings(cluster, script)

        yield start


@pytest.fixture
def trainings(trainings_on):
    return trainings_on("cpu")


@pytest.fixture
def either(trainings_on, device):
    """`trainings` on each device. On GPUs its ranks end with the test, and leave them empty."""
    yield (trainings := trainings_on(device))
    if device == "cuda":
        trainings.cluster.release()
