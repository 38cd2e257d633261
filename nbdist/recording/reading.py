"""Replays a recording, as far as it can be read."""

import os
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import msgspec

from nbdist.common.paths import expanded
from nbdist.common.units import duration, size
from nbdist.errors import NbdistError
from nbdist.machine.garbage import collector_paused
from nbdist.protocol import events as ev
from nbdist.protocol import run_events as run
from nbdist.protocol.verdict import Verdict
from nbdist.recording import container
from nbdist.recording.container import Cut, Damaged, Header
from nbdist.state import RunState, new_state

MOST_RANKS = 2**16

_WHY_EARLY = (
    "Either the run is still going on, or nbdist was killed, or the disk was full, or the file "
    "was copied only in part"
)


@dataclass
class Recording:
    state: RunState
    verdict: Verdict | None  # as nbdist gave it when the recording ended; None if that is cut off


def read_state(path: str | os.PathLike[str]) -> RunState:
    return read_recording(path).state


def read_header(path: str | os.PathLike[str]) -> Header:
    with _opened(path) as file:
        return _header(file, path)


def read_recording(path: str | os.PathLike[str]) -> Recording:
    """The last run in the file."""
    name = Path(path).name
    with _opened(path) as file:
        _header(file, path)
        replayed = Replay(name)
        replayed.read(file)
    cut_off = None
    if replayed.damaged_at is not None:
        cut_off = f"The file is damaged from byte {replayed.damaged_at:,}"
    elif replayed.ending is None:
        cut_off = _WHY_EARLY
    replayed.finish(name, cut_off)
    return Recording(replayed.state, replayed.ending.verdict if replayed.ending else None)


class Replay:
    def __init__(self, title: str) -> None:
        self.state = new_state(run.RunStarted(title, "", "cpu", 0, run.Abilities(), False))
        self.ending: run.RecordingEnded | None = None  # if that is the last that was read
        self.damaged_at: int | None = None

    def read(self, file: IO[bytes]) -> None:
        """The blocks after the header."""
        start = file.tell()
        try:
            with collector_paused():
                for block in container.members(file):
                    for entry in container.entries_in(block):
                        self.apply(entry)
                    start = file.tell()
        except Cut:
            self.ending = None
        except (Damaged, LookupError, ArithmeticError, TypeError, ValueError):
            self.ending, self.damaged_at = None, start

    def apply(self, entry: run.Entry) -> None:
        time, node, rank, event = entry
        self.ending = None
        if getattr(event, "world_size", 0) > MOST_RANKS:
            raise Damaged
        if isinstance(event, run.RunStarted):
            self.state = new_state(event)
        elif isinstance(event, run.RecordingEnded):
            self.ending = event
        else:
            self.state.apply(event, time, rank=rank, node=node)

    def finish(self, name: str, cut_off: str | None) -> None:
        """No more events will come. `cut_off` says why, unless the recording is whole."""
        state = self.state
        if cut_off is not None:
            _mark_as_early(state, cut_off)
        elif state.status in ("starting", "running", "paused"):
            _apply(state, ev.Notice(f"This was saved while the run was {state.status}."))
        _apply(state, run.Stopped())
        _apply(state, run.RecordingOpened(name))


def _opened(path: str | os.PathLike[str]) -> IO[bytes]:
    file = expanded(path)
    try:
        status = file.stat()
        if not stat.S_ISREG(status.st_mode):
            raise NbdistError(f"{path} is not a file: name the one that --record has written.")
        if status.st_size > container.LARGEST_FILE:
            raise NbdistError(
                f"{path} has {size(status.st_size)}, and a recording has at most "
                f"{size(container.LARGEST_FILE)}: check the file's name."
            )
        return file.open("rb")
    except OSError as error:
        raise NbdistError(f"Cannot read {path} ({error.strerror}): check its name.") from None


def _header(file: IO[bytes], path: object) -> Header:
    not_ours = NbdistError(
        f"{path} is not a recording of nbdist, or its first bytes are damaged. For a log, use "
        "%dist_explain or nbdist explain."
    )
    try:
        text = container.next_member(file, container.LARGEST_HEADER)
        if text is None:
            return Header(container.VERSION)
        header = msgspec.json.decode(text, type=Header)
    except Cut as cut:
        file.seek(0)
        begins_well = b"\x1f\x8b".startswith(file.read(2))
        file.seek(0, os.SEEK_END)
        known = container.HEADER_START
        if begins_well and known.startswith(cut.args[0][: len(known)]):
            return Header(container.VERSION)
        raise not_ours from None
    except (Damaged, msgspec.DecodeError, UnicodeError):
        raise not_ours from None
    if not text.startswith(container.HEADER_START):
        raise not_ours
    if header.version > container.VERSION:
        raise NbdistError(
            f"{path} has format {header.version}, and this nbdist reads formats up to "
            f"{container.VERSION}: upgrade with `pip install --upgrade nbdist`."
        )
    return header


def _mark_as_early(state: RunState, why: str) -> None:
    """What had gone wrong by then stays the verdict. That nothing had is no `ok`."""
    step = state.furthest_step
    early = f"The recording ends early, after {duration(state.now)} and {step:,} steps"
    verdict = state.verdict
    if verdict is not None and verdict.outcome != "ok":
        verdict = msgspec.structs.replace(verdict, evidence=[*verdict.evidence, early, why])
    else:
        verdict = Verdict(
            outcome="failed" if state.failed_ranks else "suspect",
            cause="insufficient-evidence",
            confidence="unknown",
            summary=f"{early}, so it does not say how the run ended.",
            evidence=[why],
            fixes=["Open it again later, or give the job's log to `%dist_explain`."],
            stages=state.common_stages,
        )
    _apply(state, ev.Notice(f"{early}."))
    _apply(state, run.Judged(state.waits, verdict, state.remarks))


def _apply(state: RunState, event: ev.Event | run.RunEvent) -> None:
    state.apply(event, state.now)
