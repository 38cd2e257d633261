"""What `inspect` shows below its verdict."""

from nbdist.inspection.watching import Inspection
from nbdist.views.stacks import stacks_text


def details_text(inspection: Inspection) -> str:
    stacks = stacks_text(inspection.stacks)
    if not inspection.ras_report:
        return stacks
    return f"{stacks}\n\nNCCL's RAS report\n{inspection.ras_report}"
