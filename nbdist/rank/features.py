"""Which features a launched rank gets. They hear each hook in this order."""

from nbdist.rank.compare import Comparing
from nbdist.rank.debugger import Debugger
from nbdist.rank.dispatch import Dispatch
from nbdist.rank.memory import MemoryWatch
from nbdist.rank.nccl import NcclEnding, NcclWaits
from nbdist.rank.observer import Observer
from nbdist.rank.probes import PROBES
from nbdist.rank.recovery import Recovery
from nbdist.rank.rehearsal import Rehearsal
from nbdist.rank.setup_hooks import SetupHooks
from nbdist.rank.silent import FirstStepsWatch, NonFiniteTracing, NonFiniteWatch
from nbdist.rank.training_hooks import TrainingHooks
from nbdist.rank.trials import Trials
from nbdist.rank.warmth import Warmth

FEATURES: tuple[type[Observer], ...] = (
    Warmth,
    Dispatch,
    Recovery,
    MemoryWatch,
    SetupHooks,
    TrainingHooks,
    NcclWaits,
    NcclEnding,
    Debugger,
    *PROBES,
    Comparing,
    FirstStepsWatch,
    NonFiniteWatch,
    NonFiniteTracing,
    Rehearsal,
    Trials,
)
