"""Read another launcher's flags. Names are kept with `_`, whichever way they were written."""

import difflib
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from nbdist.errors import NbdistError


@dataclass
class Flags:
    """The flags of one line. Each is taken by the code that honours it, and the rest are named."""

    values: dict[str, str] = field(default_factory=dict)
    written: dict[str, str] = field(default_factory=dict)

    def take(self, name: str) -> str | None:
        return self.values.pop(name, None)

    def take_number(self, name: str, lowest: int = 0) -> int | None:
        value = self.take(name)
        if value is None:
            return None
        return whole_number(value, self.written[name], lowest)


@dataclass(frozen=True)
class Grammar:
    launcher: str
    valued: Collection[str]
    switches: Collection[str]
    aliases: Mapping[str, str] = field(default_factory=dict)
    abbreviations: bool = False

    def read(self, words: Sequence[str]) -> tuple[Flags, list[str]]:
        """The leading flags, and the words from the script's name on."""
        flags, rest = Flags(), list(words)
        while rest and rest[0].startswith("-"):
            word = rest.pop(0)
            if word == "--":
                break
            written, equals, value = word.partition("=")
            name = self._name(written)
            if name in self.switches and equals:
                raise NbdistError(f"{self.launcher}'s {written} takes no value: remove ={value}.")
            if name in self.valued and not equals:
                value = self._value(written, rest)
            if name in self.switches:
                flags.values[name] = "true"
            else:
                flags.values[name] = value
            flags.written[name] = written
        if not rest:
            raise NbdistError(f"{self.launcher} has nothing to run: end the line with a script.")
        return flags, rest

    def _value(self, written: str, rest: list[str]) -> str:
        if not rest or rest[0].startswith("--"):
            raise NbdistError(f"{self.launcher}'s {written} needs a value after it.")
        return rest.pop(0)

    def _name(self, written: str) -> str:
        name = self.aliases.get(written) or flag_name(written)
        known = [*self.valued, *self.switches]
        if name in known:
            return name
        longer = [other for other in known if name and other.startswith(name)]
        if self.abbreviations and len(longer) == 1:
            return longer[0]
        close = difflib.get_close_matches(name, known, n=1)
        if close:
            advice = f"did you mean --{close[0]}?"
        else:
            advice = "a script's flags go after its name."
        raise NbdistError(f"nbdist knows no {self.launcher} flag {written}: {advice}")


def flag_name(word: str) -> str:
    """`--nproc-per-node=2` gives `nproc_per_node`, and anything but a long flag gives nothing."""
    if not word.startswith("--"):
        return ""
    return word[2:].partition("=")[0].replace("-", "_")


def whole_number(value: object, what: str, lowest: int = 0) -> int:
    if not re.fullmatch(r"\s*[-+]?[0-9]{1,18}\s*", str(value)) or int(str(value)) < lowest:
        raise NbdistError(f"{what} must be a whole number, {lowest} or more, not {value!r}.")
    return int(str(value))


def port_number(value: object, what: str) -> int | None:
    """A port, or None where any free one will do."""
    if value is None:
        port = 0
    else:
        port = whole_number(value, what)
    if port > 65535:
        raise NbdistError(f"{what} must be a port, at most 65535, not {port}.")
    return port or None
