"""The `nbdist` command. Each subcommand is a module here with a `main(words) -> int`."""

import contextlib
import errno
import importlib
import os
import sys
from collections.abc import Sequence
from typing import TextIO

from nbdist.common.wording import did_you_mean
from nbdist.errors import NbdistError
from nbdist.protocol.version import __version__

COMMANDS = {
    "run": "run a training command, and say why it fails or hangs if it does",
    "explain": "say why a run failed, from its log or its flight-recorder dumps",
    "inspect": "say why a job that is already running hangs, from outside",
    "open": "show a recorded run and its verdict",
    "diff": "show what differs between two recorded runs, and where they part",
    "stop": "end a detached or held run",
    "doctor": "check the machine and a launch before it runs",
    "bisect": "find the largest batch size, or other value, that fits in memory",
    "estimate": "predict a model's peak memory without loading its weights",
    "attach": "watch the workers of a command that starts its own, as Ray does",
    "node": "join a notebook's launch on several machines",
    "demo": "open the tutorials in JupyterLab",
}


def main(argv: Sequence[str] | None = None) -> int:
    """0 for the outcome `ok`, 1 for any other, and 2 for a wrong call or unreadable input."""
    if argv is None:
        argv = sys.argv[1:]
    name, *words = argv or [""]
    if name in ("-h", "--help", "help", "--version"):
        print(f"nbdist {__version__}" if name == "--version" else _usage())
        return 0
    if name not in COMMANDS:
        if name:
            hint = did_you_mean(name, COMMANDS) or "."
            print(f"nbdist: there is no command {name!r}{hint}", file=sys.stderr)
        print(_usage(), file=sys.stderr)
        return 2
    try:
        status: int = importlib.import_module(f"nbdist.cli.{name}").main(words)
        sys.stdout.flush()
    except NbdistError as error:
        print(error, file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as with `| head`
        _discard(sys.stdout)
        return 141
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        target = error.filename or "the output"
        with contextlib.suppress(OSError):
            print(f"Cannot write {target} ({error.strerror}): free some space.", file=sys.stderr)
        _discard(sys.stdout)
        _discard(sys.stderr)
        return 2
    return status


def _discard(stream: TextIO) -> None:
    """The flush at exit must not fail again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _usage() -> str:
    commands = "\n".join(f"  {name:10}{purpose}" for name, purpose in COMMANDS.items())
    return (
        f"usage: nbdist COMMAND [OPTIONS]\n\n{commands}\n\n"
        "example: nbdist run torchrun --nproc-per-node 4 train.py --batch-size 8\n"
        "nbdist COMMAND --help shows a command's options."
    )
