import pytest


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """A working directory with a script, and no settings of the person who runs the tests."""
    (tmp_path / "train.py").write_text("print('training')\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    for name in ("OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES", "GLOO_SOCKET_IFNAME"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path
