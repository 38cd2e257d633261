import itertools
import sys

import pytest

from nbdist.cluster.lock import StateLock


@pytest.mark.parametrize("native_calls", range(1, 12))
def test_an_interrupt_after_any_call_in_a_wait_comes_out_as_itself(native_calls):
    """Python raises a signal's exception as a native call returns."""
    lock, returned = StateLock(), itertools.count(1)

    def interrupt(frame, event, _):
        if event == "c_return" and next(returned) == native_calls:
            raise KeyboardInterrupt

    def wait():
        with lock:
            sys.setprofile(interrupt)
            while True:
                lock.wait_for(lambda: False, 0.001)

    with pytest.raises(KeyboardInterrupt):
        wait()
    assert "unlocked" in repr(lock)
