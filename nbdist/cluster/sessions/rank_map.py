"""Attached processes count their groups' members their own way. This turns that into ranks."""

from msgspec.structs import replace

from nbdist.protocol.nodes import GroupPosition
from nbdist.protocol.records import Collective, Group


class GroupRankMap:
    def __init__(self) -> None:
        self._members: dict[str, dict[int, int]] = {}  # by group: the rank at each position
        self._roots: dict[tuple[str, int], int] = {}

    def add(self, rank: int, member: GroupPosition) -> tuple[Group, tuple[int, ...]]:
        """The group as far as it is known, and the positions at which nobody has attached."""
        members = self._members.setdefault(member.group.key, {})
        members[member.position] = rank
        group = replace(member.group, ranks=tuple(members[place] for place in sorted(members)))
        return group, tuple(place for place in range(member.size) if place not in members)

    def translate(self, call: Collective) -> Collective:
        """A peer that has not attached gets a negative number, which is no rank's."""
        if call.peer is None:
            return call
        rank = self._members.get(call.group, {}).get(call.peer, -1 - call.peer)
        if not call.is_message:  # members must agree on it, whenever they report
            rank = self._roots.setdefault((call.group, call.peer), rank)
        return replace(call, peer=rank)
