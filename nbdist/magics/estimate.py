"""`%dist_estimate`: the peak, before any launch."""

from IPython.core.magic import line_magic, magics_class
from IPython.display import display

from nbdist.cli.options import add_estimate_options
from nbdist.estimation.estimates import estimate
from nbdist.magics.base import DistMagics, documented_by, magic_parser
from nbdist.views.memory.estimate import estimate_html, estimate_text

ESTIMATE = magic_parser(
    "%dist_estimate MODEL [OPTIONS]",
    "Predict one rank's peak for AdamW training, without loading any weights.",
    "%dist_estimate config.json --dtype bf16 --lora-r 8 --gpu-memory 48GiB",
)
add_estimate_options(ESTIMATE)


@magics_class
class EstimateMagics(DistMagics):
    @line_magic
    @documented_by(ESTIMATE)
    def dist_estimate(self, line: str) -> None:
        found = estimate(**vars(self.parse(ESTIMATE, line)))
        bundle = {"text/plain": estimate_text(found), "text/html": str(estimate_html(found))}
        display(bundle, raw=True)
