import pytest

from nbdist.machine.keys import KEY_VARIABLE


@pytest.fixture(autouse=True)
def key(tmp_path, monkeypatch):
    """The notes on live runs are beside it, so none of the user's is ever found."""
    monkeypatch.setenv(KEY_VARIABLE, str(tmp_path / "keys" / "key"))
    monkeypatch.chdir(tmp_path)
