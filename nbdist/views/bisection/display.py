"""A search in a notebook: a widget, and beneath it a plain copy, as with the dashboard."""

import threading
import uuid
from collections.abc import Callable
from typing import Any

from IPython.display import display, update_display

from nbdist.bisection.search import BisectionCore
from nbdist.errors import NbdistError
from nbdist.views import html
from nbdist.views.bisection import content
from nbdist.views.figures import PLOTLY_DELAY
from nbdist.views.markup import Html, asset, joined, prose, tag
from nbdist.views.rank_summaries import rank_summaries

_BUSY = "■ stops it; these need --background"
_HELD = "The ranks are held there: ask with `%%dist`, `%dist_memory` or `%dist_debug 0`."


class BisectionDisplay:
    def __init__(self, search: BisectionCore, *, kernel_busy: bool = False, key: str = "") -> None:
        from nbdist.views.bisection.widget import BisectionWidget

        self.kernel_busy = kernel_busy
        self._search = search
        self._key = key or uuid.uuid4().hex
        self._copied = False
        self._problem = ""
        self._opened = Html()
        self._publishing = threading.Lock()
        self._widget = BisectionWidget(self._key, search.subject.range)
        self._widget.on_msg(self._heard)
        search.watch(self.refresh)

    def show(self) -> None:
        """In the current cell."""
        self.refresh()
        self._widget.show(display_id=f"{self._key}-live")
        with self._publishing:
            display(self._copy(), raw=True, display_id=self._key)
            self._copied = True
        if self.kernel_busy:  # so it cannot hear the page ask
            threading.Timer(PLOTLY_DELAY, self._widget.send_plotly).start()

    def take_over(self) -> None:
        """Replace the widget and the copy that had this key: a click has no cell of its own."""
        self._copied = True
        self.refresh()
        self._widget.show(f"{self._key}-live", update=True)

    def refresh(self) -> None:
        search = self._search
        with self._publishing:
            hint = ""
            if self.kernel_busy:
                hint = _BUSY
            traits = {
                **content.sections(search, live=not self.kernel_busy),
                "chart": content.chart(search),
                "controls": {"enabled": self._enabled(), "hint": hint},
                "problem": joined(self._problem or str(search.error or "")),
                "opened": self._opened,
            }
            self._widget.update(traits)
            if self._copied:
                update_display(self._copy(), raw=True, display_id=self._key)

    def _enabled(self) -> list[str]:
        search = self._search
        if self.kernel_busy:
            return []
        if search.status == "searching":
            if search.pausing:
                return ["resume", "stop", "try"]
            return ["pause", "stop", "try"]
        if search.status == "paused":
            return ["resume", "stop", "try"]
        if search.status == "done":
            return ["try"]
        return ["resume", "try"]

    def _copy(self) -> dict[str, str]:
        search = self._search
        age = html.snapshot_parts(may_change=search.status in ("searching", "paused"))
        board = content.board({**content.sections(search, live=False), **age})
        sheet = tag("style", asset("bisection.css"))
        page = html.saved_copy(self._key, sheet, board, beside_widget=True)
        return {"text/plain": content.bisection_text(search), "text/html": page}

    def _heard(self, _widget: object, message: dict[str, Any], _buffers: object) -> None:
        if message.get("needs_plotly"):
            self._widget.send_plotly(asked=True)
        search, value = self._search, message.get("value", 0)
        actions: dict[str, Callable[[], None]] = {
            "pause": search.pause,
            "resume": search.resume,
            "stop": search.stop,
            "try": lambda: search.try_value(value),
            "open": lambda: self._open(value),
        }
        if (action := actions.get(message.get("action", ""))) is not None:
            threading.Thread(target=self._act, args=[action], daemon=True).start()

    def _act(self, action: Callable[[], None]) -> None:
        self._problem, self._opened = "", Html()
        try:
            action()
        except NbdistError as error:
            self._problem, self._opened = str(error), Html()
        self.refresh()

    def _open(self, value: int) -> None:
        title = f"{self._search.subject.range.name}={value}"
        self._opened = tag("p.caption", f"Opening {title} in the stepper…")
        self.refresh()
        cluster = self._search.open(value)
        with cluster.lock:
            self._opened = joined(
                tag("p.caption", f"{title} is open in the stepper"),
                html.verdict_html(cluster.why()),
                html.rank_summaries_html(rank_summaries(cluster.state), folded=True),
                tag("p", prose(_HELD)),
            )
