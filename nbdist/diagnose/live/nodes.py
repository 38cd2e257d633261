"""Verdicts on machines: those that never came, were lost, are cut off, or differ."""

import re
from collections.abc import Iterable, Iterator

from nbdist.common.grouping import group_by_value
from nbdist.common.units import duration
from nbdist.common.wording import name_ranks, rank_list, sentence
from nbdist.diagnose.causes import is_victim_error
from nbdist.diagnose.live.failures.environment import MUST_AGREE
from nbdist.diagnose.live.findings import finding
from nbdist.diagnose.live.hangs import describe_wait
from nbdist.diagnose.live.watchdog import aborted_while_waiting
from nbdist.diagnose.shared.minority import minority
from nbdist.protocol.nodes import SCRIPT, Surveyed, Unreachable
from nbdist.protocol.run_events import NodeEnded
from nbdist.protocol.verdict import Verdict
from nbdist.state import JoinStatus, RunState

HEARD = 3.0  # seconds; a node that has been silent for longer is about to count as lost

# Each machine names its own interfaces, and may log as it likes.
_OWN_TO_A_HOST = re.compile("IFNAME|HCA|GID_INDEX|HOSTID|DEBUG|_(FILE|PATH|DIR|HOME|ROOT|VERSION)")
_MUST_AGREE = (SCRIPT, "torch", "nvidia-nccl", "NCCL_")


def name_nodes(state: RunState, nodes: Iterable[int]) -> str:
    """Write `node 1 (gpu-b)` or `nodes 0-5, 7`."""
    indices = sorted(nodes)
    hosts = [state.nodes[index].host for index in indices if index in state.nodes]
    named = ""
    if 0 < len(hosts) <= 3:
        named = f" ({', '.join(hosts)})"
    if len(indices) == 1:
        return f"node {rank_list(indices)}{named}"
    return f"nodes {rank_list(indices)}{named}"


def _ranks_on(state: RunState, nodes: Iterable[int]) -> list[int]:
    chosen = set(nodes)
    return [rank.rank for rank in state.ranks if rank.node in chosen and rank.phase != "absent"]


def only_victim_errors(state: RunState) -> bool:
    """Whether no rank has failed for a reason of its own."""
    victims = aborted_while_waiting(state)
    failures = (state.ranks[rank].failure for rank in state.failed_ranks if rank not in victims)
    return all(
        failure is not None and is_victim_error(failure.error.message) for failure in failures
    )


def raised_by_itself(state: RunState) -> bool:
    """A time limit that ends a failed run while the user reads it is not why the run failed."""
    failures = (state.ranks[rank].failure for rank in state.failed_ranks)
    return any(
        failure
        and failure.error.type != "SystemExit"
        and not is_victim_error(failure.error.message)
        for failure in failures
    )


def node_verdict(state: RunState) -> Verdict | None:
    """What has happened to whole machines. The ranks' own troubles then follow from it."""
    join_status = state.join_status
    if join_status is None or all(rank.phase == "finished" for rank in state.ranks):
        return None
    if join_status.ending:
        return _ended(state, join_status, join_status.ending)
    return _lost(state) or _never_came(state, join_status) or _cut_off(state)


def _ended(state: RunState, join_status: JoinStatus, ending: NodeEnded) -> Verdict:
    summary = ending.detail
    if ending.kind == "time limit":
        fixes = ['Ask for more time, as in --srun "--time 2:00:00", and launch again.']
        return finding(state, "failed", "external-signal", [], summary, fixes=fixes)
    if join_status.awaited and ending.kind != "cancelled":
        ranks, evidence = _ranks_on(state, join_status.awaited), _roll(state, join_status)
        fixes = [
            "Fix the srun error above. Every machine needs the notebook's Python and its key file "
            "at the same paths."
        ]
        return finding(
            state, "failed", "rendezvous-failed", ranks, summary, evidence=evidence, fixes=fixes
        )
    return finding(state, "failed", "external-signal", [], summary)


def _lost(state: RunState) -> Verdict | None:
    """A machine whose processes had all ended is missed by nobody."""
    ranks = [r.rank for r in state.ranks if r.node in state.lost_nodes and r.phase == "dead"]
    if not ranks:
        return None
    nodes = {
        node: state.lost_nodes[node].detail for node in {state.ranks[rank].node for rank in ranks}
    }
    reasons = group_by_value(nodes)
    why = ""
    if len(reasons) == 1:
        why = f": {next(iter(reasons))}"
    evidence = []
    if not why:
        evidence = [f"{name_nodes(state, lost)}: {reason}" for reason, lost in reasons.items()]
    evidence += [describe_wait(state, wait) for wait in state.waits[:4]]
    verb = "is" if len(nodes) == 1 else "are"
    return finding(
        state,
        "failed",
        "external-signal",
        ranks,
        f"{name_nodes(state, nodes)}, with {name_ranks(ranks)}, {verb} lost{why}.",
        evidence=evidence,
        fixes=[
            "Check that machine and its network, and read what its node printed last. "
            "A node that only lost its connection joins again when the network is back."
        ],
    )


def _never_came(state: RunState, join_status: JoinStatus) -> Verdict | None:
    if (
        not join_status.awaited
        or join_status.since is None
        or state.now - join_status.since < join_status.timeout
    ):
        return None
    return finding(
        state,
        "hung",
        "rendezvous-failed",
        _ranks_on(state, join_status.awaited),
        f"{name_nodes(state, join_status.awaited)} did not join within "
        f"{duration(join_status.timeout)}.",
        evidence=_roll(state, join_status),
        fixes=[
            *(f"Run there: `{line}`" for line in join_status.lines[:1]),
            f"Check that the machine can reach {join_status.address}, and has the notebook's key.",
        ],
    )


def _roll(state: RunState, join_status: JoinStatus) -> list[str]:
    if state.nodes:
        joined = f"Joined: {name_nodes(state, state.nodes)}"
    else:
        joined = "No node has joined"
    return [joined, f"The notebook listens at {join_status.address}"]


def _cut_off(state: RunState) -> Verdict | None:
    """Nodes that the notebook hears, but that do not hear each other."""
    unheard = {
        index: note.addresses
        for index, node in state.nodes.items()
        for note in node.notes
        if isinstance(note, Unreachable)
    }
    if not any(unheard.values()):
        return None
    owners: dict[str, list[int]] = {}
    for index, survey in _surveys(state).items():
        for address in survey.addresses:
            owners.setdefault(address, []).append(index)
    links = [
        (index, owners[address][0], address)
        for index, addresses in unheard.items()
        for address in addresses
        if len(owners.get(address, ())) == 1
        and all(state.now - state.nodes[n].sampled_at < HEARD for n in (index, *owners[address]))
    ]
    if not links:
        return None
    involved = [node for link in links for node in link[:2]]
    most = max(map(involved.count, involved))
    nodes = {node for node in involved if involved.count(node) == most}
    if len(nodes) > 1:
        whom = "each other"
    else:
        whom = "the other nodes"
    return finding(
        state,
        "hung",
        "nccl-transport",
        _ranks_on(state, nodes),
        f"{name_nodes(state, nodes)} cannot reach {whom}, although all of them reach the notebook.",
        evidence=[
            sentence(f"{name_nodes(state, [a])} gets no acknowledgement from {address} (node {b})")
            for a, b, address in links[:8]
        ],
        fixes=["Check the link, the routes and the firewall between these machines."],
        confidence="likely",
    )


def _surveys(state: RunState) -> dict[int, Surveyed]:
    return {
        index: note
        for index, node in state.nodes.items()
        for note in node.notes
        if isinstance(note, Surveyed)
    }


def _differences(state: RunState) -> Iterator[tuple[str, dict[str, list[int]]]]:
    facts = {index: survey.facts for index, survey in _surveys(state).items()}
    first = next(iter(facts.values()), None)
    if any(own != first for own in facts.values()):
        for name in sorted({name for own in facts.values() for name in own}):
            absent = "not set" if name.isupper() else "absent"
            values = group_by_value({index: own.get(name, absent) for index, own in facts.items()})
            if len(values) > 1 and values.keys() != {absent, MUST_AGREE.get(name)}:
                yield name, values


def _must_agree(name: str) -> bool:
    return name.startswith(_MUST_AGREE) and not _OWN_TO_A_HOST.search(name)


def _describe(state: RunState, name: str, values: dict[str, list[int]]) -> str:
    sides = [f"{value} on {name_nodes(state, nodes)}" for value, nodes in values.items()]
    return f"{name} is {', and '.join(sides[:4])}" + ", among others" * (len(sides) > 4)


def harmless_differences(state: RunState) -> list[str]:
    """Worth knowing, but common among machines that train well together."""
    return [
        f"The machines differ: {_describe(state, name, values)}."
        for name, values in _differences(state)
        if not _must_agree(name)
    ]


def difference_verdict(state: RunState) -> Verdict | None:
    differences = dict(_differences(state))
    grave = [name for name in differences if _must_agree(name)]
    if not grave:
        return None
    odd: set[int] = set()
    for name in grave:
        values = {node: value for value, nodes in differences[name].items() for node in nodes}
        odd.update(minority(values, tie_break=lambda node: (-node,)) or ())
    fixes = []
    if grave == [SCRIPT]:
        fixes = ["Copy the same script to every machine."]
    return finding(
        state,
        "suspect",
        "env-mismatch",
        _ranks_on(state, odd),
        f"The machines differ in {', '.join(grave)}.",
        evidence=[_describe(state, name, values) for name, values in differences.items()],
        fixes=fixes,
        stage="startup",
    )
