"""The paths that matter to a sandbox: what a launch names, its caches, and what must stay real."""

import contextlib
import getpass
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from nbdist.protocol.commands import Interpreter
from nbdist.protocol.program import Program

KERNELS_OWN = (Path("/dev"), Path("/proc"), Path("/sys"))
LARGEST_TEXT = 2**18  # of a script or a config that is searched for paths

# By the variable that moves each.
_LIBRARY_CACHES = {
    "HF_HOME": "{cache}/huggingface",
    "HF_HUB_CACHE": None,
    "HUGGINGFACE_HUB_CACHE": None,
    "HF_DATASETS_CACHE": None,
    "HF_MODULES_CACHE": None,
    "HF_XET_CACHE": None,
    "TRANSFORMERS_CACHE": None,
    "TORCH_HOME": "{cache}/torch",
    "TORCH_EXTENSIONS_DIR": "{cache}/torch_extensions",
    "TORCHINDUCTOR_CACHE_DIR": "{temporary}/torchinductor_{user}",
    "TRITON_CACHE_DIR": "{home}/.triton",
    "CUDA_CACHE_PATH": "{home}/.nv",
    "MODELSCOPE_CACHE": "{cache}/modelscope",
}
_ABSOLUTE_PATH = re.compile(r"(?<![\w/.])~?/[\w.@+/-]+")


class Places:
    def __init__(self, interpreter: Interpreter) -> None:
        self._env: Mapping[str, str] = interpreter.env
        self.cwd = Path(interpreter.cwd).resolve()
        self.home = Path(self._env.get("HOME") or Path.home())
        self.temporary = Path(self._env.get("TMPDIR") or "/tmp")
        self.cache = Path(self._env.get("XDG_CACHE_HOME") or self.home / ".cache")
        self.user = str(os.getuid())
        with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
            self.user = getpass.getuser()

    def library_caches(self) -> list[Path]:
        """These hold only what can be downloaded or compiled again."""
        usual = {"home": self.home, "cache": self.cache, "temporary": self.temporary}
        return self._caches(
            self._env.get(name) or (default or "").format(**usual, user=self.user)
            for name, default in _LIBRARY_CACHES.items()
        )

    def other_caches(self, from_settings: Iterable[str]) -> list[Path]:
        variables = [value for name, value in self._env.items() if "CACHE" in name.upper()]
        return self._caches([str(self.cache), *variables, *from_settings])

    def _caches(self, words: Iterable[str]) -> list[Path]:
        """A folder that holds the user's work is no cache, whatever it is called."""
        work = (self.cwd, self._resolved(self.home), self._resolved(self.temporary))
        paths = self._paths(words)
        return [path for path in paths if not any(own.is_relative_to(path) for own in work)]

    def named(self, program: Program) -> list[Path]:
        """Where the script is likely to write, the likeliest first. All of them exist."""
        arguments = [word.rpartition("=")[2] for word in (*program.args, program.target)]
        texts = [*map(_text_of, self._paths(arguments)), *self._env.values()]
        mentioned = _ABSOLUTE_PATH.findall("\n".join(texts))
        usual = [self.home, self.temporary, self.cache, Path("/var/tmp")]
        paths = map(_nearest, self._paths([self.cwd, *arguments, *usual, *mentioned]))
        # The user's own folder is often built from parts, as in f"/scratch/{user}".
        found = (own for path in paths for own in (path, _nearest(path / self.user)))
        return [path for path in dict.fromkeys(found) if not is_within(path, KERNELS_OWN)]

    def sockets(self) -> list[Path]:
        """Seen through an overlay, a socket has no server."""
        listed = re.findall(r" (/.*)", _read(Path("/proc/net/unix")))
        mps = self._env.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps")
        return [*filter(_is_channel, self._paths(listed)), *self._paths([mps])]

    def _paths(self, words: Iterable[str | Path]) -> list[Path]:
        plain = (word for word in dict.fromkeys(words) if word and "\0" not in str(word))
        return [self._resolved(word) for word in plain]

    def _resolved(self, word: str | Path) -> Path:
        expanded = re.sub(r"^~(?=/|$)", lambda _: str(self.home), str(word))
        return Path(os.path.realpath(self.cwd / expanded))


def is_within(path: Path, folders: Iterable[Path]) -> bool:
    return any(path.parts[: len(folder.parts)] == folder.parts for folder in folders)


def channels(paths: Iterable[Path]) -> list[Path]:
    return list(filter(_is_channel, paths))


def _is_channel(path: Path) -> bool:
    try:
        return path.is_socket() or path.is_fifo()
    except OSError:
        return False


def _nearest(path: Path) -> Path:
    while not os.access(path, os.F_OK):
        path = path.parent
    return path


def _text_of(path: Path) -> str:
    with contextlib.suppress(OSError):
        if path.is_file() and path.stat().st_size <= LARGEST_TEXT:
            return _read(path)
    return ""


def _read(file: Path) -> str:
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""
