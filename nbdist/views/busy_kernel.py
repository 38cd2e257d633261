"""Lets a page reach its widgets while a cell runs.

A reloaded page asks the kernel for the state of all widgets. That request would wait behind a
`%dist_continue`, for hours. ipykernel 7 receives it on a thread, so it is answered there. With
an older ipykernel, the widgets return when the cell ends.

The page gives that request 4 s, and may spend 3 s of them waiting for the busy kernel's info. It
then asks for the list of widgets and for the state of each, so those requests are answered too.
"""

from collections.abc import Callable
from contextvars import copy_context
from functools import cache
from typing import Any

from IPython.core.getipython import get_ipython

from nbdist.common.log import log_bug

_WIDGETS = "jupyter.widget"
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
            if copy_context().run(_answer, kernel, frames, is_ours):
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
    if kind not in ("comm_info_request", "comm_open", "comm_msg"):
        return False
    if not _needs_early_answer(comms, kind, session.unpack(message["content"]), is_ours):
        return False
    request = session.deserialize(parts, copy=False)
    if kind == "comm_info_request":
        _list_widgets(kernel, sender, request)
    else:
        # The page matches an answer by its parent. `set_parent` would take the cell's output too.
        kernel._shell_parent.set(request)
        getattr(comms, kind)(kernel.shell_stream, sender, request)
    return True


def _needs_early_answer(
    comms: Any, kind: str, content: dict[str, Any], is_ours: Callable[[str], bool]
) -> bool:
    if kind == "comm_info_request":
        return content.get("target_name") == _WIDGETS
    comm, method = comms.comms.get(content["comm_id"]), content.get("data", {}).get("method")
    target = comm.target_name if comm else content.get("target_name")
    if target == _STATE_REQUESTS or (target, method) == (_WIDGETS, "request_state"):
        return True
    # Only clicks: a page sends no more changes of traits until the kernel has reported idle.
    return is_ours(content["comm_id"]) and method == "custom"


def _list_widgets(kernel: Any, sender: list[bytes], request: dict[str, Any]) -> None:
    comms = list(kernel.comm_manager.comms.values())
    widgets = {c.comm_id: {"target_name": _WIDGETS} for c in comms if c.target_name == _WIDGETS}
    reply = {"status": "ok", "comms": widgets}
    kernel.session.send(kernel.shell_stream, "comm_info_reply", reply, request, sender)
    kernel._publish_status("idle", "shell", request)  # the page waits for this too
