import io
from contextlib import nullcontext
from types import SimpleNamespace

from nbdist.protocol import events as ev
from nbdist.protocol.run_events import Abilities, RunStarted
from nbdist.state import new_state
from nbdist.views.terminal import Progress


def test_our_lines_do_not_continue_a_progress_bar():
    state = new_state(RunStarted("train.py", "", "cpu", 1, Abilities(), False))
    log, listeners = io.StringIO(), []
    cluster = SimpleNamespace(
        state=state, lock=nullcontext(), listen=id, listen_to_output=listeners.append
    )
    progress = Progress(cluster, log, log)
    listeners[0](0, ev.Output(stream="stderr", text="\r3/25\r4/25"))
    progress.say("one")
    progress.say("two")
    assert log.getvalue() == "\r3/25\r\nnbdist: one\nnbdist: two\n"
