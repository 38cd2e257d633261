"""Keeps a rule that raises from silencing the other rules."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

RuleErrors = dict[str, Exception]  # by the rule's name

_errors: ContextVar[RuleErrors | None] = ContextVar("errors", default=None)


@contextlib.contextmanager
def collecting_errors() -> Iterator[RuleErrors]:
    errors: RuleErrors = {}
    token = _errors.set(errors)
    try:
        yield errors
    finally:
        _errors.reset(token)


def attempt(
    rule: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Result | None:
    """What the rule says, or None if it raises inside `collecting_errors`."""
    try:
        return rule(*args, **kwargs)
    except Exception as error:
        if (errors := _errors.get()) is None:
            raise
        errors.setdefault(rule.__name__, error)
        return None
