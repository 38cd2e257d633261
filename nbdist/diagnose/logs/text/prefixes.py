"""What launchers, loggers and pastes put in front of a line, and what it says about the line."""

import re
from typing import NamedTuple

_TIME = r"\d\d?:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?"
_DATE = r"(?:\d{2,4}[-/.]\d\d[-/.]\d{2,4}|\d\d-\d\d)"
_LEVELS = "DEBUG|INFO|WARNING|WARN|ERROR|CRITICAL|FATAL"
_FORMS = (
    r"\[?rank(?P<rank>\d{1,6})\]:?",  # a selection may miss the first bracket
    r"\[(?:default|trainer|worker)_?(?P<local>\d{1,4})\]:",  # torchrun --tee
    r"\[\d+,(?P<mpi>\d{1,6})\]<std(?:out|err)>:",
    r"\[(?P<horovod>\d{1,6})\]<std(?:out|err)>:",
    r"(?P<task>\d{1,5}):(?= |$)",  # srun --label
    r"\((?P<process>[^()]{0,80}pid=\d+[^()]{0,80})\)",  # Ray, vLLM
    rf"\[?(?P<glog>[IWEF])\d{{3,8}} {_TIME}(?: +\d+)? \S{{1,300}}:\d+\]",
    r"\[(?P<c10>[IWEF]) \S{1,80}:\d+\]",
    rf"[A-Z][a-z]{{2}} +\d\d? {_TIME} \S+ [^\s:]{{1,80}}:",  # journald
    rf"{_DATE}T{_TIME} (?:std(?:out|err) [FP]|[\w.-]+ [\w.-]+\[\d+\]:)",  # containerd, journald
    rf"[\[【](?:{_DATE}[ T])?{_TIME}[\]】]:?|(?:{_DATE}[ T])?{_TIME}(?: -|:)?",
    rf"\[ *\d+\.\d{{6}}\]|\[\w{{3}} \w{{3}} +\d\d? {_TIME} \d{{4}}\]",  # dmesg
    r"\d+\.\ds\s+\d+(?=\s)|\d{1,7}\t",  # Kaggle, cat -n
    rf"(?:[\w.]+: )?\[(?P<boxed>{_LEVELS})(?:\|[^\]]{{0,80}})?\]",
    rf"(?P<level>{_LEVELS})(?::[\w.]+:|:| -| +\| [\w.:<>]+ [|-]|(?= ))",
    r"\[[\w./-]{1,80}\.py:\d+(?::[\w<>]+)?\]|\[pod/[\w./-]+\]",
    # pdsh and compose: a host has a digit in its name, or is an address.
    r"(?P<host>(?=[\w.-]*\d)[a-z\d][a-zA-Z\d.-]{1,60}(?<!\.py))(?::|\s+\|)(?= |$)",
    r"[│┃|](?: *\d+ *\|)?|>+(?= |$)|\x3c/?(?:pre|code)>",
)
_PREFIX = re.compile("|".join(f"(?:{form})" for form in _FORMS))
_RANK_IN_TEXT = re.compile(
    r"\[(?:PG [^\]]{0,90} )?(?:Rank|RANK|rank)[ :=_]{1,2}(\d{1,6})\]|\bTP(\d{1,3})\]"
)
_RANK_OF_PROCESS = re.compile(r"(?:rank[= _]?|_TP)(\d{1,6})", re.IGNORECASE)
_MOST_PREFIXES = 12


class Label(NamedTuple):
    rank: int | None = None
    task: int | None = None  # Slurm's task: a rank, or a node's launcher
    process: str = ""  # tells writers apart where there is no rank
    level: str = ""  # the first letter of the logging level
    grouped: bool = False
    ends: tuple[int, ...] = ()  # where each prefix ends


def peel(line: str) -> tuple[Label, str]:
    """Split a line into what its prefixes say, and the rest with its indentation."""
    found: dict[str, str] = {}
    ends: list[int] = []
    rest = line
    while len(ends) < _MOST_PREFIXES and (match := _PREFIX.match(bare := rest.lstrip())):
        if match.lastgroup:
            found[match.lastgroup] = match[match.lastgroup]
        rest = bare[match.end() :].removeprefix(" ")
        ends.append(len(line) - len(rest))
    level = _first(found, "glog", "c10", "boxed", "level") or ""
    process = found.get("host", "") + found.get("process", "")
    task = int(found["task"]) if "task" in found else None
    return Label(_rank(found, rest), task, process, level[:1], "rank" in found, tuple(ends)), rest


def _rank(found: dict[str, str], rest: str) -> int | None:
    """`[rank3]:` is global. The others may count within a node or a group."""
    if number := _first(found, "rank", "mpi", "horovod"):
        return int(number)
    if named := _RANK_IN_TEXT.search(rest, 0, 160):
        return int(named[1] or named[2])
    if named := _RANK_OF_PROCESS.search(found.get("process", "")):
        return int(named[1])
    if "local" in found:
        return int(found["local"])
    return None


def _first(found: dict[str, str], *names: str) -> str | None:
    return next((found[name] for name in names if name in found), None)
