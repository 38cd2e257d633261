"""For a process that keeps a run outside a notebook, and that a scheduler may end."""

import signal
from typing import NoReturn


class Signalled(BaseException):
    """Unlike an interrupt, it does not pause the ranks first."""

    def __init__(self, number: int) -> None:
        self.number = number


def raise_on_signals() -> None:
    signal.signal(signal.SIGTERM, _on_signal)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        signal.signal(signal.SIGHUP, _on_signal)


def ignore_signals() -> None:
    """A scheduler may send several, and the ranks' grace has begun."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)


def _on_signal(number: int, _: object) -> NoReturn:
    ignore_signals()
    raise Signalled(number)
