"""How a feature plugs into a rank."""

from nbdist.rank.core.hooks import Hooks
from nbdist.rank.core.runtime import Runtime


class Observer(Hooks):
    """A feature: some of `Hooks`, with the whole runtime at hand."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
