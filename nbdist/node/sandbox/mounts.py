"""Builds the file tree that a rerun sees. It runs in a new mount namespace.

The tree starts empty. Each real folder then enters it under an overlay, or else read-only, so a
step that fails can only take a write away, and never let one through.
"""

import contextlib
import itertools
import os
import stat
from collections.abc import Sequence
from pathlib import Path

from nbdist.machine import namespaces as ns
from nbdist.node.sandbox.layer import Layer
from nbdist.node.sandbox.places import KERNELS_OWN, is_within

MOST_OVERLAYS = 40  # among the entries of one folder; each takes most of a millisecond

ROOT = Path("/")


class Tree:
    def __init__(self, layer: Layer, named: Sequence[Path], real: Sequence[Path]) -> None:
        self._layer, self._real = layer, real
        self._root = layer.folder / "root"
        self._mounts = ns.mount_points()
        self._above_mounts = {folder for point in self._mounts for folder in point.parents}
        self._wanted = {folder for path in (*named, *real) for folder in (path, *path.parents)}
        self._numbers = itertools.count()

    def build(self) -> None:
        ns.mount("", ROOT, ns.PRIVATE | ns.RECURSIVE)
        self._try_an_overlay()
        self._root.mkdir()
        ns.mount(self._layer.upper(ROOT), self._root, ns.BIND)
        ns.mount("", self._root, ns.UNBINDABLE)  # or it would be copied into itself
        self._rebuild(ROOT)
        for path in self._real:
            with contextlib.suppress(OSError):  # a socket may have gone, or be out of reach
                ns.mount(path, self._inside(path), ns.BIND | ns.RECURSIVE)
        ns.mount("", self._root, ns.PRIVATE)
        ns.mount(self._root, ROOT, ns.MOVE)

    def _try_an_overlay(self) -> None:
        """Replacing a folder needs extended attributes, which not every file system has."""
        lower, upper = self._layer.folder / "lower", self._layer.folder / "upper"
        (lower / "folder").mkdir(parents=True)
        upper.mkdir()
        self._overlay(lower, upper, lower)
        (lower / "folder").rmdir()
        (lower / "folder").mkdir()
        ns.make_read_only(lower)

    def _inside(self, path: Path) -> Path:
        return self._root.joinpath(*path.parts[1:])

    def _cover(self, folder: Path) -> None:
        """Linux lets a user overlay only a folder that has no mount below it."""
        if folder not in self._above_mounts:
            try:
                if self._on_a_writable_mount(folder):
                    self._overlay(folder, self._layer.add_folder(folder), self._inside(folder))
                    return
            except OSError:
                pass  # such as a file system that cannot be a lower layer
            self._show_read_only(folder)
        elif os.access(folder, os.W_OK):
            ns.mount(self._layer.add_folder(folder), self._inside(folder), ns.BIND)
            self._rebuild(folder)
        else:
            self._show_read_only(folder)
            for inner in self._to_cover(self._entries(folder)):
                with contextlib.suppress(OSError):
                    self._cover(inner)

    def _rebuild(self, folder: Path) -> None:
        """Fill the layer's own folder with the entries of the real one."""
        entries = self._entries(folder)
        covered = self._to_cover(entries)
        for path, status in entries.items():
            upper = self._layer.upper(path)
            with contextlib.suppress(FileNotFoundError, FileExistsError, PermissionError):
                if stat.S_ISLNK(status.st_mode):
                    upper.symlink_to(path.readlink())
                elif stat.S_ISDIR(status.st_mode):
                    upper.mkdir(exist_ok=True)
                    if path in covered:
                        self._cover(path)
                    elif path in KERNELS_OWN:
                        ns.mount(path, self._inside(path), ns.BIND | ns.RECURSIVE)
                    else:
                        self._show_read_only(path)
                elif not (_is_writable_file(path, status) and self._layer.add_copy(path)):
                    upper.touch()
                    self._show_read_only(path)

    def _entries(self, folder: Path) -> dict[Path, os.stat_result]:
        """The likeliest to be written come first. A folder may forbid listing, yet be entered."""
        paths = {path for path in (*self._wanted, *self._mounts) if path.parent == folder}
        with contextlib.suppress(OSError):
            paths.update(folder.iterdir())
        found = {}
        for path in paths - {ROOT}:
            with contextlib.suppress(OSError):
                found[path] = path.lstat()

        def likelihood(path: Path) -> tuple[bool, bool, float]:
            return path in self._wanted, self._has_mounts(path), found[path].st_mtime

        return {path: found[path] for path in sorted(found, key=likelihood, reverse=True)}

    def _to_cover(self, entries: dict[Path, os.stat_result]) -> list[Path]:
        folders = [
            path
            for path, status in entries.items()
            if stat.S_ISDIR(status.st_mode) and not is_within(path, KERNELS_OWN)
        ]
        needed = sum(path in self._wanted or self._has_mounts(path) for path in folders)
        return [path for path in folders[: max(needed, MOST_OVERLAYS)] if os.access(path, os.X_OK)]

    def _has_mounts(self, path: Path) -> bool:
        return path in self._mounts or path in self._above_mounts

    def _on_a_writable_mount(self, folder: Path) -> bool:
        points = (path for path in (folder, *folder.parents) if path in self._mounts)
        return self._mounts.get(next(points, ROOT), True)

    def _show_read_only(self, path: Path) -> None:
        ns.mount(path, self._inside(path), ns.BIND | ns.RECURSIVE)
        try:
            ns.make_read_only(self._inside(path))
        except OSError as error:  # no caller may take this for a missing entry, and go on
            raise RuntimeError(f"{path} cannot be made read-only: {error.strerror}") from None

    def _overlay(self, lower: Path, upper: Path, target: Path) -> None:
        work = self._layer.folder / f"work{next(self._numbers)}"
        work.mkdir()
        # By descriptor, since a comma or a colon in a name would end the option.
        fds = [os.open(folder, os.O_PATH) for folder in (lower, upper, work)]
        layers = "lowerdir={0}{1},upperdir={0}{2},workdir={0}{3}".format("/proc/self/fd/", *fds)
        try:  # without `volatile`, each unmount would sync the whole disk
            ns.mount("overlay", target, 0, "overlay", f"{layers},userxattr,volatile,index=off")
        finally:
            for fd in fds:
                os.close(fd)
        (work / "work").chmod(stat.S_IRWXU)


def _is_writable_file(path: Path, status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) and os.access(path, os.R_OK | os.W_OK)
