"""Rewrites a verdict on collectives that do not match in terms of the user's own code."""

from collections.abc import Sequence

from msgspec.structs import replace

from nbdist.common.wording import at, name_ranks, ranks_that, sentence
from nbdist.diagnose.live.decisions import POSSIBLE, TRAINING, Decision, route_of
from nbdist.diagnose.live.findings import location_of, quoted
from nbdist.diagnose.live.partings import Calls, Parting, find_parting
from nbdist.diagnose.live.zero import Branch, different_modules, same_modules_fix
from nbdist.protocol.records import Collective
from nbdist.protocol.routes import ROOT
from nbdist.protocol.verdict import Verdict
from nbdist.protocol.zero import ALL_RANK_CALLS, GATHER, ZERO
from nbdist.state import RunState

SHARDING = ("FSDP", ZERO, *ALL_RANK_CALLS, "deepspeed", "torch")  # "torch": DTensor's calls

NOT_SEEN = "nbdist did not see why the ranks' calls differ, so the fixes are only the usual ones"
JOIN = "If the ranks' inputs must be uneven under DDP, loop inside `with model.join():`."

_FORWARD = ("_call_impl", "__call__", "forward")
_LOGGING = ("log", "log_dict")  # Lightning's, which may communicate
_JUMPS = {
    "loop": ("leaves the loop", "leave the loop"),
    "break": ("leaves the loop", "leave the loop"),
    "continue": ("skips the rest of an iteration", "skip the rest of an iteration"),
    "return": ("returns early", "return early"),
    "exit": ("exits", "exit"),
    "generate": ("ends its generation first", "end their generation first"),
    "callback": ("tells its trainer to stop or save", "tell their trainer to stop or save"),
}


def in_users_terms(state: RunState, verdict: Verdict, blocked: Calls) -> Verdict:
    """`verdict` speaks of the `blocked` calls. This adds where the ranks' paths parted, and why."""
    parting = find_parting(state, blocked)
    if parting is None:
        return verdict
    decision = next(iter(parting.decisions), None)
    if _modules_tell_more(state, decision) and (branch := different_modules(state, parting.calls)):
        return _with_branch(verdict, branch, parting)
    if decision is not None:
        return _with_decision(state, verdict, parting, decision, blocked)
    if not _any_from(parting.calls, (*TRAINING, *SHARDING)):
        return verdict
    evidence = [*verdict.evidence, *_whereabouts(state, parting), NOT_SEEN]
    return replace(verdict, confidence="likely", evidence=evidence)


def _any_from(calls: Calls, origins: Sequence[str]) -> bool:
    return any(call is not None and call.origin in origins for call in calls.values())


def _modules_tell_more(state: RunState, decision: Decision | None) -> bool:
    """ZeRO gathers ahead and reduces in buckets, so its calls are made away from the branch."""
    if decision is None:
        return True
    weak = decision.weight < POSSIBLE or _is_in_model(state, decision)
    return decision.call.origin == ZERO and weak


def _is_in_model(state: RunState, decision: Decision) -> bool:
    """Whether it is a branch inside a module's forward."""
    places = route_of(state, decision.call)[: decision.depth + 1]
    branches = decision.guard.kind in ("if", "else", "continue", "return")
    return branches and any(place.where.function == "forward" for place in places)


def _with_branch(verdict: Verdict, branch: Branch, parting: Parting) -> Verdict:
    call = parting.calls[branch.ranks[0]]
    where = branch.where or (call.where if call else None)
    return replace(
        verdict,
        ranks=branch.ranks,
        summary=sentence(branch.summary),
        fixes=branch.fixes,
        location=location_of(where) or verdict.location,
    )


def _with_decision(
    state: RunState, verdict: Verdict, parting: Parting, decision: Decision, blocked: Calls
) -> Verdict:
    rivals = [d for d in parting.decisions[1:] if _is_rival(d, decision)]
    doubts = [f"They may instead have parted at {quoted(d.guard.where)}" for d in rivals[:2]]
    said = _summary(state, parting, decision)
    verdict = replace(
        verdict,
        confidence="likely" if rivals else verdict.confidence,
        fixes=_fixes(state, decision),
    )
    at_once = parting.calls is blocked
    if at_once and _is_plain(state, parting, decision):
        return replace(verdict, evidence=[*verdict.evidence, said, *doubts])
    earlier = []
    if not at_once:
        earlier = ["Their next collectives paired up by chance, and then these could not"]
    if None in blocked.values():  # the evidence does not say how that rank left
        earlier.append(verdict.summary.removesuffix("."))
    return replace(
        verdict,
        ranks=parting_culprits(state, parting, decision),
        summary=f"{said}.",
        evidence=[*_whereabouts(state, parting), *doubts, *earlier, *verdict.evidence],
        location=location_of(decision.guard.where),
        stage=decision.call.position,
    )


def _is_rival(other: Decision, decision: Decision) -> bool:
    if decision.is_certain:
        return other.weight >= decision.weight
    return other.weight >= min(POSSIBLE, decision.weight) and other.weight > decision.weight - 1


def _is_plain(state: RunState, parting: Parting, decision: Decision) -> bool:
    """The calls that block say it all: no wrapper, helper or jump hides the decision."""
    if _any_from(parting.calls, SHARDING) or _callee(state, decision.call) in _LOGGING:
        return False
    if decision.guard.kind in ("if", "else"):
        return decision.depth == len(route_of(state, decision.call)) - 1
    return decision.guard.kind in ("loop", "exit")


def parting_culprits(state: RunState, parting: Parting, decision: Decision) -> list[int]:
    """The minority; on a tie, the ranks that did not do the usual thing."""
    inside, outside = parting.inside, parting.outside
    if len(inside) != len(outside):
        return min(inside, outside, key=len)
    if decision.guard.kind not in ("if", "else", "return"):
        return outside
    call = decision.call
    if call.origin in SHARDING and _callee(state, call) not in (*_FORWARD, "backward"):
        return inside  # such as a save, which is no rank's duty
    if decision.usual or (decision.usual is None and _is_in_model(state, decision)):
        return outside
    return inside


def _summary(state: RunState, parting: Parting, decision: Decision) -> str:
    guard, call = decision.guard, decision.call
    going_on = f"{ranks_that(parting.inside, 'goes', 'go')} on to {activity(state, call)}"
    if guard.kind in _JUMPS:
        what = f"{ranks_that(parting.outside, *_JUMPS[guard.kind])}, while {going_on}"
    else:
        what = f"only {going_on}"
    if decision.ran_out:
        what = f"the DataLoader of {name_ranks(parting.outside)} has run out, while {going_on}"
    if call.origin in ("FSDP", ZERO):
        what += f", in which {call.origin}'s {call.op} needs every rank"
    return f"The ranks' paths part at {quoted(guard.where)}: {what}"


def _whereabouts(state: RunState, parting: Parting) -> list[str]:
    call = parting.calls[parting.outside[0]] if parting.outside else None
    if call is None:
        return []
    alike = [rank for rank in parting.outside if (parting.calls[rank] or call).route == call.route]
    return [sentence(f"{ranks_that(alike, 'goes', 'go')} on to {activity(state, call)} instead")]


def _callee(state: RunState, call: Collective) -> str:
    """The library's function that the script called, and that communicates."""
    route = route_of(state, call)
    if any(place.callee == "generate" for place in route):
        return "generate"
    if not route or route[-1].callee in ("__enter__", "__exit__"):
        return call.origin
    return route[-1].callee


def _module(call: Collective) -> str:
    if call.subject in ("", ROOT) or call.subject.startswith("bucket "):
        return ROOT
    if call.subject.isdigit():  # its place in a Sequential
        return f"layer {call.subject}"
    return f"`{call.subject}`"


def activity(state: RunState, call: Collective) -> str:
    callee = _callee(state, call)
    if not call.origin or not callee:
        return f"the {call.op}{at(call.where)}"
    if callee in _FORWARD:
        model = next(place.where for place in route_of(state, call) if place.callee in _FORWARD)
        if model == call.where:
            return f"the forward of {_module(call)} at {model}"
        return f"the forward of {_module(call)}{at(call.where)} (called from {model})"
    return f"`{callee}()`{at(call.where)}"


# Fixes


def _fixes(state: RunState, decision: Decision) -> list[str]:
    guard, call = decision.guard, decision.call
    if _is_in_model(state, decision) and call.origin in SHARDING:
        return [same_modules_fix(_module(call), guard.where)]
    if guard.kind == "generate":
        return [
            f"Pass `synced_gpus=True` to `generate`{at(guard.where)}, so that a rank whose "
            "sequences have ended keeps running forward passes until all ranks are done."
        ]
    if guard.kind == "loop" and not guard.where.code.startswith("while"):
        return _loop_fixes(decision)
    if guard.kind in ("if", "else", "return") and guard.basis == "rank":
        return [_all_ranks_fix(state, decision)]
    if guard.kind in ("loop", "break") and not decision.trains:
        return [
            "Keep every rank in the loop until all are done: all_reduce the stop flag with MIN for "
            f"{guard.where}, and let a rank that has finished go on with forward passes whose "
            "output it drops. In generation, that is what `synced_gpus=True` does."
        ]
    share = f"before {guard.where}, all_reduce the value that it tests, or broadcast the decision"
    if guard.kind in ("if", "else", "return"):
        fix = f"Have all ranks or none go on to {activity(state, call)}: {share}."
        if call.origin in SHARDING:
            return [f"{_needs_every_rank(state, call)}. {fix}"]
        return [fix]
    if guard.kind == "continue":
        return [f"Skip a batch on all ranks or on none: before {guard.where}, all_reduce a flag."]
    return [f"Stop early on all ranks together, never on one: {share} from rank 0."]


def _loop_fixes(decision: Decision) -> list[str]:
    where, call = decision.guard.where, decision.call
    if not decision.trains and call.origin in SHARDING:
        return [
            f"Run the same number of forward passes on every rank in the loop{at(where)}: pad the "
            "shorter ranks' data, as a DistributedSampler does, or all_reduce the count with MAX "
            "and fill up with dummy inputs."
        ]
    fix = (
        f"Give every rank the same number of steps in the loop{at(where)}: shard the data evenly, "
        "as a DistributedSampler does, or all_reduce the count with MIN and stop there."
    )
    if call.origin in ("DDP", "backward"):
        return [fix, JOIN]
    return [fix]


def _all_ranks_fix(state: RunState, decision: Decision) -> str:
    guard, call = decision.guard, decision.call
    route = route_of(state, call)
    line = route[decision.depth].where
    move = f"move the call at {line} out of its `if` on the rank at {guard.where}"
    if guard.kind == "return":
        move = f"make the call at {line} before the return on the rank at {guard.where}"
    elif guard.where.code.startswith("@"):
        move = f"remove the decorator at {guard.where}"
    if call.origin in ("DDP", "backward"):
        return (
            f"Only some ranks run the wrapped model at {call.where}, and DDP communicates there. "
            f"Call `model.module` under `torch.no_grad()`, or {move}."
        )
    if call.origin not in SHARDING:
        return f"{sentence(move)}: every member of the group must reach {activity(state, call)}."
    return (
        f"{_needs_every_rank(state, call)}: {move}, and test the rank only around what prints or "
        "writes, such as torch.save."
    )


def _needs_every_rank(state: RunState, call: Collective) -> str:
    callee = _callee(state, call)
    if callee in (GATHER, "summon_full_params"):
        needed = f"enter `{callee}`"
    elif callee in _FORWARD:
        needed = "run the model"
    else:
        needed = f"call `{callee}`"
    return f"Every rank must {needed}, since each holds a part of the weights"
