"""A rerun that fails on nbdist's sandbox, and not by any fault of the script's."""

import re

from nbdist.diagnose.live.failures.case import Case, Explanation, chain
from nbdist.protocol.sandbox import Level, SandboxedFailure

# As the C library, torch.save and SQLite say it.
_CANNOT_WRITE = r"File .* cannot be opened|readonly database|unable to open database file"
_REFUSALS: dict[Level, str] = {
    "overlay": "Read-only file system|Value too large for defined data type|Invalid cross-device "
    rf"link|\[Errno 16\] Device or resource busy|{_CANNOT_WRITE}",
    "landlock": f"Permission denied|Invalid cross-device link|{_CANNOT_WRITE}",
}
_REASONS: dict[Level, str] = {
    "overlay": "The overlay cannot take this write: the path belongs to another user or group, "
    "lies directly in a folder with a mount below it, or is on a file system that has no overlays",
    "landlock": "This machine allows no overlay, so Landlock refuses a rerun's writes",
    "hooks": "This machine allows no overlay, so nbdist has redirected a save, a delete or a "
    "rename of this path",
}
_NAME_IT = (
    "If it belongs to another user or group, name the path in the command or in a variable, as in "
    "`--env OUT=PATH`: nbdist prepares the paths that a launch names."
)
_ALLOW_NAMESPACES = (
    "Or allow user namespaces, so that reruns get an overlay: in Docker, with "
    "`--security-opt seccomp=unconfined --security-opt apparmor=unconfined`."
)
_WRITE_ELSEWHERE = (
    "For reruns, let the script write under `tempfile.gettempdir()`, or under a folder that it "
    "takes as `--output-dir`."
)


def refused_write(case: Case) -> Explanation | None:
    note = case.note(SandboxedFailure)
    if note is None:
        return None
    errors = list(chain(case.error))
    said = [error.message for error in errors]
    if any(error.type.endswith("CalledProcessError") for error in errors):
        said.append(case.output)
    if note.redirected and errors[0].type in ("FileNotFoundError", "FileExistsError"):
        reason = _REASONS["hooks"]
    elif note.level in _REFUSALS and re.search(_REFUSALS[note.level], "\n".join(said)):
        reason = _REASONS[note.level]
    else:
        return None
    if note.level == "overlay":
        fixes = [_WRITE_ELSEWHERE, _NAME_IT]
    else:
        fixes = [_WRITE_ELSEWHERE, _ALLOW_NAMESPACES]
    return Explanation(
        "sandbox-refused",
        f"could not change {note.path or 'a file'}, because nbdist's sandbox keeps a rerun from "
        "your files. The script is not at fault.",
        [reason],
        fixes,
        confidence="proven" if note.path else "likely",
    )
