"""Ranks that cannot meet, told from what each passed to init_process_group."""

from collections import Counter

from nbdist.common.grouping import group_by_value
from nbdist.common.wording import name_ranks
from nbdist.diagnose.live.findings import finding
from nbdist.protocol.evidence import RendezvousArgs
from nbdist.protocol.verdict import Confidence, Verdict
from nbdist.state import RankState, RunState

STAGE = "init_process_group"
PATIENCE = 10.0  # seconds, for a listener that may yet turn out to be a store

ArgsByRank = dict[int, RendezvousArgs]  # by rank


def rendezvous_verdict(state: RunState) -> Verdict | None:
    """Only once every rank has come is it certain that none will serve a store or join late."""
    if not state.abilities.owns_ranks:  # some may be unseen
        return None
    if not any(map(_is_connecting, state.ranks)):
        return None
    notes = {rank.rank: rank.noted(RendezvousArgs) for rank in state.ranks}
    if len({len(own) for own in notes.values()}) > 1 or not notes[0]:
        return None
    if any(r.busy and STAGE not in (r.position, *r.completed) for r in state.ranks):
        return None  # a rank's note comes just before its stage begins
    meetings = {rank: own[-1] for rank, own in notes.items()}
    return _wrong_address(state, meetings) or _wrong_numbers(state, meetings)


def _is_connecting(rank: RankState) -> bool:
    """NCCL lets init_process_group return at once, and connects at the first collective."""
    on_nccl = bool(rank.collectives) and rank.collectives[-1].enqueued
    return rank.position == STAGE or (on_nccl and not rank.step)


def _wrong_address(state: RunState, meetings: ArgsByRank) -> Verdict | None:
    inside = {r: m for r, m in meetings.items() if state.ranks[r].position == STAGE and m.host}
    astray = {r: m for r, m in inside.items() if m.port != m.launcher_port or not m.local}
    served = {
        m.port for m in meetings.values() if m.listener or (m.rank == 0 and not m.client_only)
    }
    lost = {r: m for r, m in astray.items() if m.local and m.port not in served}
    if len(state.nodes) == 1:
        lost |= {r: m for r, m in astray.items() if not m.local and m.world_size <= len(meetings)}
    if lost:
        return _nobody_serves(state, lost)
    taken = {r: m for r, m in astray.items() if m.client_only and m.listener}
    if len(taken) == len(meetings) and all(_waited(state, state.ranks[r]) for r in taken):
        first = taken[0]
        summary = f"Port {first.port}, from {first.source}, is in use by {first.listener}."
        evidence = ["The ranks connected to it, and it does not answer as a store would"]
        fixes = ["Leave the address to the launcher: `init_process_group(backend)` is enough."]
        return _verdict(state, "port-in-use", taken, summary, evidence, fixes, "likely")
    return None


def _waited(state: RunState, rank: RankState) -> bool:
    return not rank.busy or any(state.now - began > PATIENCE for _, began in rank.open_stages)


def _nobody_serves(state: RunState, lost: ArgsByRank) -> Verdict:
    first = next(iter(lost.values()))
    sought = group_by_value({rank: f"{m.host}:{m.port}" for rank, m in lost.items()})
    evidence = [f"{name_ranks(r)}: {address}, from {first.source}" for address, r in sought.items()]
    evidence = [*evidence[:4], f"The launcher's store is on port {first.launcher_port} here"]
    if first.client_only:
        evidence.append("As under torchrun, no rank serves one, so these would wait and time out")
    if first.source == "init_method":
        fixes = ["Drop `init_method`, so that the launcher's address is used."]
    else:
        fixes = [
            "Leave MASTER_ADDR and MASTER_PORT to the launcher, or use `os.environ.setdefault`."
        ]
    if first.local and len(sought) == 1 and len(lost) == len(state.ranks):
        fixes.append(f"Or launch with `torchrun --master-port {first.port}`.")
    address = f"{first.host}:{first.port}"
    summary = f"{name_ranks(lost)} looked for peers at {address}, where there is none."
    sure: Confidence = "proven" if first.local else "likely"
    return _verdict(state, "rendezvous-failed", lost, summary, evidence, fixes, sure)


def _wrong_numbers(state: RunState, meetings: ArgsByRank) -> Verdict | None:
    """Outsiders may join a store of the script's own, but not the launcher's."""
    size = len(meetings)
    if all(meeting.world_size == 1 for meeting in meetings.values()):
        return None  # each starts alone, and goes on
    claims = Counter(meeting.rank for meeting in meetings.values())
    sizes = {meeting.world_size for meeting in meetings.values()}
    one_place = len({(meeting.host, meeting.port) for meeting in meetings.values()}) == 1
    closed = all(m.host is None or m.port == m.launcher_port for m in meetings.values())
    complete = sizes == {size} and set(claims) == set(range(size))
    if complete or not one_place or not (closed or len(claims) < size):
        return None
    certain = closed and meetings[0].host is not None  # a file or a store may be one of several
    inside = any(rank.position == STAGE for rank in state.ranks)
    if not certain and not (inside and all(_waited(state, rank) for rank in state.ranks)):
        return None
    wrong = {r: m for r, m in meetings.items() if (m.rank, m.world_size) != (r, size)}
    said = group_by_value(
        {r: f"rank={m.rank}, world_size={m.world_size}" for r, m in wrong.items()}
    )
    summary = f"{name_ranks(wrong)} gave init_process_group the wrong rank or world size."
    evidence = [f"{name_ranks(ranks)}: {claim}" for claim, ranks in said.items()][:4]
    evidence.append(f"The launch has {size} ranks")
    fixes = ["Leave out `rank=` and `world_size=`, and leave RANK and WORLD_SIZE as they are."]
    return _verdict(state, "rendezvous-failed", wrong, summary, evidence, fixes, "proven")


def _verdict(
    state: RunState,
    cause: str,
    culprits: ArgsByRank,
    summary: str,
    evidence: list[str],
    fixes: list[str],
    confidence: Confidence,
) -> Verdict:
    return finding(
        state,
        "failed" if state.failed_ranks else "hung",
        cause,
        list(culprits),
        summary,
        evidence=evidence,
        fixes=fixes,
        confidence=confidence,
        where=next(iter(culprits.values())).where,
        stage=STAGE,
    )
