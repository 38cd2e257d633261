"""What a rank's probes read from its live objects, for the rules that explain a failure."""

from typing import Literal

from nbdist.protocol.events import Note
from nbdist.protocol.records import Collective, Error, Frame, Record, Stack

Framework = Literal["torch", "accelerate", "trainer"]  # what built the DDP wrapper


def error_key(kind: str, message: str) -> str:
    """Ties a note to its error, since a rank may have raised and caught others before."""
    return f"{kind}: {message[:40]}"


class TensorFacts(Record, frozen=True):
    name: str
    shape: tuple[int, ...]
    dtype: str
    device: str
    parameter: bool = False
    requires_grad: bool = False
    non_finite: int | None = None  # None if the values cannot be read


# About one error


class ErrorNote(Note, frozen=True, kw_only=True):
    about: str = ""  # see error_key


class Operands(ErrorNote, frozen=True):
    """The tensors that the failing call was working on."""

    module: str | None  # the innermost module that was running, as `layers.0.fc (Linear)`
    tensors: tuple[TensorFacts, ...]
    condition: str = ""  # the test of the `if` that guards the user's line


class ModelFacts(ErrorNote, frozen=True):
    kind: str
    parameters: int
    trainable: int
    samples: tuple[TensorFacts, ...]  # the first parameter of each dtype, device and trainability
    tables: dict[str, int]  # the rows of each embedding
    tokens: int | None = None  # the length of the tokenizer, if one is in reach
    device_map: tuple[str, ...] = ()  # the devices of `hf_device_map`
    adapter: Literal["none", "trainable", "inference"] = "none"
    frozen_checkpointing: bool = False  # reentrant checkpointing is on, and its inputs are frozen


class ShardedWeight(ErrorNote, frozen=True):
    name: str
    scheme: Literal["FSDP", "fully_shard", "ZeRO-3"]
    held: str  # what this rank has of it
    shape: tuple[int, ...]
    call: str  # the call that the user's line made
    gathering: bool  # the line is in a block that gathers weights, which has ended since


class BadIndex(ErrorNote, frozen=True):
    kind: Literal["token id", "position", "token type", "label", "index"]
    value: int
    size: int
    table: str


class GraphCut(ErrorNote, frozen=True):
    """The statement after which the loss no longer depends on the parameters."""

    where: Frame
    how: str


class LoraTargets(ErrorNote, frozen=True):
    model: str
    wanted: tuple[str, ...]
    available: dict[str, int]  # the last part of each adaptable layer's name, and its count
    is_pattern: bool = False  # one string rather than a list, which peft reads as a regex


class MarkedTwice(ErrorNote, frozen=True):
    parameter: str | None
    reentrant: bool
    find_unused: bool
    framework: Framework


class MissingName(ErrorNote, frozen=True):
    """An attribute, import or keyword argument that a library does not have."""

    kind: Literal["name", "attribute", "argument"]  # of a module, an object, or a function
    owner: str
    name: str
    library: str  # with its version
    similar: str | None
    user: str | None  # the library that asked for it, if it was not the script


class BadUsage(ErrorNote, frozen=True):
    """argparse refused the command line."""

    message: str
    usage: str


class FreeSpace(ErrorNote, frozen=True):
    path: str
    free: int
    total: int


class PortHolder(ErrorNote, frozen=True):
    port: int
    holder: str | None  # for display
    pid: int | None = None


class WorkerDeath(ErrorNote, frozen=True):
    """A DataLoader worker died without raising."""

    report: str  # torch's own, which names the signal
    stack: Stack | None
    oom_kill: bool


class CudaFacts(ErrorNote, frozen=True):
    torch: str
    build: str | None  # the CUDA version that torch was built for
    visible: str | None  # CUDA_VISIBLE_DEVICES
    count: int
    local_rank: int
    local_ranks: int
    current: int | None = None  # on the thread that failed; None until CUDA has started
    sticky: bool = False
    blocking: bool = False  # CUDA_LAUNCH_BLOCKING is on
    capability: str | None = None
    architectures: tuple[str, ...] = ()
    forked_at: Frame | None = None  # where the rank first forked after CUDA had started


# Noted ahead, since the rank may be blocked or dead by the time that they matter


class WrappedModel(Note, frozen=True):
    """The model that the rank is about to hand to DDP or FSDP1, or gave to `fully_shard`."""

    wrapper: str
    members: tuple[int, ...]  # the ranks that must have the same model
    digest: int
    tensors: tuple[TensorFacts, ...]
    where: Frame | None
    branch: Frame | None = None  # where it first made a parameter under an `if` on the rank


class GradientsMissing(Note, frozen=True):
    """DDP still awaits these gradients after a backward. Empty: a later one brought them."""

    names: tuple[str, ...]
    frozen: bool = False  # they were frozen after DDP had been built
    step: int = 0
    where: Frame | None = None
    framework: Framework = "torch"


class RankSettings(Note, frozen=True):
    """The variables and library versions on which ranks should agree. Secrets are masked."""

    values: dict[str, str]
    at_init: bool
    where: Frame | None


class RankVersions(Note, frozen=True):
    python: str
    platform: str
    libraries: dict[str, str]  # those imported so far


AddressSource = Literal["init_method", "MASTER_ADDR and MASTER_PORT", "a store of the script's own"]


class RendezvousArgs(Note, frozen=True):
    """Where, and as whom, the rank is about to look for its peers."""

    rank: int
    world_size: int
    source: AddressSource
    host: str | None = None  # None for a file or a store of the script's own
    port: int | None = None
    launcher_port: int | None = None
    client_only: bool = False  # torch expects the launcher to serve the store, as under torchrun
    local: bool = True
    listener: str | None = None  # who listens there, if that is not the launcher's port
    where: Frame | None = None


class ThreadDevice(Note, frozen=True):
    """A thread's first collective on a GPU."""

    thread: str
    current: int
    used: int  # the device of the call's tensors
    local_rank: int
    count: int
    where: Frame | None


class AboutToExit(Note, frozen=True):
    """The rank is about to do something after which it, or its peers, cannot say much."""

    how: Literal["destroy_process_group", "os._exit", "os.kill"]
    where: Frame | None
    position: str
    error: Error | None = None  # the exception that it was handling


class Swallowed(Note, frozen=True):
    """The script caught an error, and printed or logged something while it handled it."""

    error: Error
    position: str
    last: Collective | None  # the rank's latest call by then
    handler: Frame | None
    gives_up: bool  # the handler is in no loop, and was not written for this error


class WaitingOnDeadThread(Note, frozen=True):
    """A thread has died, and the script waits without a timeout for what only a thread can give."""

    where: Frame
