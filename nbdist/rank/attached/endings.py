"""How an attached process fails or finishes. Every exception goes on as it would have."""

import atexit
import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

from nbdist.protocol import events as ev
from nbdist.protocol.records import Collective, Error
from nbdist.rank.core.observer import Observer
from nbdist.rank.core.runtime import Runtime, place_of
from nbdist.rank.introspect.device import is_sticky
from nbdist.rank.introspect.frames import describe_error, describe_stack, user_frame
from nbdist.rank.introspect.paused_frame import PausedFrame


class Endings(Observer):
    def __init__(self, runtime: Runtime, join_if_waiting: Callable[[int | None], None]) -> None:
        super().__init__(runtime)
        self._join_if_waiting = join_if_waiting

    def install(self) -> None:
        self._failed = self._for_good = False
        sys.excepthook = functools.partial(self._uncaught, sys.excepthook)
        atexit.register(self._finish)
        patch, feature = self.runtime.patch, "Reporting failures"
        patch("sys", "exit", self._exit, feature)
        patch("multiprocessing.process", "BaseProcess.run", self._run_child, feature)
        patch("ray.exceptions", "RayTaskError.__init__", self._ray_task_failed, feature)

    def start(self) -> None:
        self._failed = self._for_good = False

    def _uncaught(self, usual_hook: Callable[..., object], *failure: Any) -> None:
        self._fail(failure[1], for_good=True)
        usual_hook(*failure)

    def _exit(self, call: Callable[..., Any], /, code: object = None) -> Any:
        """`torch.multiprocessing.spawn` catches its child's exception, and then calls this."""
        caller, error = sys._getframe(2), sys.exc_info()[1]
        module = str(caller.f_globals.get("__name__"))
        ends_process = threading.current_thread() is threading.main_thread()
        if code not in (None, 0) and ends_process and not module.startswith("ray."):
            if module == "torch.multiprocessing.spawn":
                self._join_if_waiting(caller.f_locals.get("i"))
            exiting = Error("SystemExit", str(code), describe_stack("", caller).frames)
            self._fail(error or exiting)
        return call(code)

    def _run_child(self, call: Callable[..., Any], /, process: Any) -> None:
        """multiprocessing prints a child's exception itself, and may skip `atexit`."""
        try:
            call(process)
        except Exception as error:
            self._fail(error, for_good=True)
            raise
        self._finish()

    def _ray_task_failed(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        """Ray hands a method's exception to its caller, and the actor lives on."""
        call(*args, **kwargs)
        cause = kwargs.get("cause", args[3] if len(args) > 3 else None)
        passed_on = isinstance(cause, sys.modules["ray.exceptions"].RayError)
        if isinstance(cause, Exception) and cause.__traceback__ and not passed_on:
            self._fail(cause)

    def _fail(self, error: BaseException | Error, *, for_good: bool = False) -> None:
        runtime = self.runtime
        self._for_good |= for_good
        if runtime.in_script and not self._failed:
            self._failed = True
            if isinstance(error, Error):
                failed = ev.Failed(error, runtime.stages.position())
                self._report(failed, PausedFrame(user_frame(sys._getframe())))
                return
            failed = ev.Failed(describe_error(error), runtime.stages.position(error))
            if isinstance(error, Exception) and is_sticky(error):
                runtime.emit(failed)  # first, since torch's watchdog is about to abort the process
                runtime.notify("failed", error)
                return
            runtime.notify("failed", error)
            self._report(failed, place_of(error))

    def _report(self, failed: ev.Failed, place: PausedFrame) -> None:
        if self.runtime.plan.watch.hold_on_failure:
            self.runtime.pauses.serve(place, failed)  # until the notebook has gone
        else:
            self.runtime.emit(failed)

    def _finish(self) -> None:
        if self.runtime.connected and not (self._failed or self._for_good):
            self._for_good = True
            self.runtime.notify("finished")
            self.runtime.emit(ev.Finished())

    def before_collective(self, call: Collective, tensors: list[Any]) -> None:
        self._carry_on()

    def after_step(self, optimizer: Any) -> None:
        self._carry_on()

    def _carry_on(self) -> None:
        if self._failed and not self._for_good and sys.exc_info()[1] is None:
            self._failed = False
            self.runtime.emit(ev.Resumed())
