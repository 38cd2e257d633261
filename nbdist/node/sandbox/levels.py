"""Gives each rerun the strongest protection that this machine allows."""

import contextlib
import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from nbdist.machine import landlock
from nbdist.node.sandbox.layer import Layer, remove_tree
from nbdist.node.sandbox.overlay import NoOverlay, Overlay
from nbdist.node.sandbox.places import KERNELS_OWN, Places, channels
from nbdist.protocol.commands import Start
from nbdist.protocol.sandbox import Confinement, Level, SandboxRequest

# The temporary folder may be unfit for an upper layer: in a container, it is on an overlay itself.
OTHER_STORES = ("/var/tmp", "/dev/shm")

_NETWORK = "Trackers and hub pushes are off, and other network calls are real."
NOTICES: dict[Level, str] = {
    "overlay": f"Reruns write to a temporary overlay, so your files stay as they are. {_NETWORK}",
    "landlock": "No overlay can be mounted on {host} ({why}), so Landlock keeps reruns from "
    "changing your files. Known output folders and the saves of torch and transformers go to a "
    "temporary folder, the libraries' caches are real, and any other write fails. " + _NETWORK,
    "hooks": "{host} has neither an overlay ({why}) nor Landlock, so your files are not protected "
    "from what a rerun writes with open(), numpy, a database or another C library, nor from its "
    "child processes. Only known output folders, the saves of torch and transformers, and "
    "Python's deletes and renames are kept from them. " + _NETWORK,
}


class Sandbox:
    """It lasts for a node's consecutive reruns, which share their downloads and nothing else."""

    def __init__(self, folder: Path) -> None:
        self._stores = [str(folder), *OTHER_STORES]  # those not yet known to be unfit
        self._why_no_overlay = ""
        self._layer: Layer | None = None
        self._overlay: Overlay | None = None
        self._cleaner = ThreadPoolExecutor(1, "nbdist-unmount")
        self._logs = tempfile.mkdtemp(prefix="nbdist-logs-")
        self._made = [Path(self._logs)]  # to be removed if they stay empty

    def prepare(self, order: Start, request: SandboxRequest, own: Path) -> Confinement:
        """`own` is nbdist's folder for the run. The ranks of the last one must have ended."""
        places = Places(order.interpreter)
        real = [own, Path(self._logs)]
        if overlay := self._mount(order, request, places, [path.resolve() for path in real]):
            return Confinement("overlay", request.scratch, self._logs, overlay.namespaces)
        temporary = own / "tmp"
        temporary.mkdir()
        level: Level = "hooks"
        caches = places.library_caches()
        if landlock.version():
            level = "landlock"
            self._make(caches)  # a rule needs its folder
        writable = tuple(map(str, (*KERNELS_OWN, *real, request.scratch, *caches)))
        return Confinement(level, request.scratch, self._logs, (), str(temporary), writable)

    def note_training(self, began: float) -> None:
        if self._layer is not None:
            self._layer.training_began = min(began, self._layer.training_began)

    def notice(self, level: Level) -> str:
        return NOTICES[level].format(host=socket.gethostname(), why=self._why_no_overlay)

    def _mount(
        self, order: Start, request: SandboxRequest, places: Places, real: list[Path]
    ) -> Overlay | None:
        if not self._stores:
            return None
        earlier = self._overlay, self._layer
        named = places.named(order.plans[0].program)
        real = [*real, *places.sockets(), *channels(named)]
        self._overlay = None
        while self._stores and self._overlay is None:
            try:
                self._layer = self._next_layer(places, request)
                self._overlay = Overlay(self._layer, named, real)
            except (NoOverlay, OSError) as error:
                self._why_no_overlay = self._why_no_overlay or str(error)
                del self._stores[0]
                _discard(None, self._layer)
                self._layer = None
        self._cleaner.submit(_discard, *earlier)  # unmounting takes longer than mounting
        return self._overlay

    def _next_layer(self, places: Places, request: SandboxRequest) -> Layer:
        layer = Layer(Path(tempfile.mkdtemp(prefix="nbdist-", dir=self._stores[0])).resolve())
        if self._layer is not None:
            others = places.other_caches(request.caches)
            layer.take_over(self._layer, places.library_caches(), others)
        return layer

    def _make(self, folders: list[Path]) -> None:
        for folder in folders:
            with contextlib.suppress(OSError):
                missing = [path for path in (folder, *folder.parents) if not path.exists()]
                folder.mkdir(parents=True)
                self._made[:0] = missing

    def close(self) -> None:
        self._cleaner.shutdown()
        _discard(self._overlay, self._layer)
        for folder in self._made:
            with contextlib.suppress(OSError):
                folder.rmdir()


def _discard(overlay: Overlay | None, layer: Layer | None) -> None:
    if overlay is not None:
        overlay.close()
    if layer is not None:
        remove_tree(layer.folder)
