"""Learns what a warm start should preload, and refuses one that could differ from a cold one."""

import builtins
import contextlib
import importlib.machinery
import os
import sys
import threading
from typing import Any

from nbdist.machine.garbage import collector_paused
from nbdist.protocol import events as ev
from nbdist.protocol.user_code import is_users
from nbdist.rank.core.observer import Observer

_SLOW_TO_IMPORT = frozenset({"torch", "transformers", "peft", "accelerate", "trl", "lightning"})


def is_library(name: str) -> bool:
    """Whether a loaded module is installed for good: not the user's, and not editable."""
    for module in (sys.modules.get(name), sys.modules.get(name.partition(".")[0])):
        origin = getattr(getattr(module, "__spec__", None), "origin", None)
        if not isinstance(origin, str) or (origin.startswith("/") and is_users(origin)):
            return False
    return True


class Preloader(Observer):
    """Watches the import statements of the user's own code, until the first forward."""

    def install(self) -> None:
        self.preloaded_roots: tuple[str, ...] | None = None  # None in a cold rank
        self._roots: dict[str, None] = {}
        self._early = True  # before the first stage
        self._newcomer: str | None = None
        self._reported = 0

    def start(self) -> None:
        self._environment = dict(os.environ)
        self._preloaded = set(sys.modules)
        self._hidden_at_start = {name for name in self._preloaded if sys.modules[name] is None}
        self._import = builtins.__import__
        builtins.__import__ = self._watched_import

    def _watched_import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        root = name.partition(".")[0]
        caller = sys._getframe().f_back  # None on a native thread, such as torch's watchdog
        watched = not level and caller is not None and is_users(caller.f_code.co_filename)
        if watched and self.preloaded_roots is not None and self.runtime.in_script:
            self._check(root)
        slow = watched and self._early and root in _SLOW_TO_IMPORT and root not in self._preloaded
        with collector_paused() if slow else contextlib.nullcontext():
            module = self._import(name, globals, locals, fromlist, level)
        if watched and self._early and root not in sys.stdlib_module_names and is_library(root):
            self._roots[root] = None
            if root not in self._preloaded:
                self._newcomer = self._newcomer or root
        return module

    def _check(self, root: str) -> None:
        if root not in self._preloaded or root in sys.stdlib_module_names or root == "nbdist":
            return
        first_time = root not in self._roots
        if first_time or self._early:
            if changed := self._changed_variables():
                self._refuse(f"the script sets {', '.join(changed)} above its import of {root}")
            if hidden := self._hidden_module():
                self._refuse(f"the script hides {hidden} above its import of {root}")
        if first_time and root in (usual := self.preloaded_roots or ()):
            if self._newcomer:
                self._refuse(f"the script now imports {self._newcomer} before {root}")
            if skipped := [name for name in usual[: usual.index(root)] if name not in self._roots]:
                self._refuse(f"the script has stopped importing {skipped[0]} before {root}")
        if first_time and _shadowed(root):
            self._refuse(f"the script's path holds another copy of {root}")

    def _changed_variables(self) -> list[str]:
        return sorted({name for name, _ in os.environ.items() ^ self._environment.items()})[:3]

    def _hidden_module(self) -> str | None:
        """`sys.modules[name] = None` makes libraries do without an optional package."""
        hidden = (name for name, module in list(sys.modules.items()) if module is None)
        return next((name for name in hidden if name not in self._hidden_at_start), None)

    def _stage_reached(self) -> None:
        if self._early:
            self._early = False
            dropped = [root for root in self.preloaded_roots or () if root not in self._roots]
            if dropped:
                self._refuse(f"the script has stopped importing {dropped[0]}")
            self._environment = dict(os.environ)

    def stage_began(self, stage: str) -> None:
        self._stage_reached()
        if stage in ("first_forward", "first_backward"):
            self._stop_watching()

    def stage_ended(self, stage: str, _: Any) -> None:
        if stage == "optimizer_step":
            self._report(idle=False)

    def stopping(self) -> None:
        self._report(idle=True)

    def _stop_watching(self) -> None:
        if builtins.__import__ == self._watched_import:
            builtins.__import__ = self._import

    def _refuse(self, reason: str) -> None:
        self.runtime.emit(ev.WarmRefused(reason))
        threading.Event().wait()  # the node is about to end this process

    def _report(self, *, idle: bool) -> None:
        """Tell the node about the libraries imported since the last report."""
        tried = list(self.runtime.imports.imported)
        if self.runtime.plan.env.get("LOCAL_RANK", "0") == "0" and len(tried) > self._reported:
            self._reported = len(tried) if idle else 0
            if self._roots or not self._early:
                new = (name for name in tried if name not in self._preloaded)
                modules = tuple(filter(is_library, new))
                self.runtime.link.send(ev.Imported(modules, tuple(self._roots), idle))


def _shadowed(root: str) -> bool:
    found = importlib.machinery.PathFinder.find_spec(root)
    loaded = getattr(sys.modules[root], "__file__", None)
    return bool(found and found.origin and loaded and found.origin != loaded)
