"""Which features a launched rank gets. They hear each hook in this order."""

from nbdist.rank.breaks.breakpoints import Breakpoints
from nbdist.rank.breaks.source import SourceQuestions
from nbdist.rank.core.dispatch import CollectiveInterceptor
from nbdist.rank.core.gloo import GlooEnding
from nbdist.rank.core.nccl import NcclEnding, NcclWaits
from nbdist.rank.core.observer import Observer
from nbdist.rank.files import FileWatch, LoadWatch, SaveWatch
from nbdist.rank.loaders import LoaderWatch, SplitLayerWatch
from nbdist.rank.memory import MemoryWatch
from nbdist.rank.probes import PROBES
from nbdist.rank.setup import SettingsReporter, SourceReporter
from nbdist.rank.silent import FirstStepsWatch, NonFiniteTracing, NonFiniteWatch
from nbdist.rank.silent.uninitialised import UninitialisedWatch
from nbdist.rank.start.preload import Preloader
from nbdist.rank.stepping.compare import Comparing
from nbdist.rank.stepping.debugger import Debugger
from nbdist.rank.stepping.ending import Ending
from nbdist.rank.stepping.parallelism import Parallelism
from nbdist.rank.stepping.recovery import Recovery
from nbdist.rank.stepping.save_hooks import SaveHooks
from nbdist.rank.stepping.setup_hooks import SetupHooks
from nbdist.rank.stepping.spawning import SpawnWatch
from nbdist.rank.stepping.training_hooks import TrainingHooks
from nbdist.rank.steps import StepRecorder
from nbdist.rank.trials import TrialObserver
from nbdist.rank.trials.batch_size import BatchSizeWatch
from nbdist.rank.trials.configs import ConfigReads
from nbdist.rank.trials.sandbox import Sandbox

FEATURES: tuple[type[Observer], ...] = (
    Preloader,
    CollectiveInterceptor,
    Recovery,
    MemoryWatch,
    SetupHooks,
    Parallelism,
    TrainingHooks,
    GlooEnding,
    NcclWaits,
    NcclEnding,
    Debugger,
    SpawnWatch,
    Ending,
    *PROBES,
    Comparing,
    LoaderWatch,
    SplitLayerWatch,
    FirstStepsWatch,
    NonFiniteWatch,
    NonFiniteTracing,
    SaveHooks,
    StepRecorder,
    Breakpoints,  # after the checks, so that `suspect` has their reports of a step
    SourceQuestions,
    SourceReporter,
    SettingsReporter,
    UninitialisedWatch,
    FileWatch,
    LoadWatch,
    SaveWatch,
    Sandbox,
    TrialObserver,
    ConfigReads,
    BatchSizeWatch,
)
