"""How a feature plugs into a rank."""

from nbdist.rank.hooks import Hooks
from nbdist.rank.runtime import Runtime


class Observer(Hooks):
    """A feature: some of `Hooks`, with the whole runtime at hand."""

    def __init__(self, rank: Runtime) -> None:
        self.rank = rank
