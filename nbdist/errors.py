"""The errors that nbdist raises at its users."""


class NbdistError(Exception):
    """A wrong call or unreadable input. The message names the cause and the way out."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback through nbdist's own code."""
        return [f"{type(self).__name__}: {self}"]


class Interrupted(KeyboardInterrupt):
    """The kernel's interrupt, once it has been dealt with. It keeps Run All from going on."""

    def _render_traceback_(self) -> list[str]:
        return [f"KeyboardInterrupt: {self}"]


class RankError(NbdistError):
    """Code failed or hung on the ranks. The message holds their tracebacks, or the verdict."""
