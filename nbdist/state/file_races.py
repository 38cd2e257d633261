"""Pairs up the ranks' accesses to files, and keeps the pairs that nothing puts in order."""

import posixpath
from collections import deque
from collections.abc import Hashable, Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

from nbdist.protocol.files import CHANGES, FileAccess
from nbdist.protocol.records import Frame

MOST_PATHS = 4096
KEPT_PER_PATH = 64
KEPT_PER_RANK = 16
MOST_RACES = 16

_OF_A_WHOLE_FOLDER = ("delete", "publish", "mkdir", "list")


class Access(NamedTuple):
    rank: int
    node: int  # one path may name different files on two machines
    event: FileAccess


class Race(NamedTuple):
    change: Access
    other: Access  # which may be a change too


class _Path(NamedTuple):
    at: deque[Access]
    below: deque[Access]


class FileRaces:
    def __init__(self) -> None:
        self.found: dict[Hashable, Race] = {}  # the first for each pair of lines, oldest first
        self.ranks: dict[Hashable, set[int]] = {}  # of all the races with that key, as `other`
        self.latest: dict[int, deque[Access]] = {}  # by rank
        self._paths: dict[tuple[int, str], _Path] = {}  # by node, the least recently used first

    def enter(self, access: Access) -> None:
        for race in self.unordered_with(access):
            key = frozenset(side.event.where for side in race)
            if (key in self.found or len(self.found) < MOST_RACES) and _is_a_fault(race):
                first = self.found.setdefault(key, race).other.event
                if (race.other.event.where, race.other.event.action) == (first.where, first.action):
                    self.ranks.setdefault(key, set()).add(race.other.rank)
        self.latest.setdefault(access.rank, deque(maxlen=KEPT_PER_RANK)).append(access)
        self._use(access.node, access.event.path).at.append(access)
        for folder in _folders_above(access.event.path):
            self._use(access.node, folder).below.append(access)

    def unordered_with(self, access: Access) -> Iterator[Race]:
        """Each pair in which one rank changes what the other meets, harmless ones included."""
        for rival in self._near(access):
            if rival.rank == access.rank:
                continue
            for race in (Race(rival, access), Race(access, rival)):
                if _affects(race.change.event, race.other.event) and _is_unordered(race):
                    yield race

    def failed_at(self, rank: int, where: Frame | None) -> bool:
        return any(a.event.failed and a.event.where == where for a in self.latest.get(rank, ()))

    def last_write(self, access: Access) -> Access | None:
        known = self._paths.get((access.node, access.event.path))
        writes = [other for other in known.at if other.event.action == "write"] if known else []
        return writes[-1] if writes else None

    def _near(self, access: Access) -> Iterator[Access]:
        path = access.event.path
        for place in (path, *_folders_above(path)):
            if known := self._paths.get((access.node, place)):
                yield from known.at
                if place == path and access.event.action in _OF_A_WHOLE_FOLDER:
                    yield from known.below

    def _use(self, node: int, path: str) -> _Path:
        known = self._paths.pop((node, path), None)
        known = known or _Path(deque(maxlen=KEPT_PER_PATH), deque(maxlen=KEPT_PER_PATH))
        self._paths[node, path] = known
        if len(self._paths) > MOST_PATHS:
            del self._paths[next(iter(self._paths))]
        return known


def _folders_above(path: str) -> Iterator[str]:
    while (folder := posixpath.dirname(path)) != path:
        yield (path := folder)


def _is_unordered(race: Race) -> bool:
    earlier, later = sorted((side.event for side in race), key=lambda event: event.began)
    return not later.moment.may_follow(earlier.moment)


def _affects(change: FileAccess, other: FileAccess) -> bool:
    if change.action not in CHANGES or (change.failed and change.action != "delete"):
        return False
    if change.action == "mkdir" and not change.created:
        return False
    if other.action == "list" and _is_listed(change.path, other.pattern):
        return True
    inside = other.path.startswith(change.path + "/") and change.action in _OF_A_WHOLE_FOLDER
    return inside or other.path == change.path


def _is_listed(path: str, pattern: str) -> bool:
    if "**" in pattern:
        return fnmatchcase(path, pattern.replace("**/", "*"))
    return path.count("/") == pattern.count("/") and fnmatchcase(path, pattern)


def _is_a_fault(race: Race) -> bool:
    change, other = race.change.event, race.other.event
    if change.waited or other.waited:
        return False
    if other.action == "check":
        return change.decided_at == other.where
    if change.action == other.action == "write":
        return True
    if change.where == other.where and not (change.direct or other.direct):
        return False  # within one call, a library is trusted to know what its ranks read
    match change.action, other.action:
        case _, "list":
            return not other.tolerant
        case "write", "read" | "append" | "publish":
            return True
        case "append", "read":
            return True
        case "publish", "read":
            return not other.tolerant
        case "mkdir", "mkdir":
            return change.path == other.path and not other.tolerant
        case "mkdir", "write" | "append":
            return len(other.known_folder) < len(change.path)
        case "delete", "delete" | "read":
            return not other.tolerant
        case "delete", _:
            return True
    return False
