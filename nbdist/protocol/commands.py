"""What the kernel asks of nodes and ranks. Commands flow away from the kernel."""

from typing import Any

import msgspec

from nbdist.protocol.breakpoints import LineMode
from nbdist.protocol.program import RankPlan
from nbdist.protocol.sandbox import Confinement, SandboxRequest

GRACE = 30.0  # seconds from a launcher's SIGTERM to its SIGKILL


class RankCommand(msgspec.Struct, frozen=True, tag=True, tag_field="_"):
    """A rank answers each of these with `Answered`, once it has taken effect."""

    request: int


class Goal(msgspec.Struct, frozen=True):
    """Where a rank is to pause. With nothing set, it runs to the end."""

    stage: str | None = None
    any_stage: bool = False
    step: int | None = None  # after this many optimizer steps in all
    line: LineMode | None = None  # at the next statement


class Resume(RankCommand, frozen=True):
    """`seen` stages were known to the sender. A later one may already have met the goal."""

    goal: Goal
    seen: int


class Pause(RankCommand, frozen=True):
    """Pause after the next stage or optimizer step, or with `at_once` at the user's next line."""

    at_once: bool = False


class PauseReply(msgspec.Struct, frozen=True):
    """The answer to `Pause`."""

    step: int  # the optimizer step that the rank will not pass
    seconds: float  # how long its last one took


class Break(RankCommand, frozen=True):
    """Interrupt the running cell. With `script_too`, stop the script for good when it can."""

    script_too: bool


class Leave(RankCommand, frozen=True):
    """Run to the end and exit, as if nbdist were not there. It is not answered."""


class Order(RankCommand, frozen=True):
    """Calls a feature's `order` by name, before any command that is sent later."""

    name: str
    arguments: tuple[Any, ...] = ()


class Ask(RankCommand, frozen=True):
    question: str
    arguments: dict[str, Any] = {}
    refusal: str | None = None  # why a collective may not be issued while answering
    stalled: bool = False  # some collective is known to lack a peer, or to be stuck


class NodeCommand(msgspec.Struct, frozen=True, tag=True, tag_field="_"):
    pass


class Interpreter(msgspec.Struct, frozen=True):
    """How the ranks' Python is started. Warm ranks need a template with the same values."""

    python: str
    flags: tuple[str, ...]
    cwd: str
    env: dict[str, str]


class Start(NodeCommand, frozen=True):
    """End the ranks of any earlier run, then start these."""

    run: int
    interpreter: Interpreter
    plans: tuple[RankPlan, ...]
    port: int | None
    warm: bool
    prewarm: bool  # prepare warm restarts while the ranks are idle
    sandbox: SandboxRequest | None = None
    grace: float = GRACE
    pickled: bytes = b""  # for a program that is a function, that and its arguments
    # For jobs; see `protocol.jobs`.
    in_job: bool = False  # the running job stays
    job_options: bytes | None = None  # the one plan's program is a new job's command
    adopt: bool = False  # the job starts these ranks itself


class Deliver(NodeCommand, frozen=True):
    run: int
    ranks: tuple[int, ...]
    command: Any  # a RankCommand; the rank decodes it


class DumpStacks(NodeCommand, frozen=True):
    """Read stacks without the ranks' help, for those whose GIL is held."""

    request: int
    ranks: tuple[int, ...]


class PrepareToEnd(NodeCommand, frozen=True):
    """Let the ranks finish their writes, and answer with `ReadyToEnd`."""

    signal: int | None  # then pass them this, as their launcher would, and give them its grace
    stuck: tuple[int, ...] = ()  # the ranks whose calls will never return
    way_out: str = ""  # ends each notice of a wait


class Clear(NodeCommand, frozen=True):
    """End the ranks and answer with `Cleared`."""


class GoOnAlone(NodeCommand, frozen=True):
    """nbdist has failed in an unattended run, so see the training to its end without it."""


class Quit(NodeCommand, frozen=True):
    pass


class Assignment(msgspec.Struct, frozen=True):
    """The first message from a node to a rank."""

    plan: RankPlan
    folder: str  # for the files that must outlive the rank
    store_fd: int | None = None  # a listening socket on which this rank is to serve torch's store
    confinement: Confinement | None = None
    spare_output: tuple[int, int] | None = None  # the job's descriptors, in an unattended run


class TemplateCommand(msgspec.Struct, frozen=True, tag=True, tag_field="_"):
    """From a node to the process that it forks warm ranks from."""


class Preload(TemplateCommand, frozen=True):
    modules: tuple[str, ...]
    roots: tuple[str, ...]


class Fork(TemplateCommand, frozen=True):
    """Comes with the rank's descriptors: its link, stdout, stderr and perhaps the store's."""

    check: bool  # first make sure that no preloaded file has changed


class Forked(msgspec.Struct, frozen=True):
    pid: int | None
    refusal: str | None
    lasting: bool = False  # a new template would refuse too
