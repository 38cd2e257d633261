"""The verdict for a log.

`text/` turns bytes into clean lines, `parse/` finds the tracebacks and exits of each run in them,
and `rules/` picks the first real failure and writes the verdict.
"""

import io
import os
import re
from collections.abc import Iterable
from typing import IO

import msgspec

from nbdist.common.paths import expanded
from nbdist.common.secrets import Secrets, secrets_in_launch, secrets_in_text
from nbdist.diagnose.logs.parse.parsed_run import ParsedRun
from nbdist.diagnose.logs.rules.choose import judge
from nbdist.diagnose.logs.rules.finding import UNKNOWN
from nbdist.diagnose.logs.rules.verdict import healthy, tell
from nbdist.diagnose.logs.text.excerpt import sift
from nbdist.diagnose.logs.text.lines import Line, clean_lines
from nbdist.diagnose.logs.text.reading import read_file, read_stream
from nbdist.diagnose.logs.text.runs import split_runs
from nbdist.errors import NbdistError
from nbdist.protocol.verdict import Verdict

__all__ = ["Source", "explain"]

Source = str | os.PathLike[str] | IO[bytes]

_BUDGET, _SMALLEST_BUDGET = 700_000, 30_000
# `rank3.log`, `log_rank_3.txt`, or torchrun's `attempt_0/3/stderr.log`.
_RANK_IN_PATH = re.compile(
    r"(?<!lora)(?<!lora[-_])rank[-_.]?(\d{1,6})[^/]*$|attempt_\d+/(\d{1,6})/[^/]+$", re.IGNORECASE
)


def explain(*files: Source, text: str | None = None) -> Verdict:
    """Say why a run failed, from its log.

    Pass one file, or one per rank or node (paths or binary streams), or the log itself as `text`.
    """
    if text is not None:
        files = (*files, io.BytesIO(text.encode(errors="replace")))
    if not files:
        raise NbdistError("There is no log to explain: name a file, or pass the log's text.")
    budget = max(_BUDGET // len(files), _SMALLEST_BUDGET)
    logs = [_read(file, budget) for file in files]
    if not any(logs):
        raise NbdistError(
            "The log is empty: capture standard error too, as in `COMMAND > train.log 2>&1`."
        )
    _mask_secrets([line for log in logs for line in log])
    if len(logs) == 1:
        runs = split_runs(logs[0])
    else:
        runs = [[line for log in logs for line in log]]
    return _combined(_verdicts(runs, name_sources=len(logs) > 1))


def _read(file: Source, budget: int) -> list[Line]:
    if isinstance(file, str) and "\n" in file:
        raise NbdistError("That is a log, not the name of a file: pass it as explain(text=...).")
    if isinstance(file, str | os.PathLike):
        name, blocks = os.fspath(file), read_file(expanded(file))
    else:
        name, blocks = "input", read_stream(file, "The input")
    lines = clean_lines(name, sift(blocks, budget))
    _fill_in_ranks(lines, name)
    return lines


def _mask_secrets(lines: list[Line]) -> None:
    secrets = Secrets(secrets_in_launch(os.environ))
    secrets.add(secrets_in_text("\n".join(line.text for line in lines)))
    for line in lines:
        line.text = secrets.mask(line.text)


def _fill_in_ranks(lines: list[Line], path: str) -> None:
    """Go by the file's name or by Slurm's labels where the lines name no rank themselves."""
    named = _RANK_IN_PATH.search(path)
    launched = any(
        "distributed/elastic" in line.text or "ChildFailed" in line.text for line in lines
    )
    for line in lines:
        if line.rank is None and not launched:
            line.rank = int(named[1] or named[2]) if named else line.task


def _verdicts(runs: Iterable[list[Line]], *, name_sources: bool) -> list[Verdict]:
    """One for each cause. The script's own errors differ by their words as well."""
    distinct: dict[object, Verdict] = {}
    for lines in runs:
        evidence = ParsedRun(lines)
        for finding in judge(evidence):
            error = None
            if finding.cause == "user-error":
                error = finding.words.partition("\n")[0]
            if (finding.cause, error) not in distinct:
                distinct[finding.cause, error] = tell(finding, evidence, name_sources=name_sources)
    return list(distinct.values())


def _combined(verdicts: list[Verdict]) -> Verdict:
    """The first failure leads. A run that names no cause may be another node of one that does."""
    if not verdicts:
        return healthy()
    first, *also = [verdict for verdict in verdicts if verdict.cause != UNKNOWN] or verdicts
    return msgspec.structs.replace(first, also=also)
