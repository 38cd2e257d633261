import pytest

from tests.integration.files.cases import script
from tests.support import shared_clusters, write_script


@pytest.fixture(scope="package")
def cluster_on(tmp_path_factory):
    first = write_script(tmp_path_factory.mktemp("files"), script(""))
    with shared_clusters(first, warm=True) as cluster_on:
        yield cluster_on


@pytest.fixture
def cluster(cluster_on, device):
    return cluster_on(device)
