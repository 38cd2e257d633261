import socket

import pytest

from tests.unit.launching.conftest import project

__all__ = ["project"]


@pytest.fixture
def held_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server.getsockname()[1]
