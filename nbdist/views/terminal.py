"""A run's progress and output in a terminal."""

import contextlib
from collections import Counter
from typing import TextIO

from nbdist.cluster import LiveCore
from nbdist.common.units import duration, size
from nbdist.protocol import events as ev
from nbdist.protocol.run_events import Entry, Judged, QueueChanged, RunStarted
from nbdist.views.phrases import wait_text
from nbdist.views.rank_summaries import gathering

MAX_UNFINISHED = 2**16
FIRST_REMINDER = 10.0  # seconds of waiting; each later reminder comes after twice as long


class Progress:
    """Passes the ranks' output on in whole lines, so that two ranks never share one."""

    def __init__(self, cluster: LiveCore, stdout: TextIO, stderr: TextIO) -> None:
        self._cluster = cluster
        self._streams = {"stdout": stdout, "stderr": stderr}
        self._unfinished: dict[tuple[int | None, str], str] = {}
        self._ended: Counter[tuple[str, int]] = Counter()
        self._told: set[str] = set()
        self._warned = False
        self._remind_at = FIRST_REMINDER
        self._gathering = ""
        self._mid_line = False
        with cluster.lock:
            cluster.listen(self._hear)
            cluster.listen_to_output(self._pass_on)
            self._tell_of_nodes()  # the lines to run cannot wait for a first event
            self._tell_news()

    def say(self, text: str) -> None:
        self.write(f"nbdist: {text}")

    def write(self, text: str) -> None:
        """On a line of its own, also after a progress bar."""
        self._write("stderr", f"\n{text}\n" if self._mid_line else f"{text}\n")

    def finish(self) -> None:
        for (_, stream), text in self._unfinished.items():
            self._write(stream, text and text + "\n")

    def _hear(self, entry: Entry) -> None:
        state, rank, event = self._cluster.state, entry.rank, entry.event
        if isinstance(event, RunStarted):
            self._ended.clear()
        elif rank is not None and isinstance(event, ev.StageEnded):
            occurrence = (event.stage, state.ranks[rank].completed.count(event.stage))
            self._ended[occurrence] += 1
            if self._ended[occurrence] == len(state.ranks):
                change = event.memory_change
                if change is None:
                    memory = ""
                else:
                    memory = f", {size(change, signed=True)}"
                self.say(f"✓ {event.stage} ({duration(event.seconds)}{memory})")
        elif isinstance(event, ev.Joined | QueueChanged):
            self._tell_of_nodes()
        elif isinstance(event, Judged) and state.status in ("running", "paused"):
            self._tell_of_findings(event)
        self._tell_news()

    def _tell_of_findings(self, judged: Judged) -> None:
        """Each once, as soon as it is found. The verdict at the end has the rest."""
        findings = list(judged.remarks)
        if judged.verdict is not None:
            findings += [judged.verdict, *judged.verdict.also]
        for found in findings:
            if found.outcome in ("suspect", "ok") and found.cause and found.cause not in self._told:
                self._told.add(found.cause)
                self.say(f"△ {found.cause}: {found.summary}")

    def _tell_news(self) -> None:
        state = self._cluster.state
        for notice in state.notices:
            if notice not in self._told:
                self._told.add(notice)
                self.say(notice)
        if state.warnings and not self._warned:
            self._warned = True
            for warning in state.warnings:
                self.say(" ".join(["warning:", warning.summary, *warning.fixes[:1]]))
        if not state.waits:
            self._remind_at = FIRST_REMINDER
        elif (longest := max(state.waits, key=lambda w: w.seconds)).seconds >= self._remind_at:
            self._remind_at *= 2
            self.say(wait_text(state, longest))

    def _tell_of_nodes(self) -> None:
        for situation in gathering(self._cluster.state):
            if situation.title != self._gathering:
                if self._gathering:
                    lines = ""
                else:
                    lines = situation.trace
                self._gathering = situation.title
                self.say(f"{situation.title}\n{lines}".rstrip())

    def _pass_on(self, rank: int | None, output: ev.Output) -> None:
        if rank is not None and self._cluster.state.job is not None:
            return  # the job gets it, and decides where it goes
        text = self._unfinished.get((rank, output.stream), "") + output.text
        end = max(text.rfind("\n"), text.rfind("\r")) + 1
        if len(text) - end > MAX_UNFINISHED:
            end = len(text)
        self._write(output.stream, text[:end])
        self._unfinished[rank, output.stream] = text[end:]

    def _write(self, stream: str, text: str) -> None:
        target = self._streams[stream]
        if text:
            self._mid_line = not text.endswith("\n")
        encoding = target.encoding or "utf-8"
        with contextlib.suppress(OSError):  # as with `| head`, or on a full disk
            target.write(text.encode(encoding, "replace").decode(encoding))
            target.flush()
