"""Makes nbdist importable in an environment that does not have it, without installing anything."""

import contextlib
import hashlib
import os
import sys
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

# What a rank imports. The compiled ones load only in the same version of Python.
RANK_PACKAGES = ("nbdist", "msgspec", "psutil", "cloudpickle")


def own_path() -> str:
    """This process's `sys.path`, for a child that has to import the same nbdist."""
    return ":".join(entry for entry in sys.path if Path(entry).is_absolute())


def link_packages(folder: Path, names: Iterable[str] = RANK_PACKAGES) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        with contextlib.suppress(FileExistsError):
            (folder / name).symlink_to(_location(name))


def lent_folder(names: list[str]) -> Path:
    """For PYTHONPATH. It has links to these packages, and none that could hide the user's own."""
    key = hashlib.sha256(os.fsencode(":".join(map(_location, names)))).hexdigest()[:16]
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    folder = Path(cache, "nbdist", f"lent-{key}")
    link_packages(folder, names)
    return folder


def _location(name: str) -> str:
    spec = find_spec(name)
    assert spec is not None and spec.submodule_search_locations
    return next(iter(spec.submodule_search_locations))
