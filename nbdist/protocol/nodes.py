"""What passes between the kernel and nodes that are not its own children."""

from nbdist.protocol.commands import Assignment, Interpreter, NodeCommand, Start
from nbdist.protocol.events import Event, Note
from nbdist.protocol.program import Program, RankPlan
from nbdist.protocol.records import Frame, Group, Record
from nbdist.protocol.verdict import Verdict

SCRIPT = "the script"  # among the facts of a survey


class Hello(Record, frozen=True):
    """A node's first words on every connection."""

    host: str
    pid: int
    index: int | None = None  # the node rank that it asks for; None takes the first free one
    attaching: bool = False  # it serves processes that attach, and starts none
    returning: bool = False  # a notebook has welcomed it before
    dialled: str = ""  # the numeric address at which it has reached the notebook


class NodeExiting(Event, frozen=True):
    """The node has ended its ranks and is about to exit."""

    reason: str


# Nodes that start ranks


class Survey(NodeCommand, frozen=True):
    """End the ranks of any earlier run, and describe the machine as this launch would find it."""

    run: int
    interpreter: Interpreter  # with only the launch's own variables, and "" for the node's Python
    program: Program
    nproc: int | None  # for each node; None is one for each GPU
    cpu_chosen: bool
    machines: int
    alone: bool  # every node is on one host
    master_address: str | None
    master_port: int | None
    serves_store: bool
    scratch: str | None  # a folder of the kernel's that the launch refers to
    files: dict[str, bytes | None]  # its content by relative path; None is a folder
    outward: str | None = None  # for the node beside the run, where the others reach its machine


class Surveyed(Note, frozen=True):
    gpus: int  # that the ranks could use
    obstacle: Verdict | None  # to running them on GPUs
    occupant: str | None  # another process on one of those GPUs
    facts: dict[str, str]  # that ought to be the same on every node
    addresses: tuple[str, ...]
    store: tuple[str, int] | None


class RemoteStart(NodeCommand, frozen=True):
    """The node completes the order's interpreter from its own Python and environment."""

    order: Start
    defaults: dict[str, str]  # the variables that give way to the node's own


class Unreachable(Note, frozen=True):
    """The addresses that have stopped acknowledging what this node's ranks send."""

    addresses: tuple[str, ...]


# Processes that attach


class AttachRequested(Event, frozen=True):
    """A process asks to be watched."""

    pid: int
    title: str
    rank: int | None  # what it calls itself, if anything
    world_size: int | None
    on_gpu: bool


class Admit(NodeCommand, frozen=True):
    pid: int
    plan: RankPlan


class Admission(Record, frozen=True):
    """A node's answer to `AttachRequested`."""

    assignment: Assignment | None
    refusal: str = ""


class GroupPosition(Note, frozen=True):
    """An attached process's place in one of its groups, which counts its members its own way."""

    group: Group  # with no ranks: only the kernel knows who its members are
    position: int
    size: int
    earlier_calls: int = 0  # made before it attached


class Caller(Note, frozen=True):
    """A thread's first collective, or its first barrier."""

    thread: str | None  # None for the main one
    op: str
    where: Frame | None
    visible: str | None  # CUDA_VISIBLE_DEVICES
    gpu: str | None  # the thread's current one, once CUDA has started


class ExitedUnobserved(Note, frozen=True):
    """An attached process exited without reporting. Only its parent can know its exit status."""

    oom_kill: bool
