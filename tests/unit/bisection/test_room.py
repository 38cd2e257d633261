from nbdist.bisection.safety import capped
from nbdist.launching import LaunchOptions, resolve
from nbdist.machine import host


def test_ranks_without_a_limit_share_half_of_what_the_cgroup_has_free(monkeypatch):
    monkeypatch.setattr(host, "cgroup_limits", lambda: [host.Room("this cgroup", 2**24, 2**22)])
    spec = resolve((), LaunchOptions(nproc=3, device="cpu", memory_limits={1: 1000}))
    assert capped(spec).options.memory_limits == {None: 2**20, 1: 1000}
