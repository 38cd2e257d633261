import pytest

from tests.integration.silent.scripts import script
from tests.support import shared_clusters, write_script


@pytest.fixture(scope="package")
def cluster_on(tmp_path_factory):
    """Ranks that have run the skeleton once, so that every script made from it starts warm."""
    first = write_script(tmp_path_factory.mktemp("silent"), script())
    with shared_clusters(first, nproc=1) as cluster_on:
        yield cluster_on


@pytest.fixture
def cluster(cluster_on, device):
    return cluster_on(device)
