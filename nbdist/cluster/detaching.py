"""A run that outlives its kernel. A process of its own keeps it, and notebooks connect to that."""

import math
import os
import signal
import subprocess
import sys
from pathlib import Path

from nbdist.cluster.live import LiveCore
from nbdist.cluster.opened import OpenedCore
from nbdist.cluster.serving import RunServer
from nbdist.cluster.signals import Signalled, raise_on_signals
from nbdist.common.log import log_bug
from nbdist.diagnose.live import interrupted
from nbdist.errors import NbdistError
from nbdist.launching import LaunchSpec
from nbdist.launching.environment import LOOPBACK
from nbdist.launching.spec import decode_spec, encode_spec
from nbdist.machine.addresses import Endpoint
from nbdist.machine.lending import own_path

_READY = b"ready"
_BOOT = (
    "import sys; sys.path[:] = sys.argv.pop(1).split(':'); "
    "from nbdist.cluster.detaching import main; main()"
)


def launch_detached(spec: LaunchSpec, file: Path) -> OpenedCore:
    said = subprocess.run(
        [sys.executable, "-c", _BOOT, own_path(), str(file)],
        input=encode_spec(spec),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
        check=False,
    ).stdout
    if not said.endswith(_READY):
        raise NbdistError(said.decode(errors="replace").strip() or "The run could not be detached.")
    return OpenedCore(file, function=spec.call)


def main() -> None:
    """The launch comes on standard input, and the argument is the recording."""
    spec, file = decode_spec(sys.stdin.buffer.read()), Path(sys.argv[1])
    if os.fork():  # a kernel that shuts down ends its children
        os._exit(0)
    cluster = None
    try:
        cluster = LiveCore(spec)
        cluster.record_to(file)
        server = RunServer(cluster, Endpoint(LOOPBACK), "This run was launched with --detach.")
    except NbdistError as error:
        if cluster is not None:
            cluster.end()
        sys.exit(str(error))
    cluster.recorder.flush()
    os.write(1, _READY)
    for fd in (0, 1, 2):
        os.dup2(os.open(os.devnull, os.O_RDWR), fd)
    try:
        raise_on_signals()
        server.serve(math.inf)
    except Signalled as signalled:
        if cluster.state.status not in ("finished", "failed", "hung"):  # those have their verdict
            cluster.conclude(interrupted(cluster.why(), signalled.number))
        cluster.end(signalled.number)
    except Exception as error:
        log_bug("A detached run failed", error)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        cluster.stop()
        server.close()
