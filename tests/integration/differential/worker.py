"""What torchrun starts for the reference runs: it imports torch once, and forks for each script.

nbdist is never imported here. Each child runs its script as `__main__`, and leaves through the
interpreter's own exit.
"""

import gc
import importlib
import json
import os
import runpy
import signal
import socket
import sys
from pathlib import Path

from tests import gloo_threads

DEADLINE = 240  # seconds, so that a script whose peer has failed does not wait for good


def serve(address):
    """Returns only in a child, with its number and its command line."""
    link = socket.socket(socket.AF_UNIX)
    link.connect(address)
    for number, request in enumerate(link.makefile()):
        if (child := os.fork()) == 0:
            return number, json.loads(request)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        link.sendall(f"{status}\n".encode())
    os._exit(0)


def use_fresh_keys(prefix):
    """torchrun's store outlives each script."""
    rendezvous = sys.modules["torch.distributed.rendezvous"]
    connect, prefixed = rendezvous._create_c10d_store, sys.modules["torch.distributed"].PrefixStore
    rendezvous._create_c10d_store = lambda *args: prefixed(prefix, connect(*args))


sys.path[0] = str(Path(__file__).with_name("scripts"))
importlib.import_module("libraries")
gc.freeze()
number, sys.argv = serve(sys.argv[1])
signal.alarm(DEADLINE)
gloo_threads.wait_before_ending()
use_fresh_keys(f"script{number}")
runpy.run_path(sys.argv[0], run_name="__main__")
