"""What is known of a run. It needs no processes, so views and diagnosis test without them."""

from nbdist.protocol.run_events import Wait
from nbdist.state.job import JobState
from nbdist.state.nodes import JoinStatus, NodeState
from nbdist.state.rank import RankState
from nbdist.state.run import RunState, new_state, replay

__all__ = [
    "JobState",
    "JoinStatus",
    "NodeState",
    "RankState",
    "RunState",
    "Wait",
    "new_state",
    "replay",
]
