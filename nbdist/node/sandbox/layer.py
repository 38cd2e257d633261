"""The upper layer of a rerun's overlays: a tree like the real one, which takes every write."""

import contextlib
import math
import os
import shutil
import stat
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

from nbdist.node.sandbox.places import is_within

# These keep the cost of a trial's sandbox under a tenth of a second.
MOST_ENTRIES = 1000  # that are looked at for their owner
MOST_FOLDERS = 100
MOST_COPIES = 100
MOST_COPIED_BYTES = 16 * 2**20


class Layer:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files = folder / "files"
        self._files.mkdir(parents=True)
        self.training_began = math.inf
        self._copies = self._copied_bytes = 0

    def upper(self, path: Path) -> Path:
        return self._files.joinpath(*path.parts[1:])

    def add_folder(self, path: Path) -> Path:
        upper = self.upper(path)
        if not upper.is_dir():
            self.add_folder(path.parent)
            upper.mkdir()
            with contextlib.suppress(OSError):  # only an earlier rerun may have had it
                upper.chmod(path.stat().st_mode | stat.S_IRWXU)
        return upper

    def add_copy(self, file: Path) -> bool:
        """False if the file is too large for that, or one too many."""
        if self.upper(file).exists():
            return True
        size = file.stat().st_size
        if self._copies >= MOST_COPIES or self._copied_bytes + size > MOST_COPIED_BYTES:
            return False
        self._copies += 1
        self._copied_bytes += size
        shutil.copy2(file, self.add_folder(file.parent))
        return True

    def take_over(self, earlier: "Layer", libraries: list[Path], others: list[Path]) -> None:
        """Keep what an earlier rerun has put in these caches, and nothing else that it wrote.

        The others may get checkpoints too, so they are kept as they were before training.
        """
        for cache in sorted({*libraries, *others}):
            filled = earlier.upper(cache)
            with contextlib.suppress(OSError):
                if filled.is_dir() and filled.resolve() == filled:  # a link would lead outside
                    if not is_within(cache, libraries):
                        _remove_newer(filled, earlier.training_began, map(earlier.upper, libraries))
                    self.add_folder(cache.parent)
                    filled.rename(self.upper(cache))

    def adopt(self, named: Iterable[Path]) -> None:
        """Make writable what belongs to another user or group, at and below these paths.

        In a user namespace, Linux cannot copy such a file or folder to the upper layer, and so
        refuses every write below it with EOVERFLOW. What is there already needs no copying.
        """
        writable = [path for path in named if os.access(path, os.W_OK)]
        files, folders = {}, 0
        for path, status in _walk(writable):
            foreign = (status.st_uid, status.st_gid) != (os.geteuid(), os.getegid())
            with contextlib.suppress(OSError):
                if stat.S_ISDIR(status.st_mode):
                    if path in writable or (foreign and folders < MOST_FOLDERS):
                        folders += 1
                        self.add_folder(path)
                elif stat.S_ISREG(status.st_mode):
                    if foreign:
                        files[path] = status.st_mtime
                    elif path in writable:
                        self.add_folder(path.parent)
        for file in sorted(files, key=files.__getitem__, reverse=True):  # outputs are the newest
            with contextlib.suppress(OSError):
                self.add_copy(file)


def _walk(starts: list[Path]) -> Iterator[tuple[Path, os.stat_result]]:
    """What the user can write, breadth first. Links are followed, and added to `starts`."""
    pending, seen = deque(starts), set(starts)
    while pending:
        path = pending.popleft()
        with contextlib.suppress(OSError):
            status = path.lstat()
            if stat.S_ISLNK(status.st_mode):
                target = Path(os.path.realpath(path))
                if target not in starts and os.access(target, os.W_OK):
                    starts.append(target)
                    pending.append(target)
            elif os.access(path, os.W_OK):
                yield path, status
                if stat.S_ISDIR(status.st_mode):
                    found = _some_entries(path, MOST_ENTRIES - len(seen))
                    pending.extend(entry for entry in found if entry not in seen)
                    seen.update(found)


def _some_entries(folder: Path, allowed: int) -> list[Path]:
    """One large folder, such as a dataset's or /tmp, leaves most of the allowance to the rest."""
    with os.scandir(folder) as entries:
        some = zip(range(allowed // 4), entries, strict=False)
        return [folder / entry.name for _, entry in some if not entry.name.startswith(".")]


def _remove_newer(folder: Path, moment: float, spared: Iterable[Path]) -> None:
    kept = set(spared)
    for path in set(folder.iterdir()) - kept:
        status = path.lstat()
        if stat.S_ISDIR(status.st_mode):
            _remove_newer(path, moment, kept)
            if status.st_ctime > moment and not any(path.iterdir()):
                path.rmdir()
        elif status.st_ctime > moment:
            path.unlink()


def remove_tree(folder: Path) -> None:
    """Also the folders that an overlay, or the script, has left without permissions."""
    shutil.rmtree(folder, ignore_errors=True)
    for parent, names, _ in os.walk(folder):
        for inner in (Path(parent, name) for name in names):
            with contextlib.suppress(OSError):
                if not inner.is_symlink():
                    inner.chmod(stat.S_IRWXU)
    shutil.rmtree(folder, ignore_errors=True)
