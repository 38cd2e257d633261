"""The values that are known to be secret, so that each is masked also where it has no name."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar, cast
from urllib.parse import quote

import msgspec

from nbdist.common.masking import (
    MASK,
    find_secrets,
    is_distinctive,
    is_secret,
    mask_text,
    may_hold_secret,
)

Value = TypeVar("Value")

MOST_KNOWN = 256  # a job may print a new signed URL in every line
LONGEST_KNOWN = 4096
_FILE_NAMES = ("file", "log")  # fields that are opened later, so they have to stay as they are


def secrets_in_text(text: str) -> list[str]:
    found = [text[start:end] for start, end, distinctive in find_secrets(text) if distinctive]
    return [*found, *_credentials_of_headers(found)]


def secrets_in_launch(environment: Mapping[str, str], words: Sequence[str] = ()) -> list[str]:
    """Those in a process's variables and on its command line."""
    found = secrets_in_text(shlex.join(words))
    for name, value in environment.items():
        if is_secret(name, value) and is_distinctive(name, value, explicit=True):
            found += [value, *_credentials_of_headers([value])]
        found += secrets_in_text(value)
    return found


def _credentials_of_headers(values: Iterable[str]) -> list[str]:
    """The X of `Bearer X`."""
    headers = (re.fullmatch(r"(?i)(?:bearer|basic|token) +(\S{6,})", value) for value in values)
    return [header[1] for header in headers if header]


class Secrets:
    def __init__(self, values: Iterable[str] = ()) -> None:
        self.known: list[str] = []  # in the order in which they were found
        self.add(values)

    def add(self, values: Iterable[str]) -> None:
        for value in values:
            if len(self.known) >= MOST_KNOWN or len(value) > LONGEST_KNOWN:
                continue
            as_printed = (
                value,
                value.strip(),
                repr(value)[1:-1],
                quote(value, "", errors="ignore"),
            )
            for form in as_printed:
                if form and form not in self.known:
                    self.known.append(form)

    def mask(self, text: str) -> str:
        """Secrets that `text` names are known from now on."""
        if may_hold_secret(text):
            self.add(secrets_in_text(text))
            return mask_text(self.mask_known(text))
        return self.mask_known(text)

    def mask_known(self, text: str) -> str:
        present = [value for value in self.known if value in text]
        for value in sorted(present, key=len, reverse=True):
            text = text.replace(value, MASK)
        return text

    def mask_all(self, record: Value) -> Value:
        """Every string in a struct, however deep."""
        if self._is_clean(record):
            return record
        known = len(self.known)
        masked = self._mask_within(record)
        if len(self.known) > known:  # an earlier field may hold what a later one has named
            masked = self._mask_within(masked)
        return cast(Value, masked)

    def _is_clean(self, record: object) -> bool:
        """Most records are, and reading all fields at once is much faster than visiting each."""
        try:
            fields = msgspec.msgpack.encode(record).decode(errors="replace")
        except UnicodeEncodeError:  # a path with bytes that are not UTF-8
            return False
        return not may_hold_secret(fields) and self.mask_known(fields) == fields

    def _mask_within(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.mask(value)
        if isinstance(value, msgspec.Struct):
            fields = [name for name in value.__struct_fields__ if name not in _FILE_NAMES]
            masked = {name: self._mask_within(getattr(value, name)) for name in fields}
            return msgspec.structs.replace(value, **masked)
        if isinstance(value, dict):
            return {key: self._mask_within(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(self._mask_within, value))
        return value
