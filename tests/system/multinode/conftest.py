import pytest

from nbdist.machine.address_file import ADDRESS_VARIABLE
from nbdist.machine.keys import KEY_VARIABLE
from tests.system.multinode.hosts import Network


@pytest.fixture(scope="module", autouse=True)
def key(tmp_path_factory):
    """A key of the tests' own, so that no notebook of the user's is ever found."""
    with pytest.MonkeyPatch.context() as patch:
        file = tmp_path_factory.mktemp("keys") / "key"
        patch.setenv(KEY_VARIABLE, str(file))
        patch.delenv(ADDRESS_VARIABLE, raising=False)
        yield file


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    """The tests themselves run on the notebook's machine."""
    network = Network(tmp_path_factory.mktemp("hosts"))
    try:
        with network.notebook.entered():
            yield network
    finally:
        network.close()
