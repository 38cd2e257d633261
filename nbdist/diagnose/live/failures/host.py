"""Ports, disks and shared memory."""

from nbdist.common.units import size
from nbdist.diagnose.live.failures.case import Case, Explanation
from nbdist.protocol.evidence import FreeSpace, PortHolder, RendezvousArgs

NEARLY_FULL = 0.05


def port_in_use(case: Case) -> Explanation | None:
    note = case.note(PortHolder)
    if note is None or not case.reads_as("port-in-use"):
        return None
    ours = [rank.rank for rank in case.state.ranks if note.pid and rank.pid == note.pid]
    evidence = []
    if ours:
        evidence = [f"rank {ours[0]} of this run listens on it"]
    elif note.holder:
        evidence = [f"{note.holder} listens on it"]
    fix = "Choose a free port, or stop that process if it is left over from an earlier run."
    if any(meeting.launcher_port == note.port for meeting in case.rank.noted(RendezvousArgs)):
        evidence = ["The launcher's own store listens on it"]
        fix = "Let the ranks join that store, with TORCHELASTIC_USE_AGENT_STORE left as it is."
    elif ours and ours[0] != case.rank.rank:
        fix = "Let one rank serve the port (`is_master=rank == 0`), or give each its own."
    elif ours:
        fix = "This rank holds the port already: close the first listener, or use another port."
    what_happened = f"could not listen on port {note.port}, which is in use."
    return Explanation("port-in-use", what_happened, evidence, [fix])


def no_space(case: Case) -> Explanation | None:
    note, known = case.note(FreeSpace), case.known
    if note is None or known is None or known.cause not in ("disk-full", "shm-exhausted"):
        return None
    if note.path.startswith("/dev/shm"):
        cause = "shm-exhausted"
    else:
        cause = "disk-full"
    full = note.free <= NEARLY_FULL * note.total
    evidence = [f"{note.path} has {size(note.free)} free of {size(note.total)}"]
    if not full:
        evidence.append("So the write was larger than that, or it exceeded a quota")
    sure = "proven" if full else known.confidence
    return Explanation(cause, f"ran out of space in {note.path}.", evidence, confidence=sure)
