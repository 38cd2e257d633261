"""The magic that shows the training timeline."""

from IPython.core.magic import line_magic, magics_class

from nbdist.errors import NbdistError
from nbdist.magics.base import DistMagics, documented_by, magic_parser
from nbdist.views.markup import tag
from nbdist.views.notebook import show, show_curves
from nbdist.views.timeline.curves import CurvePlotter
from nbdist.views.timeline.summary import summary_html, summary_text

TIMELINE = magic_parser(
    "%dist_timeline",
    "Show each rank's loss, gradient norm, learning rate, step time and peak memory for every "
    "optimizer step so far, with any loss spikes and what a step's time goes to.",
    "%dist_timeline",
)


@magics_class
class TimelineMagics(DistMagics):
    @line_magic
    @documented_by(TIMELINE)
    def dist_timeline(self, line: str) -> None:
        self.parse(TIMELINE, line)
        with self.cluster.lock:
            state = self.cluster.state
            plots = CurvePlotter().plots(state)
            text, summary = summary_text(state), summary_html(state)
        if not plots:
            raise NbdistError(
                "No optimizer has stepped yet, so there is no timeline; run %dist_continue."
            )
        heading = f"{plots[0].steps[-1]:,} steps so far."
        show_curves(plots)
        show(f"{heading}\n{text}".rstrip(), tag("div.timeline", summary))
