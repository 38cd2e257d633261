"""A search's end of the line to the page. Importing this imports ipywidgets."""

import traitlets

from nbdist.bisection.parameter import Range
from nbdist.views import html
from nbdist.views.bisection import content
from nbdist.views.markup import Html, asset, tag
from nbdist.views.widget import PlotWidget, hiding_copy

_BUTTONS = {
    "pause": "Let this trial end, and start no other",
    "resume": "Continue the search",
    "stop": "Abandon this trial, and keep the bracket found so far",
}


class BisectionWidget(PlotWidget):
    controls = traitlets.Dict({"enabled": [], "hint": ""}).tag(sync=True)
    chart = traitlets.Dict(None, allow_none=True).tag(sync=True)

    heading = traitlets.Unicode().tag(sync=True)
    problem = traitlets.Unicode().tag(sync=True)
    findings = traitlets.Unicode().tag(sync=True)
    trials = traitlets.Unicode().tag(sync=True)
    opened = traitlets.Unicode().tag(sync=True)
    notices = traitlets.Unicode().tag(sync=True)

    def __init__(self, key: str, span: Range) -> None:
        super().__init__(_frame(key, span), "bisection.js")


def _frame(key: str, span: Range) -> Html:
    controls = (
        tag("span", data_slot="hint"),
        [
            tag("button", action.title(), data_search=action, title=purpose)
            for action, purpose in _BUTTONS.items()
        ],
        tag("input", type="number", min=span.low, max=span.high, aria_label="A value to try"),
        tag("button", "Try", data_search="try", title="Make this value the next trial"),
    )
    board = content.board({"controls": controls, "chart": tag("div.canvas")})
    sheets = tag("style", asset("controls.css"), asset("bisection.css"), hiding_copy(key))
    return html.styled(sheets, board, board=True)
