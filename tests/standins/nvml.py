"""GPUs for a machine that has none: the real pynvml, reading a C stand-in for the driver.

    def test_busy_gpu(nvml):
        nvml.stage(FakeGpu(), FakeGpu(processes={8812: 33 * GIB}))
        ...  # start a process: it inherits the stand-in.  `nvml.stage` again changes what it sees.

The loader reads LD_LIBRARY_PATH once, so only processes started after the fixture see it.
"""

import os
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import pytest

GIB = 2**30

# What a call can be made to return: NVML's own codes, and two ways not to return at all.
NOT_SUPPORTED, NO_PERMISSION, DRIVER_NOT_LOADED, GPU_IS_LOST = 3, 4, 9, 15
VERSION_MISMATCH, UNKNOWN = 18, 999
HANG, CRASH = -1, -2
EXCLUSIVE, PROHIBITED = 3, 2
_NO_FIGURE = 2**64 - 1


@dataclass
class FakeGpu:
    name: str = "NVIDIA RTX A6000"
    total: int = 48 * GIB
    used: int | None = None  # None: what the processes hold
    utilisation: int = 0
    processes: dict[int, int | None] = field(default_factory=dict)  # bytes by pid
    capability: tuple[int, int] = (8, 6)
    mode: int = 0
    throttled: int = 0  # bits of nvmlClocksThrottleReasons
    errors: dict[str, int] = field(default_factory=dict)  # such as {"memory": NOT_SUPPORTED}
    lost: bool = False

    def answers(self, index):
        held = {pid: _NO_FIGURE if used is None else used for pid, used in self.processes.items()}
        used = sum(filter(None, self.processes.values())) if self.used is None else self.used
        values = {
            "handle": [],
            "name": [self.name],
            "uuid": [uuid_of(index)],
            "memory": [self.total, used],
            "utilisation": [self.utilisation],
            "processes": [len(held), *(number for pair in held.items() for number in pair)],
            "capability": self.capability,
            "mode": [self.mode],
            "throttled": [self.throttled],
        }
        for key, value in values.items():
            yield f"{index}.{key}", GPU_IS_LOST if self.lost else self.errors.get(key, 0), *value


def uuid_of(index):
    return f"GPU-{index:x}{index:x}c0ffee-0000-4000-8000-{index:012x}"


class StandInDriver:
    def __init__(self, library_folder: Path, file: Path):
        self._file = file
        folders = filter(None, [str(library_folder), os.environ.get("LD_LIBRARY_PATH")])
        self.env = {"LD_LIBRARY_PATH": os.pathsep.join(folders), "NVML_STANDIN": str(file)}
        self.stage()

    def stage(self, *gpus, init=0, cuda_init=0, driver="570.86.15", cuda=12080):
        """Replace the machine. `init` and `cuda_init` are what nvmlInit and cuInit return."""
        lines = [
            ("-1.init", init),
            ("-1.cuda_init", cuda_init),
            ("-1.driver", 0, driver),
            ("-1.cuda", 0, cuda),
            ("-1.count", 0, len(gpus)),
            *(answer for index, gpu in enumerate(gpus) for answer in gpu.answers(index)),
        ]
        draft = self._file.with_suffix(".draft")
        draft.write_text("".join(" ".join(map(str, line)) + "\n" for line in lines))
        draft.replace(self._file)  # a reader never sees half a machine


def build_library(folder: Path) -> Path:
    compiler = shutil.which("cc") or shutil.which("gcc") or shutil.which("clang")
    if compiler is None:
        pytest.skip("the NVML stand-in needs a C compiler")
    library = folder / "libnvidia-ml.so.1"
    if not library.exists():
        folder.mkdir(exist_ok=True)
        source = Path(__file__).with_suffix(".c")
        subprocess.run([compiler, "-shared", "-fPIC", "-o", library, source], check=True)
        (folder / "libcuda.so.1").symlink_to(library)
    return folder


@pytest.fixture
def nvml(tmp_path_factory, monkeypatch):
    """A driver with no GPU yet, seen by every process that the test starts from here on."""
    folder = build_library(tmp_path_factory.getbasetemp() / "nvml-library")
    driver = StandInDriver(folder, tmp_path_factory.mktemp("nvml") / "machine")
    for name, value in driver.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return driver
