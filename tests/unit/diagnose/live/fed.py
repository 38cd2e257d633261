"""Runs made of events by hand, for what only a GPU or a full machine can show."""

import msgspec

from nbdist.diagnose.doctor.preflight_evidence import with_warnings
from nbdist.diagnose.live import Judge
from nbdist.protocol import events as ev
from nbdist.protocol.evidence import CudaFacts, ErrorNote, error_key
from nbdist.protocol.records import Error, Frame
from nbdist.state import RankState, RunState

LINE = Frame("/src/train.py", 41, "main", "loss = model(batch)", user=True)


def run_of(ranks, device="cuda"):
    state = RunState("train.py", "train.py", device, [RankState(rank) for rank in range(ranks)])
    state.apply(ev.Joined("host", 1, "0"), 0)
    for rank in range(ranks):
        state.apply(ev.Resumed(), 0, rank=rank)
    return state


def tell(state, rank, *events):
    for event in events:
        state.apply(event, 1, rank=rank)


def fail(state, rank, message, *notes, kind="RuntimeError", stage="first_forward"):
    about = error_key(kind, message)
    for note in notes:
        tied = isinstance(note, ErrorNote)
        tell(state, rank, msgspec.structs.replace(note, about=about) if tied else note)
    tell(state, rank, ev.Failed(Error(kind, message, (LINE,)), stage))


def cuda(rank, *, count=2, ranks=2, **facts):
    return CudaFacts("2.8.0+cu128", "12.8", None, count, rank, ranks, **facts)


def judged(state):
    return with_warnings(Judge().review(state)[1], state)


def told(verdict):
    return "\n".join([verdict.summary, *verdict.evidence, *verdict.fixes])
