"""Show views in whatever front end there is: HTML where it can be had, and always text."""

import importlib
import sys
import threading
from contextlib import suppress
from typing import TYPE_CHECKING

from IPython.core.getipython import get_ipython
from IPython.display import display

from nbdist.protocol.verdict import Verdict
from nbdist.state import RunState
from nbdist.views import html
from nbdist.views.figures import PLOTLY
from nbdist.views.markup import Html
from nbdist.views.plot import Plot
from nbdist.views.plot_image import plot_html
from nbdist.views.rank_summaries import rank_summaries
from nbdist.views.text import status_text, step_text, verdict_text
from nbdist.views.timeline.figure import timeline_figure

if TYPE_CHECKING:
    from nbdist.bisection.search import BisectionCore
    from nbdist.cluster import ClusterCore
    from nbdist.views.dashboard.display import Dashboard


class Printed:
    """A terminal shows the dashboard once, and has no saved copy to refresh."""

    def refresh_saved(self) -> None:
        pass


def show_verdict(verdict: Verdict) -> None:
    show(verdict_text(verdict), html.verdict_html(verdict))


def show_step(state: RunState) -> None:
    show(step_text(state), html.rank_summaries_html(rank_summaries(state)))


def show_curves(plots: list[Plot]) -> None:
    if plots and in_kernel():
        picture = str(plot_html(plots[0]))  # for a front end without plotly
        display({PLOTLY: timeline_figure(plots), "text/html": picture}, raw=True)


def preload_dashboard() -> None:
    """Import ipywidgets on the side, so that the first launch does not wait for it."""

    def load() -> None:
        for module in ("dashboard.display", "widget"):
            with suppress(ImportError):
                importlib.import_module(f"nbdist.views.{module}")

    if in_kernel():
        threading.Thread(target=load, name="nbdist-preload", daemon=True).start()


def show_dashboard(cluster: "ClusterCore") -> "Dashboard | Printed":
    """Show the dashboard in the current cell. It follows the cluster until that stops."""
    if not in_kernel():
        with cluster.lock:
            text = status_text(cluster.state)
        print(text)
        return Printed()
    from nbdist.views.dashboard.display import Dashboard

    dashboard = Dashboard.of(cluster)
    dashboard.show()
    return dashboard


def run_and_show(search: "BisectionCore", *, background: bool) -> None:
    from nbdist.views.bisection import content
    from nbdist.views.bisection.display import BisectionDisplay

    if not in_kernel():
        content.print_trials(search, sys.stdout)
        search.resume()
        if not background:
            search.wait()
            print(content.conclusion_text(search.findings(), search.verdict))
        return
    shown = BisectionDisplay(search, kernel_busy=not background)
    search.resume()
    shown.show()
    try:
        if not background:
            search.wait()
    finally:
        shown.kernel_busy = False
        shown.refresh()


def in_kernel() -> bool:
    return getattr(get_ipython(), "kernel", None) is not None


def show(text: str, markup: Html) -> None:
    if in_kernel():
        display({"text/plain": text, "text/html": str(html.styled(markup))}, raw=True)
    else:
        print(text)
