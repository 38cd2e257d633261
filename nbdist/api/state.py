"""Where a run stands, as a copy that needs no lock."""

from dataclasses import dataclass

from nbdist.state import RankState, RunState
from nbdist.state.run import Status


@dataclass(frozen=True)
class Stage:
    name: str
    seconds: float


@dataclass(frozen=True)
class Rank:
    rank: int
    pid: int | None
    step: int  # optimizer steps so far
    stages: list[Stage]  # those that it has completed
    log: str | None  # the file with its whole output, on its own machine


@dataclass(frozen=True)
class State:
    status: Status
    stages: list[str]  # those that every rank has completed
    ranks: list[Rank]


def snapshot(state: RunState) -> State:
    return State(state.status, state.common_stages, [_rank(rank) for rank in state.ranks])


def _rank(rank: RankState) -> Rank:
    stages = [Stage(ended.stage, ended.seconds) for ended in rank.stages]
    return Rank(rank.rank, rank.pid, rank.step, stages, rank.log)
