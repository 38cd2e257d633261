"""Sees the script call a module, and leaves `Module.__call__` as it is.

The profiler, dynamo and fx know that function by its identity, and break if it is replaced. It
defers to the attribute that `Module.compile()` sets, so a descriptor takes that attribute's place.
"""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType
from typing import Any

from nbdist.rank.core.context import Context
from nbdist.rank.core.hooks import Hooks

Listener = Callable[..., Any]  # given a function that makes the call, the module and its arguments
Follower = Callable[[Any, FrameType], None]  # given the module, and the frame that has its inputs

FEATURE = "Watching the calls of modules"

_ATTRIBUTE = "_compiled_call_impl"


class ModuleCalls(Hooks):
    """It costs nothing while it has no listener. The latest listener is the outermost."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._base: Any = None  # nn.Module
        self._listeners: tuple[Listener, ...] = ()
        self._suspensions = 0
        self._followed: dict[int, tuple[weakref.ref[Any], Follower]] = {}
        self._classes: set[type] = set()  # of the followed modules
        self._may_follow = True

    def install(self) -> None:
        self._context.imports.when_imported("torch", self._find_base, FEATURE)
        patch, feature = self._context.patch, "torch.compile"
        patch(
            "torch._dynamo.bytecode_transformation", "transform_code_object", self._trace, feature
        )
        patch("torch._dynamo.guards", "CheckFunctionManager.__init__", self._guard, feature)

    def _find_base(self, torch: ModuleType) -> None:
        if _ATTRIBUTE not in torch.nn.Module._wrapped_call_impl.__code__.co_names:
            raise AttributeError(f"Module.__call__ no longer reads {_ATTRIBUTE}")
        self._base = torch.nn.Module
        self._update()

    def listen(self, listener: Listener) -> None:
        if listener not in self._listeners:
            self._listeners += (listener,)
            self._update()

    def stop(self, listener: Listener) -> None:
        if listener in self._listeners:
            self._listeners = tuple(other for other in self._listeners if other != listener)
            self._update()

    @property
    def following(self) -> bool:
        return bool(self._followed)

    def follow(self, module: Any, follower: Follower) -> None:
        """Hear this module's calls for good, at no cost to modules of other classes.

        A hook on the module itself would be copied and pickled with it.
        """
        known = self._followed.get(id(module))
        if self._base is None or not self._may_follow or (known and known[0]() is module):
            return
        self._followed[id(module)] = weakref.ref(module), follower
        if _ATTRIBUTE not in vars(type(module)):
            self._classes.add(type(module))
            setattr(type(module), _ATTRIBUTE, self)

    def _stop_following(self) -> None:
        """torch.compile guards on the classes that it has traced, so they must not change."""
        self._may_follow = False
        self._followed.clear()
        while self._classes:
            delattr(self._classes.pop(), _ATTRIBUTE)

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Around a model's call, so that its inner modules run at full speed."""
        self._suspensions += 1
        self._update()
        try:
            yield
        finally:
            self._suspensions -= 1
            self._update()

    def _trace(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._stop_following()
        while self._context.undo_before_compiling:
            self._context.undo_before_compiling.pop()()
        with self.suspended():
            return call(*args, **kwargs)

    def _guard(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        """A function that was compiled on the attribute's being None would be compiled anew."""
        with self.suspended():
            call(*args, **kwargs)
        graph = next((arg for arg in args[1:] if hasattr(arg, "guards")), None)
        if graph is None or self._suspensions or getattr(graph, "export", False):
            return
        if any(_ATTRIBUTE in guard.name for guard in graph.guards):
            self._suspensions += 1  # for good
            self._update()

    def _update(self) -> None:
        if self._base is not None:
            listening = self._listeners and not self._suspensions
            setattr(self._base, _ATTRIBUTE, self if listening else None)

    def __get__(self, module: Any, _owner: type | None = None) -> Any:
        """Any other reader than a real call sees the usual value."""
        if module is None:
            return None
        compiled, followed = vars(module).get(_ATTRIBUTE), self._followed.get(id(module))
        listeners = () if self._suspensions else self._listeners
        if followed is None and not listeners:
            return compiled
        caller = sys._getframe(1)
        called = caller.f_code is self._base._wrapped_call_impl.__code__
        if not called or not self._context.observing:
            return compiled
        if followed is not None and followed[0]() is module:
            self._tell(followed[1], module, caller)
        if not listeners:
            return compiled
        call = compiled or module._call_impl
        for listener in listeners:
            call = functools.partial(listener, call, module)
        return call

    def _tell(self, follower: Follower, module: Any, caller: FrameType) -> None:
        try:
            follower(module, caller)
        except Exception as error:
            self._context.switch_off(FEATURE, error)
            self._stop_following()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """cloudpickle sends a script's classes by value, with their attributes."""
        return type(None), ()

    def __set__(self, module: Any, compiled: Any) -> None:
        vars(module)[_ATTRIBUTE] = compiled
