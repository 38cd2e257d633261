"""`nbdist attach` puts this folder first on PYTHONPATH, so that every Python of a job runs this."""

import contextlib
import importlib.machinery
import importlib.util
import os
import sys


def _run_the_hidden_one() -> None:
    here = os.path.dirname(__file__)  # noqa: PTH120
    sys.path[:] = [folder for folder in sys.path if folder != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", sys.path)
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


try:
    _run_the_hidden_one()
finally:
    with contextlib.suppress(ImportError, SyntaxError):  # another Python, without nbdist
        from nbdist.rank.attach import arm

        arm()
