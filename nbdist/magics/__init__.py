"""The `%dist_*` magics. They parse, call the library and display."""

from typing import Any

from nbdist.magics.attach import AttachMagics
from nbdist.magics.bisect import BisectMagics
from nbdist.magics.breaks import BreakMagics
from nbdist.magics.cells import CellMagics
from nbdist.magics.compare import CompareMagics
from nbdist.magics.completion import register_completion
from nbdist.magics.diff import DiffMagics
from nbdist.magics.doctor import DoctorMagics
from nbdist.magics.estimate import EstimateMagics
from nbdist.magics.explain import ExplainMagics
from nbdist.magics.inspect import InspectMagics
from nbdist.magics.memory import MemoryMagics
from nbdist.magics.recordings import RecordingMagics
from nbdist.magics.report import ReportMagics
from nbdist.magics.stepping import SteppingMagics
from nbdist.magics.timeline import TimelineMagics
from nbdist.magics.why import WhyMagics
from nbdist.views.notebook import preload_dashboard

MAGICS = (
    SteppingMagics,
    BreakMagics,
    CellMagics,
    AttachMagics,
    DoctorMagics,
    WhyMagics,
    CompareMagics,
    ExplainMagics,
    InspectMagics,
    ReportMagics,
    RecordingMagics,
    DiffMagics,
    MemoryMagics,
    TimelineMagics,
    BisectMagics,
    EstimateMagics,
)


def register(shell: Any) -> None:
    shell.register_magics(*MAGICS)
    register_completion(shell)
    preload_dashboard()
