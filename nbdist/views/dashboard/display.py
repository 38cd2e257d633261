"""The live dashboard: a widget, and beneath it a plain copy for when the widget cannot show.

The widget hides the copy for as long as it is on the page. So the copy is what is left in a
front end with no widgets, and in a saved notebook that is opened with no kernel.
"""

import threading
import time
import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import msgspec
from IPython.core.getipython import get_ipython
from IPython.display import display, update_display

from nbdist.common.log import describe_bug
from nbdist.errors import NbdistError
from nbdist.protocol.events import STEADY_AFTER
from nbdist.state import RunState
from nbdist.views import html
from nbdist.views.bisection.display import BisectionDisplay
from nbdist.views.dashboard.controls import Controls, NoControls
from nbdist.views.figures import PLOTLY_DELAY
from nbdist.views.markup import Html, joined
from nbdist.views.outputs import excerpts
from nbdist.views.plot import Plot, Plotter
from nbdist.views.plot_image import plot_html
from nbdist.views.text import status_text
from nbdist.views.timeline.curves import CurvePlotter

if TYPE_CHECKING:
    from nbdist.cluster import ClusterCore
    from nbdist.views.widget import DashboardWidget

POLL_INTERVAL = 0.25  # seconds between looks at whether anything is due
LIVE_LINES, SAVED_LINES = 200, 20


@dataclass(frozen=True)
class _Snapshot:
    taken: float
    traits: dict[str, Any]
    copy: dict[str, str] | None  # None when the saved copy is recent enough
    last: bool


class RunSource(Protocol):
    """A live cluster, or anything else that has a run's state."""

    @property
    def state(self) -> RunState: ...

    @property
    def lock(self) -> AbstractContextManager[Any]: ...


class Dashboard:
    _following: ClassVar[dict[int, "Dashboard"]] = {}  # by the id of its source
    _plotly_sent: ClassVar[bool] = False  # by any dashboard of this kernel

    @classmethod
    def of(cls, cluster: "ClusterCore") -> "Dashboard":
        """One widget serves a cluster, however many cells show it."""
        return cls._following.get(id(cluster)) or cls(cluster, partial(Controls, cluster))

    def __init__(
        self, run: RunSource, controls: Callable[[Callable[[], None]], Controls] | None = None
    ) -> None:
        """`controls` is given the function that asks for a redraw."""
        self._run = run
        self._key = uuid.uuid4().hex
        self._wake = threading.Event()
        self._widget = self._new_widget()
        self._controls = controls(self._wake.set) if controls else NoControls()
        self._plotter, self._curves = Plotter(), CurvePlotter()
        self._output: tuple[object, Html] = (None, Html())
        self._on_a_page = False
        # Only the connection that an output came by updates it, and a reload makes a new one.
        self._widget_clients: set[str | None] = {None}  # None where a front end does not say
        self._copy_clients: set[str | None] = set()
        self._saved: tuple[object, float, str] = (None, 0.0, "")  # milestone, time and text
        self._publishing = threading.Lock()
        self._published = 0.0
        self._plotly_wanted = False
        self._ended = False
        self._searching = False  # a search is taking the widget's place

    def show(self) -> None:
        """Show it in the current cell. It may be shown in several."""
        snapshot = self._snapshot(save=True)
        if self._widget is not None and not snapshot.last:
            self._widget_clients.add(_client())
            self._widget.update(snapshot.traits)
            self._widget.show(display_id=f"{self._key}-live")
        is_first = not self._copy_clients
        self._show_copy(snapshot)
        if is_first:
            self._following[id(self._run)] = self
            threading.Thread(target=self._follow, name="nbdist-dashboard", daemon=True).start()

    def refresh_saved(self) -> None:
        """Bring the notebook's copy up to date before the current cell ends."""
        snapshot = self._snapshot(save=True)
        if _client() not in self._copy_clients:
            self._show_copy(snapshot)
        self._publish(snapshot)

    def _show_copy(self, snapshot: _Snapshot) -> None:
        display(snapshot.copy, raw=True, display_id=self._key)
        self._copy_clients.add(_client())

    def _new_widget(self) -> "DashboardWidget | None":
        try:
            from nbdist.views.widget import DashboardWidget
        except ImportError:
            return None
        widget = DashboardWidget(self._key)
        widget.on_msg(self._heard)
        widget.observe(lambda _change: self._wake.set(), "filter")
        return widget

    def _heard(self, _widget: object, message: dict[str, Any], _buffers: object) -> None:
        if "action" in message:
            self._controls.click(message["action"], message.get("pause"))
        elif "bisect" in message and not self._searching:
            self._searching = True
            arguments = [message["bisect"], message.get("pause"), message.get("client")]
            threading.Thread(target=self._search, args=arguments, daemon=True).start()
        elif "source" in message:
            self._controls.click_in_source(message["source"])
        elif "needs_plotly" in message:
            self._on_a_page = True
            self._plotly_wanted |= message["needs_plotly"]
        self._wake.set()

    def _search(self, span: str, pause: object, client: str | None) -> None:
        self._controls.problem = ""
        try:
            if client not in self._widget_clients:
                raise NbdistError(f"A reloaded page cannot show it here; run %dist_bisect {span}")
            if (search := self._controls.search(span, pause)) is not None:
                with self._publishing:
                    self._end()
                BisectionDisplay(search, key=self._key).take_over()
                search.resume()
        except NbdistError as error:
            self._controls.problem = str(error)
        finally:
            self._searching = False
            self._wake.set()

    def _follow(self) -> None:
        try:
            self._redraw_until_ended()
        except Exception as error:  # the copy takes over, and says that it is not live
            self._end()
            self._remove_widget(describe_bug("The dashboard failed", error))

    def _redraw_until_ended(self) -> None:
        """When that is due, or when something has happened that cannot wait."""
        began, due, seen = time.monotonic(), 0.0, None
        while not self._ended:
            woken = self._wake.wait(POLL_INTERVAL)
            self._wake.clear()
            now = time.monotonic()
            state = self._run.state
            verdict = state.verdict
            moved = max((rank.phase_since for rank in state.ranks), default=0.0)
            cause = verdict and verdict.cause
            ending = _is_over(state), self._is_last(state)
            glance = (self._controls.moment(), ending, cause, moved, state.breakpoints)
            if woken or glance != seen or now >= due:
                cost = time.thread_time()
                self._publish(self._snapshot())
                cost = time.thread_time() - cost
                with self._run.lock:
                    due, seen = now + _rest(self._run.state, cost), glance
            # A busy kernel cannot hear the page ask, so the first page gets plotly.js unasked.
            if self._plotly_wanted or (not Dashboard._plotly_sent and now > began + PLOTLY_DELAY):
                self._send_plotly()

    def _send_plotly(self) -> None:
        asked, self._plotly_wanted = self._plotly_wanted, False
        Dashboard._plotly_sent = True
        try:
            if self._widget is not None:
                self._widget.send_plotly(asked=asked)
        except OSError as error:
            self._controls.problem = str(error)

    def _snapshot(self, *, save: bool = False) -> _Snapshot:
        with self._run.lock:
            state = self._run.state
            parts, plot = html.sections(state), self._plotter.plot(state)
            traits = {
                **parts,
                "plot": asdict(plot) if plot else None,
                "curves": msgspec.to_builtins(self._curves.plots(state)),
                "output": self._output_html(state),
                "controls": self._controls.view(),
                "problem": joined(self._controls.problem),
                **self._controls.answers(),
                **self._controls.source_traits(),
            }
            copy = self._copy(state, parts, plot, save=save)
            return _Snapshot(time.monotonic(), traits, copy, last=self._is_last(state))

    def _is_last(self, state: RunState) -> bool:
        """A stopped run keeps its widget for as long as Restart can be clicked."""
        return _is_over(state) and not self._controls.can_restart()

    def _output_html(self, state: RunState) -> Html:
        written = sum(rank.output.version for rank in state.ranks)
        if state.job is not None:
            written += state.job.output.version
        wanted = self._widget.filter if self._widget is not None else {"rank": "", "text": ""}
        source = (id(state), written, state.verdict, state.stopped, wanted)
        if source != self._output[0]:
            only = int(wanted["rank"]) if wanted["rank"].isdecimal() else None
            found = excerpts(state, LIVE_LINES, only=only, containing=wanted["text"])
            self._output = (source, html.output_html(found))
        return self._output[1]

    def _copy(
        self, state: RunState, parts: dict[str, Html], plot: Plot | None, *, save: bool
    ) -> dict[str, str] | None:
        """Each update marks the notebook as changed, so a hidden copy gets few of them."""
        cause = state.verdict and state.verdict.cause
        milestone = (
            self._controls.moment()[0],
            state.status,
            _is_over(state),
            self._is_last(state),
            cause,
            len(state.waits),
        )
        earlier, saved_at, saved_text = self._saved
        save = save or milestone != earlier
        save_interval = 30 if self._on_a_page else 1
        if not save and time.monotonic() - saved_at < save_interval:
            return None
        text = status_text(state)
        self._saved = (milestone, time.monotonic(), text)
        if not save and text == saved_text:
            return None
        loss = next(iter(self._curves.plots(state)), None)
        age = html.snapshot_parts(may_change=not state.stopped)
        board = html.board(
            {**parts, **age, "plot": plot_html(plot), "curves": plot_html(loss)},
            {"Output": html.output_html(excerpts(state, SAVED_LINES)), "Memory": parts["memory"]},
            tabs=f"{self._key}-copy",
        )
        beside_widget = self._widget is not None and not self._is_last(state)
        page = html.saved_copy(self._key, board, beside_widget=beside_widget)
        return {"text/plain": text, "text/html": page}

    def _publish(self, snapshot: _Snapshot) -> None:
        with self._publishing:
            if snapshot.taken < self._published or self._ended:
                return
            self._published = snapshot.taken
            if self._widget is not None:
                self._widget.update(snapshot.traits)
            if snapshot.copy is not None:
                update_display(snapshot.copy, raw=True, display_id=self._key)
            if snapshot.last:
                self._end()
                self._remove_widget()

    def _end(self) -> None:
        self._ended = True
        self._following.pop(id(self._run), None)
        if self._widget is not None:
            self._widget.on_msg(self._heard, remove=True)
            self._widget.retire()

    def _remove_widget(self, why: str = "") -> None:
        """Leave only the copy. The widget stays open for a reloaded page, which misses this."""
        if self._widget is not None:
            update_display({"text/plain": why}, raw=True, display_id=f"{self._key}-live")


def _client() -> str | None:
    """The front end's connection that has sent the current cell."""
    request: dict[str, Any] = getattr(get_ipython(), "parent_header", {})
    session: str | None = request.get("header", {}).get("session")
    return session


def _is_over(state: RunState) -> bool:
    return state.stopped and not state.releasing


def _rest(state: RunState, cost: float) -> float:
    """Seconds until the next redraw, given that the last one took `cost` of the kernel's time."""
    waiting = state.waiting
    moving = [rank for rank in state.ranks if rank.busy and rank.rank not in waiting]
    if any(rank.step <= STEADY_AFTER for rank in moving):
        return max(POLL_INTERVAL, 30 * cost)
    if moving or waiting:
        return max(1, 100 * cost)
    return max(2, 200 * cost)
