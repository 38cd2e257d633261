"""pdb on one rank, with its prompt here."""

from nbdist.cluster.core import ClusterCore
from nbdist.cluster.planning import check_ours
from nbdist.errors import Interrupted, RankError


def converse_with_pdb(cluster: ClusterCore, rank: int) -> None:
    check_ours(cluster.spec, "open pdb in")
    line: str | None = None
    while True:
        request = cluster.request("pdb", {"line": line}, [rank])
        if problem := cluster.problem_with(request):
            raise RankError(problem)
        reply = request.replies[rank]
        text, outcome = reply.value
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
