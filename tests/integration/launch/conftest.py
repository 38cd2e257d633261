from tests.unit.launching.conftest import project

__all__ = ["project"]
