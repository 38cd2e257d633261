"""What a rank asks of CUDA and NCCL, with stand-ins for them."""

import socket
import threading
from os import fstat
from types import SimpleNamespace
from unittest.mock import Mock

from nbdist.protocol.records import Group
from nbdist.rank.core.groups import Membership
from nbdist.rank.core.pausing import PauseController
from nbdist.rank.introspect.device import Device
from nbdist.rank.introspect.paused_frame import PausedFrame
from nbdist.rank.stepping.recovery import Recovery


class NcclGroup:
    """As in torch 2.6, only its backend can be aborted."""

    _device_types = ("cuda",)

    def __init__(self, abort):
        self._backend = SimpleNamespace(name=lambda: "nccl", abort=abort)

    def _get_backend(self, _):
        return self._backend


def test_nccl_groups_are_aborted_together_and_keep_their_sockets():
    together, aborted = threading.Barrier(2, timeout=5), []
    ours, theirs = socket.socketpair()
    with ours, theirs:
        sockets = {ours.fileno(): fstat(ours.fileno()).st_ino}
        member = Membership(Group("0", "0", (0, 1), "nccl", 600), sockets)
        live = [(member, NcclGroup(lambda: aborted.append(together.wait()))) for _ in range(2)]
        Recovery(Mock(groups=Mock(live=lambda: live), device=Device())).sever()
        assert sorted(aborted) == [0, 1]
        assert ours.send(b".") == 1


def test_a_broken_off_script_does_not_stop_on_autograds_thread():
    pauses = PauseController(Mock(), SimpleNamespace(in_backward=True))
    pauses.stop, pauses._nudge = Mock(), Mock()
    pauses.break_in(script_too=True)
    autograd = threading.Thread(target=pauses.stop_if_broken_off)
    autograd.start()
    autograd.join()
    assert not pauses.stop.called
    pauses.stop_if_broken_off()
    assert pauses.stop.call_args.args[1].reason == "broken off"


def test_a_script_that_stopped_by_itself_as_it_was_broken_off_still_runs_cells():
    pauses = PauseController(Mock(), SimpleNamespace(in_backward=False))
    pauses.stop = Mock()
    pauses.break_in(script_too=True)
    pauses.place = PausedFrame(None)
    pauses.stop_if_broken_off()  # as a cell's collective does
    assert not pauses.stop.called
    pauses.place = None
    pauses.stop_if_broken_off()
    assert pauses.stop.called
