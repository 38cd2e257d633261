import os
import subprocess
import sys

import msgspec
import pytest

from nbdist.machine import inventory
from nbdist.machine.inventory import GpuTraits, take_inventory
from nbdist.protocol.records import Gpu
from tests.standins import nvml as standin
from tests.standins.nvml import GIB, FakeGpu, uuid_of

READER = """
import sys, msgspec
from nbdist.machine.nvml import GpuReader
reader = GpuReader()
for _ in sys.stdin:
    print(msgspec.json.encode((reader.read(), reader.unavailable)).decode(), flush=True)
"""
NO_SUCH_PID = 2**22 + 1


@pytest.fixture
def read(nvml):
    """One reading, each time from the same GpuReader."""
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", READER], stdin=pipe, stdout=pipe) as process:

        def read():
            os.write(process.stdin.fileno(), b"\n")
            return msgspec.json.decode(process.stdout.readline(), type=tuple[list[Gpu], str | None])

        yield read


def test_four_gpus_and_who_holds_them(nvml, read):
    holders = {os.getpid(): 2 * GIB, NO_SUCH_PID: 33 * GIB}
    nvml.stage(FakeGpu(), FakeGpu(), FakeGpu(processes=holders, utilisation=97), FakeGpu())

    gpus, unavailable = read()

    assert unavailable is None
    assert [gpu.uuid for gpu in gpus] == [uuid_of(index) for index in range(4)]
    assert (gpus[2].used, gpus[2].free, gpus[2].utilisation) == (35 * GIB, 13 * GIB, 97)
    seen, unseen = gpus[2].processes
    assert (seen.pid, seen.used) == (os.getpid(), 2 * GIB)
    assert seen.command
    assert (unseen.used, unseen.command) == (33 * GIB, None)
    assert gpus[0].processes == ()


def test_a_missing_field_is_unknown_and_spares_the_others(nvml, read):
    errors = {"memory": standin.NOT_SUPPORTED, "processes": standin.NO_PERMISSION}
    nvml.stage(FakeGpu(errors=errors, utilisation=5), FakeGpu(processes={NO_SUCH_PID: None}))

    (first, second), _ = read()

    assert (first.total, first.used, first.processes, first.utilisation) == (None, None, None, 5)
    assert first.unavailable["used"] == "Not Supported"
    assert first.unavailable["processes"] == "Insufficient Permissions"
    assert second.processes[0].used is None


@pytest.mark.parametrize("after", [[FakeGpu(), FakeGpu(lost=True)], [FakeGpu()]])
def test_a_lost_gpu_keeps_its_identity(nvml, read, after):
    nvml.stage(FakeGpu(), FakeGpu(name="NVIDIA H100"))
    read()
    nvml.stage(*after)

    (healthy, lost), _ = read()

    assert healthy.total == 48 * GIB
    assert (lost.uuid, lost.name, lost.used) == (uuid_of(1), "NVIDIA H100", None)
    assert set(lost.unavailable) == {"total", "used", "free", "utilisation", "processes"}


def test_a_broken_driver_gives_its_reason_until_it_is_mended(nvml, read):
    nvml.stage(FakeGpu(), init=standin.VERSION_MISMATCH)
    gpus, unavailable = read()
    assert gpus == []
    assert "error 18" in unavailable

    nvml.stage(FakeGpu())
    gpus, unavailable = read()
    assert (len(gpus), unavailable) == (1, None)


def test_the_inventory_has_the_driver_and_each_gpus_traits(nvml):
    nvml.stage(FakeGpu(capability=(7, 5), mode=standin.EXCLUSIVE), FakeGpu(lost=True), cuda=12040)

    found = take_inventory(os.environ)

    assert (found.driver, found.cuda, found.error) == ("570.86.15", (12, 4), None)
    assert found.traits == (GpuTraits((7, 5), "exclusive"), GpuTraits())


@pytest.mark.parametrize(
    ("init", "time_limit", "reason"),
    [(standin.HANG, 0.5, "no answer in 0.5 s"), (standin.CRASH, 60, "crashes")],
)
def test_the_inventory_survives_the_driver(nvml, monkeypatch, init, time_limit, reason):
    monkeypatch.setattr(inventory, "TIME_LIMIT", time_limit)
    nvml.stage(FakeGpu(), init=init)
    assert reason in take_inventory(os.environ).error
