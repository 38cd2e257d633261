"""The dashboard's buttons: which of them apply, and what they do."""

import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

from nbdist.common.log import describe_bug
from nbdist.errors import NbdistError
from nbdist.operations.memory import memory_report
from nbdist.views.markup import Html, joined, tag
from nbdist.views.source.pane import SourcePane

if TYPE_CHECKING:
    from nbdist.bisection.search import BisectionCore
    from nbdist.cluster import ClusterCore

_QUESTIONS = ("stacks", "breakdown")


class NoControls:
    """For a run that can only be looked at."""

    _problem = (0, "")  # with the pause that it is about

    @property
    def problem(self) -> str:
        """Why the last action failed, until the ranks are moved."""
        pause, text = self._problem
        return text if pause == self.moment()[0] else ""

    @problem.setter
    def problem(self, text: str) -> None:
        self._problem = self.moment()[0], text

    def view(self) -> dict[str, Any]:
        return {"enabled": [], "hint": "", "pause": 0}

    def moment(self) -> tuple[int, bool]:
        return 0, False

    def answers(self) -> dict[str, Html]:
        return {}

    def source_traits(self) -> dict[str, Any]:
        return {}

    def click(self, action: object, pause: object) -> None:
        pass

    def click_in_source(self, message: dict[str, Any]) -> None:
        pass

    def can_restart(self) -> bool:
        return False

    def search(self, span: str, pause: object) -> "BisectionCore | None":
        return None


class Controls(NoControls):
    """Runs one action at a time, off the kernel's main thread."""

    # The magics set these, since only they know of the notebook's other runs and searches.
    is_replaced: ClassVar[Callable[["ClusterCore"], bool]] = lambda _cluster: False
    prepare_search: ClassVar[Callable[["ClusterCore", str], "BisectionCore"]]

    def __init__(self, cluster: "ClusterCore", changed: Callable[[], None]) -> None:
        self._cluster, self._changed = cluster, changed
        self._acting = threading.Lock()
        self._source = SourcePane(cluster, changed)
        self._answers: dict[str, tuple[int, Html]] = {}  # with the pause that each is about
        self._actions: dict[str, Callable[[], object]] = {
            "step": lambda: cluster.step(wait=False),
            "next": lambda: cluster.next(wait=False),
            "into": lambda: cluster.next("into", wait=False),
            "out": lambda: cluster.next("out", wait=False),
            "continue": lambda: cluster.resume(wait=False),
            "interrupt": lambda: cluster.interrupt(wait=False),
            "restart": lambda: cluster.restart(wait=False),
            "stop": cluster.stop,
            "stacks": self._read_stacks,
            "breakdown": self._break_memory_down,
        }

    def view(self) -> dict[str, Any]:
        """What the page needs to draw the buttons. Call it under the cluster's lock."""
        acting, waiting = self._acting.locked(), self._cluster.waiting
        hint = ""
        if waiting and not acting:
            hint = "A cell is waiting: use the kernel's interrupt (■)"
        if acting or waiting:
            enabled = []
        else:
            enabled = self._applicable()
        return {"enabled": enabled, "hint": hint, "pause": self._cluster.pause_id}

    def moment(self) -> tuple[int, bool]:
        """Which pause this is, and whether a cell is waiting. It needs no lock."""
        return self._cluster.pause_id, self._cluster.waiting

    def can_restart(self) -> bool:
        return self._cluster.state.abilities.can_restart and not Controls.is_replaced(self._cluster)

    def search(self, span: str, pause: object) -> "BisectionCore | None":
        """Paused before its first trial. It may take seconds to end the ranks."""
        if not self.allows("restart", pause):
            return None
        return Controls.prepare_search(self._cluster, span)

    def answers(self) -> dict[str, Html]:
        """What the ranks said to each question, until they are moved."""
        given = {name: self._answers.get(name, (None, Html())) for name in _QUESTIONS}
        now = self._cluster.pause_id
        return {name: answer if pause == now else Html() for name, (pause, answer) in given.items()}

    def source_traits(self) -> dict[str, Any]:
        return self._source.traits()

    def click_in_source(self, message: dict[str, Any]) -> None:
        self._source.hear(message)

    def allows(self, action: object, pause: object) -> bool:
        """A busy kernel gets its clicks late, so those meant for an earlier pause are dropped."""
        with self._cluster.lock:
            return pause == self._cluster.pause_id and action in self.view()["enabled"]

    def click(self, action: object, pause: object) -> None:
        if self.allows(action, pause) and self._acting.acquire(blocking=False):
            self.problem = ""
            threading.Thread(target=self._run, args=[action], daemon=True).start()
            self._changed()

    def _applicable(self) -> list[str]:
        state = self._cluster.state
        if state.stopped:
            return ["restart"] if self.can_restart() and not state.releasing else []
        running = any(rank.phase == "running" or rank.cell is not None for rank in state.ranks)
        movable = state.status == "paused" and self._cluster.spec.program.kind != "idle"
        actions = []
        if movable and not any(r.pause and r.pause.reason == "broken off" for r in state.ranks):
            actions += ["step", "next", "into", "out", "continue"]
        if running:
            actions.append("interrupt")
        if state.abilities.can_restart:
            actions.append("restart")
        actions.append("stop")
        # A question would wait for the missing ranks, and keep every button grey until then.
        if state.ranks and not (state.join_status and state.join_status.awaited):
            actions += _QUESTIONS
        return actions

    def _run(self, action: str) -> None:
        try:
            self._actions[action]()
        except NbdistError as error:
            self.problem = str(error)
        except Exception as error:  # no cell is there to show it
            self.problem = describe_bug(f"{action.title()} failed", error)
        finally:
            self._acting.release()
            self._changed()

    def _read_stacks(self) -> None:
        from nbdist.views.stacks import stacks_text

        self._keep("stacks", stacks_text(self._cluster.stacks()))

    def _break_memory_down(self) -> None:
        from nbdist.views.memory.breakdown import memory_html

        self._keep("breakdown", memory_html(memory_report(self._cluster)))

    def _keep(self, question: str, answer: str) -> None:
        """With its time, since ranks that run do not stay as they were."""
        age = tag("p.faint.small", time.strftime("Read at %H:%M:%S %Z"))
        self._answers[question] = self._cluster.pause_id, joined(age, answer)
