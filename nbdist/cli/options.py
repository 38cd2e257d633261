"""The options that the magics and the command line share."""

import argparse
import difflib
import functools
import math
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from nbdist.diagnose.causes import silent_causes
from nbdist.errors import NbdistError
from nbdist.launching import LaunchOptions, parse_size

_LISTEN = "this machine's HOST or HOST:PORT, for other machines to reach (default: loopback)"
# Commands begin with these, so no file is meant by them.
_PROGRAMS = {"bash", "sh", "python", "python3", "uv", "make", "torchrun", "accelerate", "deepspeed"}

_HANG_TIMEOUT = "how long the ranks may make no progress before that counts as a hang"
_IGNORE = "do not report this silent fault, such as duplicate-data; repeatable"


class HelpShown(SystemExit):
    """`--help` was answered. It ends a command with status 0, and a magic catches it."""


class Parser(argparse.ArgumentParser):
    """A parser that raises NbdistError where argparse would exit."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "allow_abbrev": False})

    def error(self, message: str) -> NoReturn:
        raise NbdistError(f"{self.prog}: {message.rstrip('.')} (see {self.prog} --help).")

    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        raise HelpShown(status)


def add_launch_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-n",
        "--nproc",
        type=int,
        metavar="N",
        help="how many ranks (default: the command's own count, else the visible GPUs, else 2)",
    )
    add(
        "--device",
        choices=("auto", "cuda", "cpu"),
        default="auto",
        help="where the ranks run (default: on GPUs if there are any)",
    )
    add("--share-gpu", action="store_true", help="let the ranks outnumber the GPUs, which is slow")
    add("--env", action="append", metavar="K=V", help="set a variable in the ranks; repeatable")
    add(
        "--memory-limit",
        action="append",
        metavar="[RANK=]SIZE",
        help="limit the tensor memory of every rank, or of one, as in 600MiB or 1=2GiB; repeatable",
    )
    add("--track-memory", action="store_true", help="track what each rank's memory holds")
    add(
        "--hang-timeout",
        type=float,
        metavar="SECONDS",
        help=_HANG_TIMEOUT,
    )
    add("--ignore", action="append", metavar="CAUSE", help=_IGNORE)
    start = parser.add_mutually_exclusive_group().add_argument
    start("--warm", action="store_const", const=True, help="fork ranks with the libraries imported")
    start("--cold", action="store_const", const=False, dest="warm", help="start fresh interpreters")
    _add_machine_options(parser)


def add_record_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--record",
        metavar="FILE",
        help="write the run to this new file as it goes, for %%dist_open or nbdist open",
    )


def _add_machine_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "several machines (-n then counts the ranks of each)"
    ).add_argument
    add("--nnodes", type=int, metavar="N", help="how many machines")
    add("--listen", metavar="ADDRESS", help=_LISTEN)
    add("--engine", choices=("torchrun", "slurm"), help="what starts the nodes (default: torchrun)")
    add("--srun", metavar="OPTIONS", help='srun\'s own options, as in "-p gpu --gpus-per-node 4"')


def add_attach_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-n", "--nproc", type=int, metavar="N", help="how many processes to expect")
    add("--listen", metavar="ADDRESS", help=_LISTEN)
    add("--hang-timeout", type=float, metavar="SECONDS", help=_HANG_TIMEOUT)
    add("--ignore", action="append", metavar="CAUSE", help=_IGNORE)


def attach_options(namespace: argparse.Namespace) -> LaunchOptions:
    return LaunchOptions(
        nproc=namespace.nproc,
        listen=namespace.listen,
        hang_timeout=namespace.hang_timeout,
        ignore=silent_causes(namespace.ignore or ()),
    )


def add_inspect_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "pid",
        nargs="?",
        type=int,
        metavar="PID",
        help="the job's launcher or any of its ranks (default: your only job on this machine)",
    )
    parser.add_argument(
        "--seconds", type=int, default=3, metavar="N", help="watch for this long (default: 3)"
    )


def add_doctor_options(parser: argparse.ArgumentParser) -> None:
    add_launch_options(parser)
    parser.add_argument(
        "--collectives",
        action="store_true",
        help="also run a real all_reduce, and if it fails find the NCCL setting that fixes it",
    )


def add_bisect_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("range", metavar="NAME=LO..HI", help="as in batch_size=1..256")
    parser.add_argument(
        "--steps",
        type=int,
        default=2,
        metavar="N",
        help="optimizer steps in each trial, or runs of the cell (default: 2)",
    )
    add_launch_options(parser)


def add_estimate_options(parser: argparse.ArgumentParser) -> None:
    """Each is an argument of `nbdist.estimate`, which has the defaults."""
    add = functools.partial(parser.add_argument, default=argparse.SUPPRESS)
    add("model", metavar="MODEL", help="a hub name, a model's folder or a config.json")
    add("-n", "--nproc", type=int, metavar="N", help="ranks (default: the visible GPUs, else 2)")
    add("--batch-size", type=int, metavar="N", help="per rank (default: 1)")
    add("--seq-len", type=int, metavar="N", help="tokens in each sequence (default: 512)")
    add("--dtype", choices=("fp32", "fp16", "bf16"), help="of the weights (default: fp32)")
    add("--lora-r", type=int, metavar="R", help="train LoRA adapters of this rank, and no more")
    add("--lora-targets", metavar="NAMES", help="as in q_proj,v_proj, or all-linear")
    add("--checkpointing", action="store_true", help="recompute each block's activations")
    add("--quantize", choices=("4bit", "8bit"), help="the frozen linear layers, by arithmetic")
    add("--strategy", choices=("ddp", "fsdp"), help="across the ranks (default: ddp)")
    add("--gpu-memory", metavar="SIZE", help="say whether it fits a card, as in 48GiB")
    add(
        "--device",
        choices=("auto", "cuda", "cpu"),
        help="whose kernels to assume (default: a GPU's, if one is visible or has its size given)",
    )


def parse(
    parser: argparse.ArgumentParser, words: Sequence[str]
) -> tuple[argparse.Namespace, list[str]]:
    """Parse our options and the parser's positionals, and return COMMAND's words untouched."""
    options: list[str] = []
    positionals: list[str] = []
    rest = list(words)
    while rest and rest[0] not in ("--", "-m"):
        if rest[0].startswith("-") and rest[0] != "-":
            length = _option_length(parser, rest[0])
            if rest[0] == "--record" and _PROGRAMS.intersection(rest[1:2]):
                raise NbdistError(f"--record needs a file before {rest[1]}, such as run.nbdist.")
            # The value of --srun is itself options.
            if rest[0] == "--srun":
                options.append("=".join(rest[:length]))
            else:
                options += rest[:length]
            del rest[:length]
        elif len(positionals) < _positional_count(parser):
            positionals.append(rest.pop(0))
        else:
            break
    if rest[:1] == ["--"]:
        rest = rest[1:]
    return parser.parse_args(positionals + options), rest


def launch_options(namespace: argparse.Namespace) -> LaunchOptions:
    return LaunchOptions(
        nproc=namespace.nproc,
        device=namespace.device,
        env=variables(namespace.env),
        warm=namespace.warm,
        hang_timeout=namespace.hang_timeout,
        memory_limits=dict(map(_memory_limit, namespace.memory_limit or ())),
        track_memory=namespace.track_memory,
        nnodes=namespace.nnodes,
        listen=namespace.listen,
        engine=namespace.engine,
        srun=namespace.srun,
        share_gpu=namespace.share_gpu,
        ignore=silent_causes(namespace.ignore or ()),
    )


def variables(settings: Sequence[str] | None) -> dict[str, str]:
    """The values of `--env`."""
    return dict(map(_variable, settings or ()))


def _option_length(parser: argparse.ArgumentParser, word: str) -> int:
    """How many words the option takes up, itself included."""
    actions = parser._option_string_actions
    if word in actions:
        nargs = actions[word].nargs
        if isinstance(nargs, int):
            return 1 + nargs
        return 2
    name = word.partition("=")[0]
    if name not in actions and word[:2] not in actions:  # the latter as in -n2
        raise NbdistError(_no_such_option(parser, name))
    return 1


def _no_such_option(parser: argparse.ArgumentParser, name: str) -> str:
    # Without their dashes, which make any two short options look alike.
    known = {option[2:]: option for option in parser._option_string_actions if len(option) > 2}
    typed = name.lstrip("-")
    close = difflib.get_close_matches(typed, known, n=1, cutoff=0.8)
    close += [word for word in known if word.startswith(typed) or typed.startswith(word)]
    hint = f"did you mean {known[close[0]]}?" if close else f"see {parser.prog} --help."
    text = f"{parser.prog} has no option {name}; {hint}"
    if "COMMAND" in (parser.usage or ""):
        text += " The options of a script or a launcher go after its name."
    return text


def _positional_count(parser: argparse.ArgumentParser) -> float:
    actions = [action for action in parser._actions if not action.option_strings]
    return sum(math.inf if action.nargs in ("*", "+") else 1 for action in actions)


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise NbdistError(f"--env takes NAME=VALUE, as in --env NCCL_DEBUG=INFO, not {text!r}.")
    return name, value


def _memory_limit(text: str) -> tuple[int | None, int]:
    rank, equals, size = text.rpartition("=")
    if equals and not re.fullmatch("[0-9]{1,9}", rank):
        raise NbdistError(f"--memory-limit takes SIZE or RANK=SIZE, as in 1=600MiB, not {text!r}.")
    return int(rank) if equals else None, parse_size(size)
