"""The secret that a notebook shares with its nodes. It only ever lives in a private file."""

import contextlib
import hashlib
import os
import re
import secrets
import stat
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nbdist.common.paths import expanded
from nbdist.errors import NbdistError

KEY_VARIABLE = "NBDIST_KEY_FILE"


@dataclass(frozen=True)
class KeyPair:
    public: bytes = field(repr=False)  # only those who hold the secret know it
    secret: bytes = field(repr=False)


@dataclass(frozen=True)
class Keys:
    file: Path
    notebook: KeyPair
    node: KeyPair

    def secure_client(self, socket: Any) -> None:
        """Make a ZeroMQ socket encrypt, and accept only a listener that has the same key."""
        socket.curve_serverkey = self.notebook.public
        socket.curve_publickey, socket.curve_secretkey = self.node.public, self.node.secret


def key_file() -> Path:
    named = os.environ.get(KEY_VARIABLE)
    if named:
        return expanded(named).absolute()
    return Path.home() / ".config/nbdist/key"


def load_keys(*, create: bool = False) -> Keys:
    file = key_file()
    try:
        if create and not file.exists():
            _create(file)
        mode, secret = file.stat().st_mode, file.read_bytes().strip()
    except OSError as error:
        if create:
            way_out = ""
        else:
            way_out = "copy it from the notebook's machine with `scp -p`, or "
        raise NbdistError(
            f"The key {file} cannot be used ({error.strerror}): {way_out}set {KEY_VARIABLE} "
            "to another path."
        ) from None
    if mode & (stat.S_IRWXG | stat.S_IRWXO):
        raise NbdistError(f"Others can read or change the key {file}: run `chmod 600` on it.")
    if not re.fullmatch(b"[0-9a-f]{64}", secret):
        raise NbdistError(
            f"{file} is not a key of nbdist: delete it, launch again, and copy the new one to "
            "the other machines."
        )
    return Keys(file, _pair(secret, b"notebook"), _pair(secret, b"node"))


def _create(file: Path) -> None:
    """Whole or not at all, and of two notebooks that start at once, the first wins."""
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=file.parent) as draft:
        print(secrets.token_hex(32), file=draft, flush=True)
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, file)


def _pair(secret: bytes, role: bytes) -> KeyPair:
    import zmq  # late: a process that attaches needs only the file's name
    from zmq.utils import z85

    if not zmq.has("curve"):
        raise NbdistError("This pyzmq was built without encryption: install its wheel from PyPI.")
    private = z85.encode(hashlib.blake2b(role, key=secret, digest_size=32).digest())
    return KeyPair(zmq.curve_public(private), private)
