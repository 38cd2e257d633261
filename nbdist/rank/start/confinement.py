"""Enters the sandbox that the node has prepared for a rerun."""

import errno
import os
import signal
import sys
import tempfile

import msgspec

from nbdist.common import log
from nbdist.machine import landlock, namespaces
from nbdist.protocol import events as ev
from nbdist.protocol.sandbox import Confinement


def enter(confinement: Confinement) -> None:
    """Before the rank has a second thread. An error here keeps the script from running."""
    log.folder = confinement.logs
    if confinement.temporary is not None:
        os.environ["TMPDIR"] = tempfile.tempdir = confinement.temporary
    if confinement.level == "overlay":
        namespaces.join(confinement.namespaces)
    elif confinement.level == "landlock":
        landlock.write_only_in(confinement.writable)


def refusal(error: OSError, *, warm: bool) -> ev.Event:
    """What to report when `enter` has failed."""
    if warm:
        return ev.WarmRefused("a forked rank could not enter the sandbox")
    why = str(error)
    if error.errno == errno.EINVAL:
        why = "a thread is running as Python starts; look in sitecustomize and in .pth files"
    return ev.LaunchFailed("sandbox-refused", f"A rank could not enter nbdist's sandbox: {why}.")


def run_command() -> None:
    """Start a job's command in the sandbox. The arguments are the confinement, and the command."""
    enter(msgspec.json.decode(sys.argv[1], type=Confinement))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python's own setting would be inherited
    os.execvp(sys.argv[2], sys.argv[2:])
