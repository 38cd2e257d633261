"""The verdict for what a run has left: its logs, its flight-recorder dumps, or both."""

import os
from pathlib import Path

from msgspec.structs import replace

from nbdist.common.paths import expanded
from nbdist.common.secrets import Secrets, secrets_in_launch
from nbdist.diagnose import logs
from nbdist.inspection.dumps import explain_dumps, is_dump
from nbdist.protocol.verdict import Verdict

# What a log says of a hang, which dumps say better.
_HANGS = (None, "collective-timeout", "collective-mismatch", "insufficient-evidence")


def explain(*files: logs.Source, text: str | None = None) -> Verdict:
    """Say why a run failed, from its log or from the dumps of torch's flight recorder.

    Pass one log, or one per rank or node (paths or binary streams), or the log itself as `text`.
    Pass dumps by their paths, or by their folder.
    """
    dumps = {file: _dumps_at(file) for file in files}
    if not any(dumps.values()):
        return logs.explain(*files, text=text)
    verdict = explain_dumps([path for paths in dumps.values() for path in paths])
    verdict = Secrets(secrets_in_launch(os.environ)).mask_all(verdict)
    rest = [file for file, paths in dumps.items() if not paths]
    if not rest and text is None:
        return verdict
    logged = logs.explain(*rest, text=text)
    if verdict.outcome != "ok" and logged.cause in _HANGS:
        verdict, logged = logged, verdict
    return replace(logged, also=[*logged.also, verdict] if verdict.cause else logged.also)


def _dumps_at(file: logs.Source) -> list[Path]:
    if not isinstance(file, str | os.PathLike):
        return []
    path = expanded(file)
    inside = sorted(path.glob("*")) if os.path.isdir(path) else [path]  # noqa: PTH112
    return list(filter(is_dump, inside))
