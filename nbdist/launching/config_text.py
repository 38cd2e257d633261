"""Where a script's config file has its values, whatever its suffix and encoding.

Only positions are taken from a parser, so that all else in an edited file stays as it was written.
"""

import codecs
import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from nbdist.protocol.trials import Edit

LARGEST = 64 * 2**20  # no more of a file is read: the rest is data
LARGEST_PARSED = 2**20  # the YAML parser takes seconds for this much

_BYTE_ORDERS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_YAML_ANCHOR = re.compile(r"&\S+\s+")
_SECTION_OR_NUMBER = re.compile(
    r"""^[\ufeff \t]*(?:
        \[+(?P<section>[\w. -]+)\]+
        | (?:export[ ]|--)? ["']? (?P<key>[A-Za-z_][\w.-]*) ["']?
          (?: [ \t]* (?::[ ]*int[ ]*=|[:=]) [ \t]* | \s+ ) ["']? (?P<number>\d+) ["']?
    ) [ \t,]* (?:(?:[#;]|//).*)? \r?$""",
    re.MULTILINE | re.VERBOSE,
)


class Value(NamedTuple):
    key: str  # dotted
    text: str
    span: tuple[int, int]


@dataclass(frozen=True)
class ConfigText:
    path: Path
    text: str
    encoding: str

    @classmethod
    def read(cls, path: Path) -> "ConfigText":
        """It is empty unless that is a file of text."""
        try:
            if not path.is_file():
                return cls(path, "", "utf-8")
            with path.open("rb") as file:
                start = file.read(1024)
                marked = (name for mark, name in _BYTE_ORDERS.items() if start.startswith(mark))
                encoding = next(marked, json.detect_encoding(start))
                if "\0" in start.decode(encoding, "ignore"):
                    return cls(path, "", "utf-8")
                content = start + file.read(LARGEST)
            return cls(path, content.decode(encoding, "surrogateescape"), encoding)
        except (OSError, UnicodeError):
            return cls(path, "", "utf-8")

    def mentions(self, word: str) -> bool:
        return word.lower().replace("-", "_") in self.text.lower().replace("-", "_")

    def values(self) -> list[Value]:
        """All of YAML and JSON; of TOML, INI, Python and such, numbers on their own lines."""
        parsed = list(self._parsed())
        spans = {value.span[0] + quote for value in parsed for quote in (0, 1)}
        # Some of those are YAML by chance, so both ways are tried.
        by_line = [value for value in self._by_line() if value.span[0] not in spans]
        counts = Counter(value.key for value in by_line)
        return parsed + [value for value in by_line if counts[value.key] == 1]  # else, which?

    def edit(self, span: tuple[int, int], written: str) -> Edit:
        start, end = (len(self.text[:at].encode(self.encoding, "surrogateescape")) for at in span)
        return Edit(start, end, written.encode(self.encoding))

    def _by_line(self) -> Iterator[Value]:
        section = ""
        for line in _SECTION_OR_NUMBER.finditer(self.text):
            if line["section"]:
                section = f"{line['section'].strip()}."
            else:
                yield Value(section + line["key"], line["number"], line.span("number"))

    def _parsed(self) -> Iterator[Value]:
        import yaml

        if not 0 < len(self.text) <= LARGEST_PARSED:
            return
        # JSON is YAML, but for its tabs. Bytes of a legacy encoding are not printable.
        text = yaml.reader.Reader.NON_PRINTABLE.sub("?", self.text.replace("\t", " "))
        try:
            root = yaml.compose(text, Loader=yaml.SafeLoader)
        except (yaml.YAMLError, RecursionError):
            return
        for key, node in _scalars(root, ()):
            start, end = node.start_mark.index, node.end_mark.index
            if anchor := _YAML_ANCHOR.match(text, start, end):
                start = anchor.end()
            if start < end and " " not in key and "=" not in node.value:
                yield Value(key, node.value, (start, end))


def _scalars(node: Any, above: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
    if node is None or node.id != "mapping" or node in above:
        return
    for name, child in node.value:
        if child.id == "scalar":
            yield str(name.value), child
        for inner, scalar in _scalars(child, (*above, node)):
            yield f"{name.value}.{inner}", scalar
