"""Variables and library versions that differ between ranks."""

import msgspec

from nbdist.common.grouping import group_by_value
from nbdist.common.wording import name_ranks
from nbdist.diagnose.live.findings import finding
from nbdist.diagnose.shared.minority import minority
from nbdist.protocol.evidence import RankSettings
from nbdist.protocol.verdict import Outcome, Verdict
from nbdist.state import RunState

# Peers that differ in one of these cannot talk. Each has the value that leaving it unset means.
MUST_AGREE = {
    "nccl version": None,
    "NCCL_ALGO": None,
    "NCCL_BUFFSIZE": "4194304",
    "NCCL_CUMEM_ENABLE": "1",
    "NCCL_IB_DISABLE": "0",
    "NCCL_MAX_NCHANNELS": None,
    "NCCL_MIN_NCHANNELS": None,
    "NCCL_NET": None,
    "NCCL_P2P_DISABLE": "0",
    "NCCL_PROTO": None,
    "NCCL_SHM_DISABLE": "0",
}
_DEBUG = "TORCH_DISTRIBUTED_DEBUG"  # DETAIL adds collectives of its own
_IN_TRANSPORT = ("env-mismatch", "nccl-transport", "insufficient-evidence")
_MAX_SHOWN = 4

Sides = dict[str | None, list[int]]  # the ranks that have each value


def _differences(state: RunState, *, latest: bool) -> dict[str, Sides]:
    """While ranks run, their latest notes are from different moments; those at init are not."""
    values = {}
    for rank in state.ranks:
        if notes := [note for note in rank.noted(RankSettings) if latest or note.at_init]:
            values[rank.rank] = notes[-1 if latest else 0].values
    if len({tuple(own.items()) for own in values.values()}) < 2:
        return {}
    found = {}
    for name in sorted({name for own in values.values() for name in own}):
        # A library that a rank has not imported has no version to differ in.
        known = {r: own.get(name) for r, own in values.items() if name in own or " " not in name}
        if len(sides := group_by_value(known)) > 1:
            found[name] = sides
    return found


def _is_harmful(name: str, sides: Sides) -> bool:
    if name == _DEBUG:
        return "DETAIL" in sides
    return name in MUST_AGREE and len({value or MUST_AGREE[name] for value in sides}) > 1


def _describe(name: str, sides: Sides) -> str:
    each = []
    for value, ranks in sides.items():
        shown = "unset" if value is None else repr(value)
        each.append(f"{shown} on {name_ranks(ranks)}")
    return f"{name} is {', '.join(each[:_MAX_SHOWN])}"


def harmful_difference(state: RunState, outcome: Outcome = "suspect") -> Verdict | None:
    latest = outcome != "suspect" or not any(rank.busy for rank in state.ranks)
    differences = _differences(state, latest=latest)
    name = next((name for name, sides in differences.items() if _is_harmful(name, sides)), None)
    if name is None:
        return None
    sides = differences[name]
    values = {rank: value for value, ranks in sides.items() for rank in ranks}
    culprits = minority(values, tie_break=lambda rank: (values[rank] in (None, "OFF"), -rank)) or []
    usual = next(value for rank, value in values.items() if rank not in culprits)
    notes = state.ranks[culprits[0]].noted(RankSettings)
    odd = next(note for note in notes if note.values.get(name) != usual)
    evidence = [_describe(name, sides)]
    if "nccl" in name.lower() and "nccl" not in state.backend:
        evidence.append(f"This run uses {state.backend}; the difference matters once it uses NCCL")
    fix = f"Give every rank the same {name}"
    if state.abilities.owns_ranks:
        how = "with `--env`"
    else:
        how = "with Ray, in `runtime_env`"
    if " " not in name:  # a variable, and not a library's version
        fix += f": set it at launch ({how}), not in the script"
    where = None
    stage = None
    if outcome == "suspect":
        where = odd.where
        if odd.at_init:
            stage = "init_process_group"
    return finding(
        state,
        outcome,
        "env-mismatch",
        culprits,
        f"{name_ranks(culprits)} ran with another {name}, on which all ranks must agree.",
        evidence=evidence,
        fixes=[f"{fix}."],
        confidence="likely",
        where=where,
        stage=stage,
    )


def one_sided_debugging(state: RunState) -> Verdict | None:
    """With DETAIL, init_process_group makes a second group, which the other ranks never join."""
    joining = [rank.rank for rank in state.ranks if rank.position == "init_process_group"]
    levels = {}
    if joining:
        levels = _differences(state, latest=False).get(_DEBUG, {})
    if not set(levels.get("DETAIL", ())).intersection(joining):
        return None
    noted = all(rank.noted(RankSettings) for rank in state.ranks)
    if not noted:
        return None
    return harmful_difference(state, "failed" if state.failed_ranks else "hung")


def with_differences(state: RunState, verdict: Verdict) -> Verdict:
    """Beside a failure or a hang any difference is evidence, and a harmful one may be its cause."""
    if verdict.outcome == "suspect" or not (differences := _differences(state, latest=True)):
        return verdict
    if verdict.cause in _IN_TRANSPORT and (found := harmful_difference(state, verdict.outcome)):
        symptom = [] if found == verdict else [verdict.summary]
        return msgspec.structs.replace(found, evidence=[*found.evidence, *symptom])
    lines = [f"The ranks differ: {_describe(*entry)}" for entry in differences.items()]
    return msgspec.structs.replace(verdict, evidence=[*verdict.evidence, *lines[:_MAX_SHOWN]])
