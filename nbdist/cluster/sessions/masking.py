"""Takes the secrets out of a run's events, before the state or a listener gets them."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

from msgspec.structs import replace

from nbdist.common.secrets import Secrets, secrets_in_launch, secrets_in_text
from nbdist.common.source_masking import mask_source
from nbdist.launching import LaunchSpec, shared_environment
from nbdist.protocol import events as ev
from nbdist.protocol.run_events import OutputMasked, RunEvent
from nbdist.protocol.source import SourceFiles
from nbdist.state import RunState
from nbdist.state.output import MAX_LINE_LENGTH, OutputTail, without_escapes

AnyEvent = TypeVar("AnyEvent", bound=ev.Event | RunEvent)

LARGEST_CONFIG = 256 * 1024


class EventMasker:
    def __init__(self) -> None:
        self.secrets = Secrets()
        self._open_lines: dict[tuple[int | None, str], str] = {}  # by rank and stream, unmasked
        self._known_to_output = 0  # how many of the secrets are masked in all earlier output

    def begin(self, spec: LaunchSpec) -> None:
        self._open_lines.clear()
        self.secrets.add(secrets_in_launch(shared_environment(spec), spec.program.args))

    def read_files(self, spec: LaunchSpec) -> None:
        """The script and the configs that its command line names."""
        for word in (spec.program.target, *spec.program.args):
            file = Path(spec.cwd, word.rpartition("=")[2])
            with contextlib.suppress(OSError, ValueError):
                if file.is_file() and file.stat().st_size <= LARGEST_CONFIG:
                    self.secrets.add(secrets_in_text(file.read_text(errors="replace")))

    def mask(self, event: AnyEvent, rank: int | None = None) -> AnyEvent:
        masked: Any
        if isinstance(event, ev.Output):
            masked = self._mask_output(event, rank)
        elif isinstance(event, ev.Displayed):
            masked = self._mask_display(event)
        elif isinstance(event, SourceFiles):
            masked = self._mask_sources(event)
        else:
            masked = self.secrets.mask_all(event)
        if isinstance(event, ev.CellBegan):  # its output does not continue the script's line
            for stream in ("stdout", "stderr"):
                self._open_lines.pop((rank, stream), None)
        return cast(AnyEvent, masked)

    def _mask_output(self, output: ev.Output, rank: int | None) -> ev.Output:
        """`print` writes a name and its value one by one, so the line's start is read again."""
        before = self._open_lines.get((rank, output.stream), "")
        shown = self.secrets.mask(before)
        text = without_escapes(before + output.text)
        open_line = text[max(text.rfind("\n"), text.rfind("\r")) + 1 :]
        if len(open_line) > MAX_LINE_LENGTH:
            open_line = ""
        self._open_lines[rank, output.stream] = open_line
        masked = self.secrets.mask(text)
        if masked.startswith(shown):
            return replace(output, text=masked.removeprefix(shown))
        return replace(output, text=f"\r{masked}")  # which draws the line again

    def _mask_display(self, shown: ev.Displayed) -> ev.Displayed:
        """Masking by name would break HTML and scripts. Their plain text has the same secrets."""
        bundle = dict(shown.bundle)
        if isinstance(plain := bundle.get("text/plain"), str):
            bundle["text/plain"] = self.secrets.mask(plain)
        for kind, content in bundle.items():
            if isinstance(content, str):
                bundle[kind] = self.secrets.mask_known(content)
            else:
                bundle[kind] = self.secrets.mask_all(content)
        return replace(shown, bundle=bundle)

    def _mask_sources(self, note: SourceFiles) -> SourceFiles:
        files = {path: mask_source(text, self.secrets) for path, text in note.files.items()}
        return replace(note, files=files)

    def corrections(self, state: RunState) -> Iterator[tuple[int | None, OutputMasked]]:
        """For each rank, and the job, that printed a value before it was known to be secret."""
        if self._known_to_output == len(self.secrets.known):
            return
        self._known_to_output = len(self.secrets.known)
        tails: dict[int | None, OutputTail] = {rank.rank: rank.output for rank in state.ranks}
        if state.job is not None:
            tails[None] = state.job.output
        for rank, tail in tails.items():
            if (masked := self.secrets.mask_known(text := tail.text())) != text:
                yield rank, OutputMasked(masked)
