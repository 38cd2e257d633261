"""The magic that groups ranks by value."""

from IPython.core.magic import line_magic, magics_class

from nbdist.errors import NbdistError
from nbdist.magics.base import DistMagics, documented_by, magic_parser
from nbdist.operations.compare import compare_ranks
from nbdist.views.compare import comparison_html, comparison_text
from nbdist.views.notebook import show

COMPARE = magic_parser(
    "%dist_compare EXPR",
    "Evaluate EXPR on every rank and group the ranks by its value. For tensors, modules and dicts, "
    "show shapes, dtypes, devices, NaNs and the largest difference.",
    "%dist_compare model.lm_head.weight",
)


@magics_class
class CompareMagics(DistMagics):
    @line_magic
    @documented_by(COMPARE)
    def dist_compare(self, line: str) -> None:
        expression = line.strip()
        if expression in ("-h", "--help"):
            self.parse(COMPARE, expression)
        if not expression:
            raise NbdistError("%dist_compare needs an expression, as in %dist_compare model.")
        comparison = compare_ranks(self.cluster, expression)
        show(comparison_text(comparison), comparison_html(comparison))
