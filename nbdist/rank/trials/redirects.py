"""Where there is no overlay: keeps the usual saves, deletes and renames from the user's files."""

import contextlib
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nbdist.protocol.sandbox import Confinement

Call = Callable[..., Any]


class Redirects:
    """A saved file gets a twin in the scratch folder. No real one is deleted or replaced."""

    def __init__(self, confinement: Confinement) -> None:
        self._twins = Path(confinement.scratch, "files")
        self._writable = [Path(folder).resolve() for folder in confinement.writable]
        self._may_rename = confinement.level == "hooks"
        self._began = time.time()
        self._spared: set[Path] = set()  # what the script believes that it has deleted

    def _twin(self, file: Any, dir_fd: int | None = None) -> Path | None:
        """None for what is not a path, or may be written for real."""
        if not isinstance(file, str | bytes | os.PathLike):
            return None
        path = _located(file, dir_fd)
        if any(path.is_relative_to(folder) for folder in self._writable):
            return None
        return self._twins.joinpath(*path.parts[1:])

    def touched(self, file: str) -> bool:
        twin = self._twin(file)
        return twin is not None and (twin in self._spared or twin.is_file())

    def for_writing(self, file: Any) -> Any:
        if isinstance(file, str | os.PathLike):
            file = os.path.realpath(file)  # a link in a writable folder may lead out of it
        twin = self._twin(file)
        if twin is None:
            return file
        twin.parent.mkdir(parents=True, exist_ok=True)
        return str(twin)

    def for_reading(self, file: Any) -> Any:
        if isinstance(file, str | os.PathLike):
            twin = self._twin(os.path.realpath(file))
            if twin is not None and twin.is_file():
                return str(twin)
        return file

    def remove(self, call: Call, /, path: Any, *, dir_fd: int | None = None) -> None:
        twin = self._twin(path, dir_fd)
        if twin is None:
            call(path, dir_fd=dir_fd)
            return
        if not twin.exists():
            os.lstat(path, dir_fd=dir_fd)  # a file that was never there still raises
        _discard(twin)
        self._spared.add(twin)

    def make_folder(self, call: Call, /, path: Any, *args: Any, **options: Any) -> None:
        twin = self._twin(path, options.get("dir_fd"))
        if twin in self._spared:
            self._spared.remove(twin)
        else:
            call(path, *args, **options)

    def move(self, call: Call, /, src: Any, dst: Any, **options: Any) -> None:
        source = _located(src, options.get("src_dir_fd"))
        target = _located(dst, options.get("dst_dir_fd"))
        source_twin, target_twin = self._twin(source), self._twin(target)
        if source_twin is None and target_twin is None:
            call(src, dst, **options)
            return
        saved, kept = source_twin or source, target_twin or target
        kept.parent.mkdir(parents=True, exist_ok=True)
        was_saved = source_twin is not None and saved.exists()
        if was_saved:
            _discard(kept)
            shutil.move(saved, kept)
        if was_saved and not source.is_dir():
            return
        if self._may_rename and self._is_new(source) and not os.path.lexists(target):
            call(src, dst, **options)  # it loses nothing, and any reader finds the file
            return
        if source.is_file():
            shutil.copyfile(source, kept)
        self._spared.update(filter(None, (source_twin, target_twin)))

    def _is_new(self, path: Path) -> bool:
        return path.lstat().st_mtime >= self._began


def _located(file: Any, dir_fd: int | None) -> Path:
    """Its last part may be a link, which a delete or a rename does not follow."""
    path = Path(os.fsdecode(file))
    if dir_fd is not None:
        path = Path(f"/dev/fd/{dir_fd}", path)
    folder = Path(os.path.realpath(path.parent))
    if folder.is_relative_to("/dev/fd"):  # outside Linux, so it may be anywhere
        folder = Path("/")
    return Path(os.path.normpath(folder / path.name))


def _discard(twin: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        if twin.is_dir():
            shutil.rmtree(twin)
        else:
            twin.unlink()
