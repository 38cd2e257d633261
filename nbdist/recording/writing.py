"""Keeps a run's events as they happen, and writes them to the user's file if there is one."""

import contextlib
import os
import shutil
import tempfile
import threading
import uuid
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import IO

from nbdist.common.log import describe_bug
from nbdist.common.paths import expanded
from nbdist.common.secrets import Secrets
from nbdist.common.units import size
from nbdist.errors import NbdistError
from nbdist.protocol import events as ev
from nbdist.protocol import framing
from nbdist.protocol.run_events import Entry, Judged, RunStarted
from nbdist.protocol.steps import Steps
from nbdist.protocol.version import __version__
from nbdist.recording import container
from nbdist.recording.condensing import ROUTINE, causes_of, for_views, merged

EXACT_EVENTS = 20_000  # and step records; after them, a block's routine events are merged
LONGEST_INTERVAL = 60.0  # seconds between blocks
BLOCKS_PER_RUN = 300  # sets the interval from the run's age, like the memory plot's resolution
MOST_OUTPUT = 2**20  # characters, after which a block is written early
MOST_IN_BLOCK = 5000  # events
KEPT_IN_MEMORY = 8 * 2**20
RESERVE = 64 * 2**20  # of the largest file, for how the run ends


def check_new_file(path: str | os.PathLike[str]) -> Path:
    """Refuse it before any ranks are started or ended."""
    file = expanded(path).absolute()
    if os.path.lexists(file):
        raise NbdistError(f"{path} exists already: name another file, or delete that one.")
    if not os.path.isdir(file.parent):  # noqa: PTH112 (Path raises if it may not look)
        raise NbdistError(f"There is no folder {file.parent} for the recording: create it first.")
    if not os.access(file.parent, os.W_OK):
        raise NbdistError(f"{file.parent} cannot be written: put the recording in another folder.")
    return file


def create_file(path: str | os.PathLike[str]) -> IO[bytes]:
    try:
        return check_new_file(path).open("x+b")
    except OSError as error:
        raise NbdistError(f"Cannot write {path} ({error.strerror}): name another file.") from None


class Recorder:
    """It writes on a thread of its own, so that a slow disk holds up nothing."""

    def __init__(self, secrets: Callable[[], Secrets], tell: Callable[[str], None]) -> None:
        self.file: Path | None = None
        self.id = ""
        self._secrets, self._tell = secrets, tell
        self._known: list[str] = []  # the secrets that are masked in every block
        self._pending: deque[Entry] = deque()
        self._output = 0
        self._causes: object = []
        self._age = 0.0
        self._count = 0
        self._full = False
        self._ending: Entry | None = None
        self._problems: deque[str] = deque()
        self._writing = threading.RLock()
        self._due = threading.Event()
        self._thread: threading.Thread | None = None
        self._this_run: IO[bytes] = tempfile.SpooledTemporaryFile(KEPT_IN_MEMORY)  # noqa: SIM115
        # With the user's file. One that cannot be written is taken out.
        self._sinks: list[IO[bytes]] = [self._this_run]

    def start(self) -> None:
        self._thread = threading.Thread(target=self._run, name="nbdist-recorder", daemon=True)
        self._thread.start()

    def hear(self, entry: Entry) -> None:
        event, self._age = entry.event, entry.time
        if kept := for_views(entry):
            self._pending.append(kept)
        if isinstance(event, ev.Output):
            self._output += len(event.text)
        found = isinstance(event, Judged) and causes_of(event) != self._causes
        if isinstance(event, Judged):
            self._causes = causes_of(event)
        if found or self._output > MOST_OUTPUT or isinstance(event, ev.Failed | ev.Exited):
            self._due.set()

    def write_to(self, path: str | os.PathLike[str]) -> None:
        """From the start of this run."""
        file = create_file(path)
        with self._writing:
            self.file, self.id = Path(file.name), uuid.uuid4().hex
            self._sinks.append(file)
            try:
                self._copy(file, self.id)
            except OSError as error:
                self._give_up(file, error)
        self._due.set()

    def save(self, file: IO[bytes], ending: Entry | None = None) -> None:
        """This run so far. Raises OSError."""
        with self._writing:
            self.flush()
            self._copy(file, "")
            if ending is not None:
                file.write(container.block_member([ending]))

    def _copy(self, file: IO[bytes], run_id: str) -> None:
        if self._this_run not in self._sinks:
            raise OSError(0, f"{tempfile.gettempdir()} had no room for the run's events")
        file.write(
            container.header_member(container.Header(container.VERSION, __version__, run_id))
        )
        self._this_run.seek(0)
        try:
            shutil.copyfileobj(self._this_run, file)
        finally:
            self._this_run.seek(0, os.SEEK_END)
        file.flush()

    def conclude(self, ending: Entry) -> None:
        """The file is whole from now on, though more events may follow."""
        with self._writing:
            self.flush()
            self._ending = ending
            self._append([], users_only=True)

    def close_file(self) -> None:
        with self._writing:
            for sink in [sink for sink in self._sinks if sink is not self._this_run]:
                self._sinks.remove(sink)
                with contextlib.suppress(OSError):
                    sink.close()
            self.file = self._ending = None

    def stop(self) -> None:
        """`start` may follow, for another run."""
        self._thread = None
        self._due.set()

    def _run(self) -> None:
        while self._thread is threading.current_thread():
            self._due.wait(self.interval())
            self._due.clear()
            self.flush()
            self.tell_problems()

    def tell_problems(self) -> None:
        """Not under our lock, since telling takes the session's."""
        while self._problems:
            self._tell(self._problems.popleft())

    def interval(self) -> float:
        if self._count < EXACT_EVENTS:
            return 1.0
        return min(LONGEST_INTERVAL, max(1.0, self._age / BLOCKS_PER_RUN))

    def flush(self) -> None:
        with self._writing:
            self._output, block = 0, list[Entry]()
            try:
                self._mask_earlier_blocks()
                for _ in range(len(self._pending)):
                    entry = self._pending.popleft()
                    if isinstance(entry.event, RunStarted) or len(block) == MOST_IN_BLOCK:
                        self._write(block)
                        block = []
                    block.append(entry)
                self._write(block)
            except Exception as error:
                self._pending.clear()
                if self._sinks:
                    self._sinks = []
                    self._problems.append(describe_bug("The recording has stopped", error))

    def _write(self, block: list[Entry]) -> None:
        if not block:
            return
        if isinstance(block[0].event, RunStarted):
            self._begin_run()
        self._count += sum(_weight(entry) for entry in block)
        kinds: tuple[type, ...] = (ev.Output,)
        if self._count > EXACT_EVENTS:
            kinds = ROUTINE
        block = _masked(list(merged(block, kinds)), self._known)
        if any(sink.tell() > container.LARGEST_FILE - RESERVE for sink in self._sinks):
            block = self._without_routine(block)
        if block:
            self._append(block)

    def _begin_run(self) -> None:
        """In a new temporary file, since the last one may have filled its disk."""
        users = [sink for sink in self._sinks if sink is not self._this_run]
        with contextlib.suppress(OSError):
            self._this_run.close()
        self._this_run = tempfile.SpooledTemporaryFile(KEPT_IN_MEMORY)  # noqa: SIM115
        self._sinks = [self._this_run, *users]
        self._count, self._ending, self._full = 0, None, False

    def _without_routine(self, block: list[Entry]) -> list[Entry]:
        kept = [e for e in block if isinstance(e.event, Judged) or not isinstance(e.event, ROUTINE)]
        if not self._full:
            self._full = True
            notice = (
                f"The recording is near its limit of {size(container.LARGEST_FILE)}, so it leaves "
                "out the output and the steps from here on."
            )
            kept.append(Entry(block[-1].time, 0, None, ev.Notice(notice)))
            if self.file is not None:
                self._problems.append(notice)
        return kept

    def _append(self, block: list[Entry], *, users_only: bool = False) -> None:
        member = container.block_member(block)
        for sink in list(self._sinks):
            data = member
            if sink is not self._this_run and self._ending is not None:
                data = container.block_member([*block, self._ending])
            elif users_only:
                continue
            try:
                if sink.tell() + len(data) > container.LARGEST_FILE:
                    raise OSError(0, f"it has reached {size(container.LARGEST_FILE)}")
                sink.write(data)
                sink.flush()
            except OSError as error:
                self._give_up(sink, error)

    def _give_up(self, sink: IO[bytes], error: OSError) -> None:
        self._sinks.remove(sink)
        if sink is not self._this_run:
            self._problems.append(
                f"The recording {self.file} ends here, since it cannot be written "
                f"({error.strerror}). The run goes on."
            )
        with contextlib.suppress(OSError):
            sink.close()

    def _mask_earlier_blocks(self) -> None:
        """A value may be printed before it is known to be a secret."""
        if not (new := [value for value in self._secrets().known if value not in self._known]):
            return
        self._known += new
        for sink in list(self._sinks):
            try:
                _mask_in_file(sink, new, has_header=sink is not self._this_run)
            except OSError as error:
                self._give_up(sink, error)


def _weight(entry: Entry) -> int:
    if isinstance(entry.event, Steps):
        return 1 + len(entry.event.records)
    return 1


def _masked(entries: list[Entry], secrets: list[str]) -> list[Entry]:
    if not secrets or not _has_any(framing.encode(entries), secrets):
        return entries
    mask = Secrets(secrets).mask_all
    return [entry._replace(event=mask(entry.event)) for entry in entries]


def _has_any(block: bytes, secrets: list[str]) -> bool:
    return any(secret.encode(errors="replace") in block for secret in secrets)


def _mask_in_file(file: IO[bytes], secrets: list[str], *, has_header: bool) -> None:
    """Writes it again from the first block that has one of the secrets."""
    file.seek(0)
    if has_header:
        container.next_member(file)
    start, again = file.tell(), list[bytes]()
    for block in container.members(file):
        if again or _has_any(block, secrets):
            again.append(container.block_member(_masked(container.entries_in(block), secrets)))
        else:
            start = file.tell()
    if again:
        file.seek(start)
        file.truncate()
        file.writelines(again)
        file.flush()
