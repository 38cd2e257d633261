import pytest

from tests.integration.faults.catalogue import SCRIPTS
from tests.support import shared_clusters


@pytest.fixture(scope="package")
def cluster_on():
    """One node for all the scripts, so that their ranks are forked warm."""
    with shared_clusters(SCRIPTS / "list_index.py", warm=True) as cluster_on:
        yield cluster_on


@pytest.fixture
def cluster(cluster_on, device):
    return cluster_on(device)
