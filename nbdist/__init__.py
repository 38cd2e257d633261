"""A Jupyter debugger for distributed PyTorch.

In a notebook, `%load_ext nbdist` adds the magics. Each of them is also a call here.
"""

import importlib
from typing import TYPE_CHECKING, Any

from nbdist.errors import NbdistError, RankError
from nbdist.protocol.version import __version__

if TYPE_CHECKING:
    from nbdist.api.cluster import Cluster
    from nbdist.api.diffs import diff
    from nbdist.api.runs import current, doctor, launch, open_run, report, watch
    from nbdist.api.searches import bisect
    from nbdist.estimation.estimates import estimate
    from nbdist.inspection.files import explain
    from nbdist.inspection.watching import inspect_job
    from nbdist.protocol.verdict import Verdict
    from nbdist.rank.attach import attach
    from nbdist.rank.stage import stage

# Every rank imports this package, so each name is loaded only when it is first used.
_HOMES = {
    "Cluster": "nbdist.api.cluster",
    "Verdict": "nbdist.protocol.verdict",
    "attach": "nbdist.rank.attach",
    "bisect": "nbdist.api.searches",
    "current": "nbdist.api.runs",
    "diff": "nbdist.api.diffs",
    "estimate": "nbdist.estimation.estimates",
    "explain": "nbdist.inspection.files",
    "inspect_job": "nbdist.inspection.watching",
    "doctor": "nbdist.api.runs",
    "launch": "nbdist.api.runs",
    "open_run": "nbdist.api.runs",
    "report": "nbdist.api.runs",
    "stage": "nbdist.rank.stage",
    "watch": "nbdist.api.runs",
}

__all__ = [
    "Cluster",
    "NbdistError",
    "RankError",
    "Verdict",
    "__version__",
    "attach",
    "bisect",
    "current",
    "diff",
    "doctor",
    "estimate",
    "explain",
    "inspect_job",
    "launch",
    "open_run",
    "report",
    "stage",
    "watch",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'nbdist' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__


def load_ipython_extension(shell: Any) -> None:
    from nbdist.machine.garbage import collector_paused

    with collector_paused():
        from nbdist.magics import register

    register(shell)
