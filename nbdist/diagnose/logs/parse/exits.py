"""What launchers and shells report about how a process ended."""

import signal
from collections.abc import Iterator
from dataclasses import dataclass

from nbdist.diagnose.logs.parse.log import Log

# Linux's numbers, wherever the log is read.
SIGNALS = {
    1: "SIGHUP", 2: "SIGINT", 4: "SIGILL", 6: "SIGABRT", 7: "SIGBUS", 8: "SIGFPE", 9: "SIGKILL",
    11: "SIGSEGV", 15: "SIGTERM",
}  # fmt: skip
_BY_NAME = {name.lower(): number for number, name in SIGNALS.items()} | {
    "hangup": 1, "illegalinstruction": 4, "aborted": 6, "buserror": 7, "killed": 9,
    "segmentationfault": 11, "terminated": 15,
}  # fmt: skip

# The patterns below are for squashed text.
_CODE = r"(?P<code>-?\d{1,10})"
_RANK = r"(?P<rank>\d{1,6})"
_SIGNAL = r"(?P<signal>\d{1,2})"
_NAME = f"(?P<name>{'|'.join(_BY_NAME)})"
# Where newlines were lost, the next line's prefixes stand between the two fields.
_SUMMARY = rf"rank:{_RANK}\(localrank:\d+\).{{0,80}}?exitcode:{_CODE}"
_TORCHRUN = rf"failed\(exitcode:{_CODE}\)localrank:{_RANK}"
# Each of these names the first process to fail.
_BY_LAUNCHERS = (
    rf"process{_RANK}terminatedwith(?:signal{_NAME}|exitcode{_CODE})",  # mp.spawn
    rf"\[rank:{_RANK}\]childprocesswithpid\d+terminatedwithcode{_CODE}",  # Lightning
    rf"processrank{_RANK}withpid\d+onnode.{{1,80}}?exitedonsignal{_SIGNAL}",  # mpirun
    rf"srun:error:.{{1,80}}?tasks?[\d,-]+:(?:exitedwithexitcode{_CODE}|{_NAME})",
    rf"exitswithreturncode={_CODE}",  # DeepSpeed
    rf"processfinishedwithexitcode{_CODE}",  # PyCharm
    rf"diedwith<signals\.{_NAME}",  # subprocess
    rf"(?:pdsh.{{1,80}}?sshexitedwithexitcode|returnednon-zeroexitstatus){_CODE}",
)
# What torchrun's summary says better, if it is there.
_FRAGMENTS = (
    rf"signal{_SIGNAL}\(sig[a-z]+\)receivedbypid",
    rf"(?:terminated|killed|exited|died)(?:by|on|with|dueto)signal{_SIGNAL}(?!\d)",
    rf"exitcode:{_CODE}\(pid",
    rf"line\d+:\d+{_NAME}",  # bash
    rf"(?:\[\d\]\d{{3,8}}|zsh:){_NAME}",
    r"(?:exit(?:ed)?(?:with)?|return|error)(?:code|status)[:=]?(?P<code>13[4579]|143|-(?:9|11|7|6))(?!\d)",
)


@dataclass(frozen=True)
class Exit:
    index: int
    rank: int | None
    code: int  # minus the signal's number, if a signal ended it
    first: bool  # the launcher saw it fail before the others

    @property
    def is_root(self) -> bool:
        return self.first and self.rank is not None


def find_exits(log: Log) -> list[Exit]:
    """The failed exits, the most telling reports first."""
    exits = [*sorted(_summary(log), key=lambda exit: not exit.first), *_reports(log)]
    for index, line in enumerate(log.lines):
        if line.text.endswith(("Killed", "已杀死")) and len(line.text.split("]")[-1].split()) < 4:
            exits.append(Exit(index, None, -signal.SIGKILL, True))
        elif line.text in ("Bus error", "Terminated", "Aborted (core dumped)"):
            name = line.text.partition("(")[0].replace(" ", "").lower()
            exits.append(Exit(index, None, -_BY_NAME[name], True))
    return [exit for exit in exits if exit.code]


def _summary(log: Log) -> Iterator[Exit]:
    for _, match in log.matches(_SUMMARY):
        before = log.squashed[max(0, match.start() - 250) : match.start()]
        first = "rootcause" in before.rpartition("exitcode")[2]
        yield Exit(log.index_at(match.end() - 1), int(match["rank"]), int(match["code"]), first)


def _reports(log: Log) -> Iterator[Exit]:
    patterns = [_TORCHRUN, *_BY_LAUNCHERS, *_FRAGMENTS]
    if log.saying("Root Cause (first observed failure) … (local_rank: #) exitcode"):
        patterns = list(_BY_LAUNCHERS)
    for pattern in patterns:
        for index, match in log.matches(pattern):
            found = {name for name, value in match.groupdict().items() if value}
            rank = None
            if "rank" in found:
                rank = log.number(match, "rank")
            if "name" in found:
                code = -_BY_NAME[match["name"]]
            elif "code" in found:
                code = log.number(match, "code")
            else:
                code = -int(match["signal"])
            yield Exit(index, rank, _from_shell(code), True)


def _from_shell(code: int) -> int:
    """A shell reports signal N as 128 + N, and a launcher's exit(-N) as 256 - N."""
    if code in (3221225477, -1073741819):  # Windows' access violation
        return -signal.SIGSEGV
    for number in (code - 128, 256 - code):
        if number in SIGNALS and code < 250:
            return -number
    return code
