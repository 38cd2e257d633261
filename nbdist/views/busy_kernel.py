"""Lets a page reach its widgets while a cell runs.

A reloaded page asks the kernel for the state of all widgets. That request would wait behind a
`%dist_continue`, for hours. ipykernel 7 receives it on a thread, so it is answered there. With
an older ipykernel, the widgets return when the cell ends.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from IPython.core.getipython import get_ipython

from nbdist.common.log import log_bug

_STATE_REQUESTS = "jupyter.widget.control"


@cache
def answer_while_busy(is_ours: Callable[[str], bool]) -> None:
    """`is_ours` says whether a comm belongs to a widget that any thread may give a message."""
    kernel: Any = getattr(get_ipython(), "kernel", None)
    thread = getattr(kernel, "shell_channel_thread", None)
    usual = getattr(kernel, "shell_channel_thread_main", None)
    if thread is None or usual is None:
        return

    def receive(frames: list[Any]) -> Any:
        try:
            if _answer(kernel, frames, is_ours):
                return None
        except Exception as error:  # the message may be the user's next cell
            log_bug("A widget's message could not be answered early", error)
        return usual(frames)

    thread.io_loop.add_callback(kernel.shell_stream.on_recv, receive, copy=False)


def _answer(kernel: Any, frames: list[Any], is_ours: Callable[[str], bool]) -> bool:
    session, comms = kernel.session, kernel.comm_manager
    sender, parts = session.feed_identities(frames, copy=False)
    message = session.deserialize(parts, content=False, copy=False)  # this checks the signature
    kind = message["msg_type"]
    if kind not in ("comm_open", "comm_msg"):
        return False
    content = session.unpack(message["content"])
    comm = comms.comms.get(content["comm_id"])
    target = comm.target_name if comm else content.get("target_name")
    # A page sends no more changes of traits until the kernel has reported idle after the last.
    is_click = is_ours(content["comm_id"]) and content["data"].get("method") == "custom"
    if target != _STATE_REQUESTS and not is_click:
        return False
    getattr(comms, kind)(kernel.shell_stream, sender, session.deserialize(parts, copy=False))
    return True
