"""Hooks into libraries, without importing them before the script does."""

import functools
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Patch = Callable[[ModuleType], None]


class ImportWatcher:
    """A finder that patches a module as soon as it has run, so `from x import y` sees the patch."""

    def __init__(self, on_missing: Callable[[str, Exception], None]) -> None:
        self.imported: dict[str, None] = {}  # every module that was looked for, in order
        self._patches: dict[str, list[tuple[Patch, str]]] = defaultdict(list)
        self._on_missing = on_missing
        sys.meta_path.insert(0, self)

    def when_imported(self, module: str, patch: Patch, feature: str) -> None:
        """If the patch fails, because the library has changed, only `feature` is lost."""
        self._patches[module].append((patch, feature))
        if module in sys.modules:
            self._apply(sys.modules[module], module)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        self.imported[name] = None
        if name not in self._patches:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        specs = (finder.find_spec(name, path, target) for finder in others)
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _PatchingLoader(spec, functools.partial(self._apply, name=name))  # type: ignore[assignment]
        return spec

    def _apply(self, module: ModuleType, name: str) -> None:
        for patch, feature in self._patches.pop(name, []):
            try:
                patch(module)
            except Exception as error:
                self._on_missing(feature, error)


class _PatchingLoader:
    def __init__(self, spec: ModuleSpec, patch: Patch) -> None:
        self._spec, self._loader, self._patch = spec, spec.loader, patch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert self._loader is not None
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        self._patch(module)


def wrap(
    module: object, path: str, around: Callable[..., Any], *, compiled_too: bool = True
) -> Callable[[], None]:
    """Send calls of a function or `Class.method` to `around(original, *args, **kwargs)`.

    Without `compiled_too`, torch.compile traces an original function, with no graph break.
    Returns a function that takes the wrapper off again.
    """
    *parents, name = path.split(".")
    owner = functools.reduce(getattr, parents, module)
    declared = inspect.getattr_static(owner, name)
    bound = isinstance(declared, classmethod | staticmethod)
    if bound:
        original = declared.__func__
    else:
        original = declared

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    if not compiled_too and not parents:  # it does not work for a method
        vars(wrapper)["_torchdynamo_inline"] = original
    owners = [owner, *(p for p in _packages_above(owner) if vars(p).get(name) is declared)]

    def put(function: Any) -> None:
        for holder in owners:
            setattr(holder, name, function)

    put(type(declared)(wrapper) if bound else wrapper)
    return functools.partial(put, declared)


def arguments_of(call: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    """By name. Empty for a wrong call, which is the library's to refuse."""
    try:
        return dict(inspect.signature(call).bind(*args, **kwargs).arguments)
    except TypeError:
        return {}


def _packages_above(owner: object) -> list[ModuleType]:
    """They may have re-exported the function already, if the import came before our hooks."""
    if not isinstance(owner, ModuleType):
        return []
    parts = owner.__name__.split(".")
    names = (".".join(parts[:length]) for length in range(1, len(parts)))
    return [sys.modules[name] for name in names if name in sys.modules]
