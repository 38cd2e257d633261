"""What a session needs of whatever starts its nodes."""

from collections.abc import Sequence

from nbdist.protocol.run_events import NodeEnded


class Engine:
    """By itself it starts nothing and knows nothing."""

    @property
    def killed(self) -> bool:
        """Whether a node that is our own child ended with no chance to end its ranks."""
        return False

    @property
    def node_pid(self) -> int | None:
        """That of a node which is our own child, while it lives."""
        return None

    def instructions(self, awaited: Sequence[int]) -> list[str]:
        """What the user has to run for these nodes to come."""
        return []

    def queue(self) -> str | None:
        """Why the nodes have not been started yet."""
        return None

    def failure(self) -> NodeEnded | None:
        """Why the nodes are gone for good, if they are."""
        return None

    def stop(self) -> None:
        """End what the engine itself started, and nothing else."""
