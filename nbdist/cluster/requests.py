"""A command to some ranks, and what comes back for it."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from nbdist.common.grouping import group_by_value
from nbdist.common.wording import name_ranks, sentence
from nbdist.protocol import events as ev
from nbdist.protocol.records import Error
from nbdist.protocol.reopening import SentReply, SentRequest
from nbdist.state import RankState
from nbdist.state.output import OutputTail

MAX_DISPLAYS = 200


@dataclass
class Reply:
    """What one rank has printed, shown and answered so far."""

    output: OutputTail = field(default_factory=OutputTail)
    displays: list[dict[str, Any]] = field(default_factory=list)
    answered: bool = False
    value: Any = None
    error: Error | None = None
    caveat: str | None = None


@dataclass
class Request:
    id: int
    pending: set[int]
    replies: dict[int, Reply] = field(init=False)
    moves: bool = False  # it is an order to run on
    exact: bool = False  # the values go to the user's own code, so they are not masked

    def __post_init__(self) -> None:
        self.replies = {rank: Reply() for rank in sorted(self.pending)}

    @property
    def errors(self) -> dict[int, Error]:
        return {rank: reply.error for rank, reply in self.replies.items() if reply.error}

    @property
    def caveats(self) -> list[str]:
        said = group_by_value(
            {rank: reply.caveat for rank, reply in self.replies.items() if reply.caveat}
        )
        return [f"{sentence(name_ranks(ranks))}: {text}" for text, ranks in said.items()]

    def sent(self) -> SentRequest:
        replies = {
            rank: SentReply(
                r.output.text(),
                r.output.dropped,
                r.displays,
                r.answered,
                r.value,
                r.error,
                r.caveat,
            )
            for rank, r in self.replies.items()
        }
        return SentRequest(self.id, sorted(self.pending), replies)

    @classmethod
    def received(cls, plain: Any) -> "Request":
        sent = msgspec.convert(plain, SentRequest)
        request = cls(sent.id, set(sent.pending))
        for rank, r in sent.replies.items():
            output = OutputTail()
            output.write(r.output)
            output.count += r.dropped
            request.replies[rank] = Reply(
                output, r.displays, r.answered, r.value, r.error, r.caveat
            )
        request.replies = dict(sorted(request.replies.items()))
        return request

    def apply(self, rank: int, event: ev.Event) -> None:
        reply = self.replies[rank]
        match event:
            case ev.Output():
                reply.output.write(event.text)
            case ev.Displayed():
                reply.displays = [*reply.displays[1 - MAX_DISPLAYS :], event.bundle]
            case ev.Caveat():
                reply.caveat = event.text
            case ev.Answered():
                reply.answered, reply.value, reply.error = True, event.value, event.error
                self.pending.discard(rank)


class OpenRequests:
    """Those that some rank has yet to answer."""

    def __init__(self) -> None:
        self._ids = itertools.count(1)
        self._by_id: dict[int, Request] = {}

    def __iter__(self) -> Iterator[Request]:
        return iter(self._by_id.values())

    def get(self, request_id: int) -> Request | None:
        return self._by_id.get(request_id)

    def open(self, ranks: set[int]) -> Request:
        request = Request(next(self._ids), ranks)
        if ranks:
            self._by_id[request.id] = request
        return request

    def hear(self, rank: RankState, event: ev.Event) -> None:
        """Before the state has the event."""
        match event:
            case ev.Exited():
                self.stop_waiting_for({rank.rank})
            case ev.Output() if rank.cell in self._by_id:
                self._by_id[rank.cell].apply(rank.rank, event)
            case ev.Answered() | ev.Caveat() | ev.Displayed() if request := self.get(event.request):
                request.apply(rank.rank, event)
                if not request.pending:
                    del self._by_id[request.id]

    def stop_waiting_for(self, ranks: set[int]) -> None:
        for request in self:
            request.pending -= ranks
        self._by_id = {request.id: request for request in self if request.pending}

    def drop_all(self) -> None:
        while self._by_id:
            self._by_id.popitem()[1].pending.clear()
