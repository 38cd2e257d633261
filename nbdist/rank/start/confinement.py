"""Enters the sandbox that the node has prepared for a rerun."""

import os
import tempfile

from nbdist.common import log
from nbdist.machine import landlock, namespaces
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
