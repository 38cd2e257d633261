import functools
import os
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support import launch

# Not in the environment itself, where accelerate would import it in every other test's ranks.
DEEPSPEED = Path(sys.prefix, "deepspeed", "site-packages")
RAW = Path(__file__).with_name("scripts") / "raw.py"
TRAINER = RAW.with_name("trainer.py")


@pytest.fixture(scope="module")
def cluster_for(tmp_path_factory):
    """One warm cluster for each script and device, working in a folder of its own."""
    if not DEEPSPEED.is_dir():
        pytest.skip("needs DeepSpeed, which `make install` puts beside the environment's packages")
    with pytest.MonkeyPatch.context() as patch, ExitStack() as clusters:
        patch.setenv("PYTHONPATH", str(DEEPSPEED), prepend=os.pathsep)
        patch.chdir(tmp_path_factory.mktemp("deepspeed"))

        @functools.cache
        def cluster_for(script, device):
            return clusters.enter_context(launch(script, device=device, warm=True))

        yield cluster_for
