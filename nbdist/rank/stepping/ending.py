"""A rank's part in its own end: its signal handlers, and what the interpreter does at exit.

`nbdist.node.ending` asks these questions. Each answers whether the rank needs more time.
"""

import contextlib
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import ModuleType
from typing import Any

from nbdist.machine.open_files import open_for_writing
from nbdist.protocol import events as ev
from nbdist.protocol.user_code import is_users
from nbdist.rank.core import script
from nbdist.rank.core.dispatch import CollectiveRefused
from nbdist.rank.core.hooks import question, side_question
from nbdist.rank.core.observer import Observer
from nbdist.rank.core.open_files import close_files
from nbdist.rank.core.patching import wrap
from nbdist.rank.introspect.frames import main_frame

FREED_WITHIN = 1.0  # seconds in which a blocked call returns, once its peer has gone


class Ending(Observer):
    def install(self) -> None:
        self._in_handler = threading.Lock()

    def stage_began(self, stage: str) -> None:
        if stage == "first_forward":
            self._report_kept_open()

    def stopping(self) -> None:
        threads = [t for t in threading.enumerate() if not t.name.startswith("nbdist-")]
        if self.runtime.pauses.final and len(threads) == 1:  # so nothing is writing any more
            self._report_kept_open()

    def _report_kept_open(self) -> None:
        if files := self._open_files():
            self.runtime.link.send(ev.KeptOpen(files))

    def _open_files(self) -> tuple[str, ...]:
        files = open_for_writing(os.getpid(), outside=[self.runtime.assignment.folder])
        return tuple(file.path for file in files)

    @side_question
    def expect_signal(self, number: int) -> bool:
        """The script runs on, since many handlers only set a flag for the training loop."""
        handled = callable(signal.getsignal(number))
        if handled:
            self.runtime.pauses.resume_freely()
        return handled

    @question
    def call_handler(self, number: int) -> bool:
        """For a script that is blocked for good, where Python would never get to the handler."""
        handler = signal.getsignal(number)
        if not callable(handler):
            return False
        blocked_at = _place_of_script()
        wrap(signal, "signal", _on_any_thread)
        with self._in_handler:
            try:
                handler(number, main_frame())
            except (SystemExit, KeyboardInterrupt):
                self._run_exit_handlers(at_exit=True)
                return False
            except CollectiveRefused:  # under its launcher it would never get out of that call
                return False
            except Exception:
                traceback.print_exc()
                return False
        time.sleep(FREED_WITHIN)
        return _place_of_script() != blocked_at

    @question
    def exit_script(self, at_exit: bool) -> bool:
        """The script has finished or failed. With `at_exit`, its threads and `atexit` run too."""
        with self._in_handler:
            self._run_exit_handlers(at_exit)
        if not self._open_files():
            return False
        # A C library holds them, as HDF5 does, and only a real exit makes it close them.
        return self.runtime.pauses.submit(self._exit)

    def _run_exit_handlers(self, at_exit: bool) -> None:
        folder = self.runtime.assignment.folder
        if at_exit:
            script.run_exit_handlers(folder)
        else:
            close_files(folder)

    def _exit(self) -> None:
        """The frames that were kept for cells would keep the script's variables alive."""
        self._run_exit_handlers(at_exit=True)
        place = self.runtime.pauses.place
        if place is not None and place.error is not None:
            traceback.clear_frames(place.error.__traceback__)
        for module in list(sys.modules.values()):
            variables = vars(module) if type(module) is ModuleType else {}
            if is_users(str(variables.get("__file__") or "<built-in>")):
                variables.clear()
        sys.exit()


def _place_of_script() -> object:
    frame = main_frame()
    return frame and (frame.f_code, frame.f_lasti)


def _on_any_thread(call: Callable[..., Any], /, number: int, handler: Any) -> Any:
    """Handlers often begin by replacing themselves, which only the main thread may do."""
    with contextlib.suppress(ValueError):
        return call(number, handler)
    return signal.getsignal(number)
