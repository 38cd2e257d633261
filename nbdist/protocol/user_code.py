"""Whose code is it: the user's, a library's, or nbdist's?"""

import functools
import linecache
import os
import re
import sysconfig

from nbdist.protocol.records import Frame

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep  # noqa: PTH120
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = re.compile(
    r"/(site|dist)-packages/|/lib/python3\.\d+t?/|/torchinductor_|/transformers_modules/"
    r"|/_remote_module_non_scriptable\.py"  # torch 2.6 writes it to a temporary folder on import
)
_scripts: set[str] = set()


def claim(script: str) -> None:
    """Count the launched script as the user's even if it is installed, like trl's `sft.py`."""
    _scripts.add(script)
    is_users.cache_clear()


def is_plumbing(file: str) -> bool:
    """Whether frames of this file are left out of every stack that is shown."""
    return (file.startswith(_OURS) and file not in _scripts) or file.startswith(
        ("<frozen importlib", "<frozen runpy", "<nbdist", "<string>")
    )


@functools.cache
def is_users(file: str) -> bool:
    """Editable installs count as the user's code."""
    if file in _scripts or file.startswith("<cell"):
        return True
    if file.startswith(("<", _OURS, _STANDARD_LIBRARY)) or _INSTALLED.search(file):
        return False
    return not file.endswith(".pyx")


def frame_at(file: str, line: int | None, function: str) -> Frame:
    code = linecache.getline(file, line or 0).strip()[:200]
    return Frame(file, line or 0, function, code, is_users(file))
