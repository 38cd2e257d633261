"""Keeps torch.compile away from our hooks, which run as plain Python after a graph break."""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import nbdist.rank

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def skip_our_files(rules: Any) -> None:
    rules.SKIP_DIRS.append(str(Path(nbdist.rank.__file__).parent))
    rules._recompile_re()


def uncompiled(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Also skip what it calls. `torch.compiler.disable` would spend seconds importing dynamo."""

    @functools.wraps(function)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        switch = getattr(sys.modules.get("torch._dynamo.eval_frame"), "set_eval_frame", None)
        if switch is None:
            return function(*args, **kwargs)
        callback = switch(None)
        if callback is None:  # as it is outside compiled code
            return function(*args, **kwargs)
        try:
            return function(*args, **kwargs)
        finally:
            switch(callback)

    return wrapper
