"""The dashboard's end of the line to the page. Importing this imports ipywidgets."""

import gzip
import threading
import time
from collections.abc import Mapping
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import anywidget
import ipywidgets
import traitlets
from IPython.display import display

from nbdist.views import html
from nbdist.views.busy_kernel import answer_while_busy
from nbdist.views.markup import Html, asset, tag

BEAT = 2.0  # seconds; page.js says that a widget is not live when it has missed two

_BUTTONS = {
    "step": "Run to the end of the next stage",
    "next": "Run one line of your code",
    "continue": "Run on without pausing",
    "interrupt": "Pause the ranks, or free them from a hang",
    "restart": "Start again with the edited code",
    "stop": "End the ranks",
}
_PARTS = (
    *("heading", "notices", "grid", "waits", "gauges", "verdict", "details", "memory"),
    *("problem", "stacks", "breakdown", "steps"),
)

_live: set[str] = set()  # the ids of the widgets that the kernel keeps up to date


class _View(anywidget.AnyWidget):
    _esm = traitlets.Unicode().tag(sync=True)
    source = traitlets.Instance(ipywidgets.Widget).tag(sync=True, **ipywidgets.widget_serialization)


class PlotWidget(ipywidgets.Widget):
    """All that the page shows is in traits, so a reloaded page finds it again.

    An anywidget only draws them: it drops every message to itself, for good, once a busy page
    has taken 2 s to load its module.
    """

    frame = traitlets.Unicode().tag(sync=True)
    beat = traitlets.Float().tag(sync=True)  # when the kernel last vouched for the other traits

    def __init__(self, frame: Html, *scripts: str) -> None:
        self._syncing = threading.RLock()
        super().__init__(frame=frame, beat=time.time())
        self._view = _View(_esm="".join(map(asset, ("page.js", *scripts))), source=self)
        self.on_msg(self._catch_up)
        _live.add(self.model_id)
        answer_while_busy(_is_live)
        threading.Thread(target=self._beat, name="nbdist-beat", daemon=True).start()

    def retire(self) -> None:
        """A page that still has it will say that it is not live."""
        _live.discard(self.model_id)

    def _beat(self) -> None:
        while self.comm is not None and self.model_id in _live:
            self.update({"beat": time.time()})
            time.sleep(BEAT)

    def _catch_up(self, _widget: object, message: dict[str, Any], _buffers: object) -> None:
        """A page loses the changes that are sent while it is still loading."""
        if "needs_plotly" in message:  # each view says so as it is drawn
            with self._syncing:
                self.send_state()

    def set_state(self, sync_data: dict[str, Any]) -> None:
        with self._syncing:
            super().set_state(sync_data)

    def show(self, display_id: str, *, update: bool = False) -> None:
        bundle = self._view._repr_mimebundle_()
        if isinstance(bundle, tuple):
            data, metadata = bundle
        else:
            data, metadata = (bundle or {}, {})
        shown = {**data, "text/plain": ""}
        display(shown, raw=True, metadata=metadata, display_id=display_id, update=update)

    def update(self, traits: Mapping[str, object]) -> None:
        """Send those that changed, in one message."""
        with self._syncing, self.hold_sync():
            for name, value in traits.items():
                setattr(self, name, value)

    def send_plotly(self, *, asked: bool = False) -> None:
        """As a message and not a trait, which would be saved with the notebook.

        A page that has not asked may not be listening yet, and only the view's messages wait.
        """
        sender = self if asked else self._view
        sender.send({"plotly": True}, [_plotly_js()])


class DashboardWidget(PlotWidget):
    parts = traitlets.Tuple(_PARTS).tag(sync=True)
    controls = traitlets.Dict().tag(sync=True)
    plot = traitlets.Dict(None, allow_none=True).tag(sync=True)
    curves = traitlets.List(traitlets.Dict()).tag(sync=True)
    output = traitlets.Unicode().tag(sync=True)
    filter = traitlets.Dict({"rank": "", "text": ""}).tag(sync=True)  # pages set it
    listing = traitlets.Unicode().tag(sync=True)
    source_pane = traitlets.Dict().tag(sync=True)

    heading = traitlets.Unicode().tag(sync=True)
    notices = traitlets.Unicode().tag(sync=True)
    grid = traitlets.Unicode().tag(sync=True)
    waits = traitlets.Unicode().tag(sync=True)
    gauges = traitlets.Unicode().tag(sync=True)
    verdict = traitlets.Unicode().tag(sync=True)
    details = traitlets.Unicode().tag(sync=True)
    memory = traitlets.Unicode().tag(sync=True)
    steps = traitlets.Unicode().tag(sync=True)
    problem = traitlets.Unicode().tag(sync=True)
    stacks = traitlets.Unicode().tag(sync=True)
    breakdown = traitlets.Unicode().tag(sync=True)

    def __init__(self, key: str) -> None:
        super().__init__(_frame(key), "source.js", "timeline.js", "dashboard.js")


def _is_live(model_id: str) -> bool:
    return model_id in _live


def _frame(key: str) -> Html:
    buttons = [
        tag("button", action.title(), data_action=action, title=purpose)
        for action, purpose in _BUTTONS.items()
    ]
    filters = tag(
        "div.filters",
        tag("input", type="number", min=0, placeholder="rank", aria_label="Show only this rank"),
        tag("input", type="search", placeholder="lines containing", aria_label="Filter the lines"),
    )
    board = html.board(
        {
            "controls": (tag("span", data_slot="hint"), buttons),
            "source": _source_pane(),
            "plot": (tag("p.caption"), tag("div.canvas")),
            "curves": (tag("select.caption", aria_label="Which curve"), tag("div.canvas")),
        },
        drawers={
            "Output": (filters, tag("div", data_slot="output")),
            "Stacks": (
                tag("button.inquiry", "Read the stacks", data_action="stacks"),
                tag("pre", data_slot="stacks"),
            ),
            "Memory": (
                tag("div", data_slot="memory"),
                tag("button", "What does it hold?", data_action="breakdown"),
                tag("div", data_slot="breakdown"),
            ),
            "Bisect": tag(
                "form.bisect",
                tag("input", value="batch_size=1..256", aria_label="NAME=LO..HI"),
                tag("button", "Find the largest that fits"),
                tag(
                    "span.faint", "This ends the ranks, and relaunches the command for each trial."
                ),
            ),
        },
        tabs=key,
    )
    return html.styled(
        tag("style", asset("controls.css"), asset("source.css"), hiding_copy(key)),
        board,
        board=True,
    )


def _source_pane() -> Html:
    def part(selector: str, name: str) -> Html:
        return tag(selector, data_part=name)

    tools = (
        part("b", "file"),
        part("span.faint.small", "others"),
        tag(
            "button", "Into", data_action="into", title="Stop in the function that this line calls"
        ),
        tag("button", "Out", data_action="out", title="Run until this function has returned"),
    )
    beside = tag("div.beside", part("div", "stack"), part("div", "variables"))
    return tag(
        "details.source",
        tag("summary", "Source"),
        tag("div.tools", tools),
        part("p", "problem"),
        tag("div.columns", part("div", "listing"), beside),
    )


def hiding_copy(key: str) -> Html:
    """For as long as a widget is on the page, its saved copy is not needed."""
    copy = f'[data-nbdist-copy="{key}"]'
    return Html(f"{copy}, .jp-OutputArea-child:has({copy}) {{ display: none; }}")


@cache
def _plotly_js() -> bytes:
    spec = find_spec("plotly")  # reading the file needs no import
    if spec is None or spec.origin is None:
        raise FileNotFoundError("The plot needs plotly: pip install plotly")
    script = Path(spec.origin).parent / "package_data" / "plotly.min.js"
    return gzip.compress(script.read_bytes(), compresslevel=1)
