"""Whose attribute, import or keyword argument is missing, and what else its owner has."""

import ast
import difflib
import importlib.metadata
import inspect
import pkgutil
import re
import sys
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

from nbdist.protocol.evidence import MissingName
from nbdist.protocol.user_code import is_users
from nbdist.rank.introspect.syntax import around
from nbdist.rank.probes.error_context import ErrorContext
from nbdist.rank.probes.source import named_on_line

_NO_IMPORT = re.compile(r"cannot import name '(\w+)' from '([\w.]+)'")
_NO_ATTRIBUTE = re.compile(r"module '?([\w.]+)'? has no attribute '?(\w+)")
_NO_ARGUMENT = re.compile(r"([\w.]+)\(\) got an unexpected keyword argument '(\w+)'")


def missing_name(context: ErrorContext) -> Iterator[MissingName]:
    error = context.error
    if isinstance(error, ModuleNotFoundError):
        parent, _, name = (error.name or "").rpartition(".")
        yield from _in_module(context, sys.modules.get(parent), name)
    elif isinstance(error, ImportError) and (found := _NO_IMPORT.match(context.message)):
        yield from _in_module(context, sys.modules.get(found[2]), found[1])
    elif isinstance(error, AttributeError) and (found := _NO_ATTRIBUTE.match(context.message)):
        yield from _in_module(context, sys.modules.get(found[1]), found[2])
    elif isinstance(error, AttributeError) and error.name:
        if isinstance(error.obj, type):
            kind = error.obj
        else:
            kind = type(error.obj)
        offered = dir(error.obj)
        yield from _note(context, "attribute", kind.__module__, kind.__name__, error.name, offered)
    elif isinstance(error, TypeError) and (found := _NO_ARGUMENT.match(context.message)):
        callee, owner = _callee(context, found[1]), found[1].removesuffix(".__init__")
        if callee is not None and not owner.endswith("forward"):
            offered = list(inspect.signature(callee).parameters)
            yield from _note(context, "argument", callee.__module__, owner, found[2], offered)


def _in_module(
    context: ErrorContext, module: ModuleType | None, name: str
) -> Iterator[MissingName]:
    if module is not None:
        inner = [found.name for found in pkgutil.iter_modules(getattr(module, "__path__", []))]
        yield from _note(
            context, "name", module.__name__, module.__name__, name, dir(module) + inner
        )


def _callee(context: ErrorContext, qualified: str) -> Any:
    head, *rest = qualified.split(".")
    named = (v for at in reversed(context.frames) for v in named_on_line(*at).values())
    defined = (getattr(module, "__dict__", {}).get(head) for module in list(sys.modules.values()))
    for value in (*named, *(defined if rest else ())):
        if (inspect.isclass(value) or inspect.isfunction(value)) and value.__name__ == head:
            if rest:
                return getattr(value, rest[0], None)
            return value
    return None


def _note(
    context: ErrorContext, kind: Any, module: str, owner: str, name: str, offered: Iterable[str]
) -> Iterator[MissingName]:
    if library := _library(module):
        lowered = {other.lower(): other for other in offered}
        similar = difflib.get_close_matches(name.lower(), lowered, 1, 0.8)
        asker = _asker(context, name)
        user = None if asker == library else asker
        suggestion = None
        if similar:
            suggestion = lowered[similar[0]]
        yield MissingName(kind, owner, name, library, suggestion, user)


def _asker(context: ErrorContext, name: str) -> str | None:
    """The library whose own source spells the name out."""
    for frame, line in reversed(context.frames):
        for statement in around(frame.f_code.co_filename, line)[:1]:
            if not isinstance(statement, ast.Raise) and name in ast.unparse(statement):
                return _library(frame.f_globals.get("__name__") or "")
    return None


def _library(module: str) -> str | None:
    """Write `peft 0.17.0`. None for the user's own code and the standard library."""
    root = module.partition(".")[0]
    package = sys.modules.get(root)
    file = getattr(package, "__file__", None)
    if file is None or is_users(file) or root in sys.stdlib_module_names:
        return None
    try:
        return f"{root} {importlib.metadata.version(root)}"
    except importlib.metadata.PackageNotFoundError:
        return f"{root} {getattr(package, '__version__', '')}".strip()
