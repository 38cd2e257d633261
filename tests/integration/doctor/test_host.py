import os
import socket
from dataclasses import replace

import pytest

from nbdist import doctor
from nbdist.diagnose.doctor import findings
from nbdist.diagnose.doctor.readings import Readings
from nbdist.launching import LaunchOptions
from nbdist.launching.resolution import draft
from nbdist.machine.host import Host, Room, cgroup_limits
from nbdist.machine.network import Address

pytestmark = pytest.mark.usefixtures("cuda_torch")

MIB, GIB = 2**20, 2**30
AMPLE = Room("ample", 64 * GIB, 32 * GIB)


def judged(line="train.py", **readings):
    spec, hardware = draft(line, LaunchOptions(device="cpu"))
    return findings(replace(Readings(spec, hardware, Host(AMPLE, AMPLE, (AMPLE,))), **readings))


def test_a_held_port_names_its_holder(held_port):
    verdict = doctor(f"accelerate launch --main_process_port {held_port} train.py", device="cpu")
    assert (verdict.outcome, verdict.cause) == ("failed", "port-in-use")
    assert verdict.evidence[0].startswith(f"pid {os.getpid()} (")


def test_a_port_that_is_bound_and_not_yet_listening():
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        verdict = doctor(f"MASTER_PORT={holder.getsockname()[1]} train.py", device="cpu")
    assert verdict.cause == "port-in-use"


@pytest.mark.parametrize(
    ("address", "cause"), [("127.0.0.1", None), ("192.0.2.1", "rendezvous-failed")]
)
def test_the_masters_address_must_be_its_own(address, cause):
    assert doctor(f"torchrun --master-addr {address} train.py", device="cpu").cause == cause


@pytest.mark.parametrize(
    ("flags", "address", "problem"),
    [
        ("--node-rank 1", Address("head", ()), "does not resolve"),
        ("--node-rank 1", Address("head", ("127.0.1.1",), True, True), "resolves to this machine"),
        ("--node-rank 1", Address("head", ("192.0.2.1",)), None),
        ("--rdzv-backend c10d", Address("head", ("192.0.2.1",)), None),
    ],
)
def test_the_master_as_another_machine_sees_it(flags, address, problem):
    found = judged(f"torchrun --nnodes 2 {flags} train.py", address=address)
    assert problem in found[0].summary if problem else found == []


@pytest.mark.parametrize(
    ("host", "causes"),
    [
        (Host(Room("this cgroup", GIB, 50 * MIB), AMPLE, ()), ["host-oom"]),
        (Host(AMPLE, Room("/dev/shm", GIB, MIB), ()), ["shm-exhausted"]),
        (Host(AMPLE, None, (AMPLE, Room("/data", GIB, 0))), ["disk-full"]),
        (Host(AMPLE, Room("/dev/shm", 64 * MIB, 64 * MIB), ()), []),  # Docker's, on the CPU
    ],
)
def test_room(host, causes):
    assert [finding.cause for finding in judged(host=host)] == causes


def test_dockers_shared_memory_is_too_small_for_nccl():
    spec, _ = draft("train.py", LaunchOptions(device="cuda", nproc=2))
    found = judged(spec=spec, host=Host(AMPLE, Room("/dev/shm", 64 * MIB, 64 * MIB), ()))
    assert "shm-exhausted" in [finding.cause for finding in found]


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/job/step",
            "sys/fs/cgroup/job/step/memory.max": "max",
            "sys/fs/cgroup/job/memory.max": "1000",
            "sys/fs/cgroup/job/memory.current": "900",
            "sys/fs/cgroup/job/memory.stat": "anon 600\nactive_file 100\ninactive_file 200",
        },
        {
            "proc/self/cgroup": "5:cpu:/\n4:memory:/docker/abc",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "900",
            "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 300",
        },
    ],
)
def test_a_cgroups_limit_leaves_out_the_page_cache(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cgroup_limits(tmp_path)) == [Room("this cgroup", 1000, 400)]
