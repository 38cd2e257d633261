"""pdb on one rank, with its prompt here."""

from typing import Any

from nbdist.cluster.core import ClusterCore
from nbdist.cluster.planning import check_ours
from nbdist.errors import Interrupted, NbdistError, RankError
from nbdist.protocol.breakpoints import breakpoints_text


def converse_with_pdb(cluster: ClusterCore, rank: int) -> None:
    check_ours(cluster.spec, "open pdb in")
    line: str | None = None
    while True:
        request = cluster.request("pdb", {"line": line}, [rank])
        if problem := cluster.problem_with(request):
            raise RankError(problem)
        reply = request.replies[rank]
        text, outcome = reply.value
        if outcome in ("break", "clear"):
            text = _change_breakpoints(cluster, outcome, text)
        print(*reply.output.lines(), text, sep="\n", end="", flush=True)
        if outcome == "leave":
            return
        if outcome == "move":
            cluster.wait_for(lambda s: not s.ranks[rank].busy or rank in s.waiting)
            line = None
            continue
        try:
            line = input(f"(Pdb rank {rank}) ")
        except EOFError:
            return
        except KeyboardInterrupt:
            raise Interrupted(f"pdb was closed, and rank {rank} stays where it is.") from None


def _change_breakpoints(cluster: ClusterCore, command: str, argument: str) -> str:
    """pdb's own would be forgotten as soon as the ranks are moved."""
    try:
        if command == "clear":
            numbers: list[Any] = [
                int(word) if word.isdecimal() else word for word in argument.split()
            ]
            for number in numbers or [None]:
                cluster.clear_breaks(number)
        elif argument:
            where, _, condition = argument.partition(",")
            cluster.break_at(where, condition or None)
    except NbdistError as error:
        return f"*** {error}\n"
    return breakpoints_text(cluster.state.breakpoints) + "\n"
