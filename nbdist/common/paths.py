"""Paths as users type them."""

import os
from pathlib import Path


def expanded(path: str | os.PathLike[str]) -> Path:
    """As a shell reads it. `Path.expanduser` raises for `~name` if there is no such user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
