"""Runs the `gpu` tests on this machine's GPUs, and writes a report that is safe to share.

Usage: python -m tests.gpu_report [--output FILE] [PYTEST_ARGUMENT ...]
"""

import argparse
import collections
import contextlib
import getpass
import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).parents[1]
CHECKS = "tests.standins.gpu.checks."
NEEDED = ("torch", "pytest", "pytest_timeout", "hypothesis", "transformers", "peft", "pynvml")
PACKAGES = ("transformers", "accelerate", "peft", "trl")
MOST_OUTPUT = 4000  # characters of each failure
SHORTEST_SECRET = 8  # a shorter value would match ordinary text

# In a process of its own, since tests look at who holds the GPUs.
ASK_TORCH = """
import json, torch
gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
print(json.dumps({
    "torch": torch.__version__,
    "CUDA": torch.version.cuda,
    "NCCL": ".".join(map(str, torch.cuda.nccl.version())) if gpus else None,
    "GPUs": [f"{g.name}, {g.total_memory / 2**30:.1f} GiB, sm_{g.major}{g.minor}" for g in gpus],
}))
"""


@dataclass(frozen=True)
class Result:
    name: str
    outcome: str  # passed, failed or skipped
    detail: str = ""
    shared: bool = False  # its ranks outnumbered the GPUs


def describe_machine():
    from nbdist import __version__
    from nbdist.machine.inventory import take_inventory

    asked = subprocess.run([sys.executable, "-c", ASK_TORCH], capture_output=True, text=True)
    if asked.returncode:
        sys.exit(f"{asked.stderr}\ntorch cannot list the GPUs: `nbdist doctor` says why.")
    facts = {"nbdist": __version__, "commit": commit(), "Python": platform.python_version()}
    facts["system"] = f"{platform.system()} {platform.release()} {platform.machine()}"
    facts["driver"] = take_inventory(os.environ).driver
    for name in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            facts[name] = importlib.metadata.version(name)
    return facts | json.loads(asked.stdout.splitlines()[-1])


def commit():
    with contextlib.suppress(OSError):
        asked = ["git", "-C", str(ROOT), "describe", "--always", "--dirty"]
        return subprocess.run(asked, capture_output=True, text=True).stdout.strip()
    return None


def run_tests(arguments):
    """pytest's exit status, and the results. One test at a time, since there is one machine."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "results.xml")
        options = ["-m", "gpu and not simulated", "--tb=short", "--continue-on-collection-errors"]
        options += [f"--junitxml={file}", "-o", "junit_logging=system-err"]
        pytest = subprocess.Popen([sys.executable, "-m", "pytest", *options, *arguments], cwd=ROOT)
        while pytest.poll() is None:
            with contextlib.suppress(KeyboardInterrupt):  # pytest gets it too, and writes its file
                pytest.wait()
        if not file.exists():
            return pytest.returncode, []
        cases = ElementTree.parse(file).iter("testcase")
        return pytest.returncode, [result_of(case) for case in cases if case.get("name")]


def result_of(case):
    name = f"{case.get('classname')}.{case.get('name')}".lstrip(".")
    shared = case.find("properties/property[@name='shared_gpu']") is not None
    if faults := case.findall("failure") + case.findall("error"):
        texts = [*(fault.text or "" for fault in faults), case.findtext("system-err", "")]
        # Masked first, since half a secret is not recognised.
        detail = "\n".join(without_secrets(text)[-MOST_OUTPUT:] for text in texts)
        return Result(name, "failed", detail.strip(), shared)
    if (skipped := case.find("skipped")) is not None:
        return Result(name, "skipped", skipped.get("message", ""))
    return Result(name, "passed", shared=shared)


def render(facts, results, status, *, simulated):
    checks = [result for result in results if result.name.startswith(CHECKS)]
    tests = [result for result in results if not result.name.startswith(CHECKS)]
    lines = ["# nbdist on real GPUs", ""]
    if simulated:
        lines = ["# nbdist on simulated GPUs", "", "**This says nothing about real hardware.**", ""]
    if status not in (0, 1):
        lines += [f"**The run is incomplete:** pytest ended with status {status}.", ""]
    lines += [f"- nbdist's tests: {tally(tests)}", f"- The simulator's checks: {tally(checks)}"]
    lines += [f"- Ranks shared a GPU in {sum(result.shared for result in results)} of them"]
    lines += ["", "## Machine", ""]
    lines += [f"- {name}: {value or 'unknown'}" for name, value in facts.items() if name != "GPUs"]
    lines += [f"- GPU {index}: {gpu}" for index, gpu in enumerate(facts["GPUs"])]
    lines += ["", "## Where this machine and the simulator disagree", "", *failures(checks)]
    lines += ["## Failed tests of nbdist", "", *failures(tests)]
    lines += ["## All results", "", *map(listed, results)]
    return "\n".join(lines) + "\n"


def tally(results):
    counts = collections.Counter(result.outcome for result in results)
    return ", ".join(f"{counts[outcome]} {outcome}" for outcome in ("passed", "failed", "skipped"))


def failures(results):
    lines = []
    for result in results:
        if result.outcome == "failed":
            lines += [f"### `{result.name}`", "", "````", result.detail, "````", ""]
    ran = sum(result.outcome != "skipped" for result in results)
    return lines or [f"None of the {ran} that ran.", ""]


def listed(result):
    line = f"- {result.outcome}: `{result.name}`"
    if result.outcome == "skipped":
        return f"{line} ({result.detail})"
    if result.shared:
        return f"{line} (sharing a GPU)"
    return line


def without_secrets(text):
    from nbdist.common.masking import MASK, mask_environment, mask_text, mask_user

    for name, masked in mask_environment(os.environ).items():
        if masked != os.environ[name] and len(os.environ[name]) >= SHORTEST_SECRET:
            text = text.replace(os.environ[name], MASK)
    text = re.sub(rf"(?<![\w.]){re.escape(socket.gethostname())}(?!\w)", "HOST", text)
    text = mask_text(text.replace(str(ROOT), "."))
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        return mask_user(text, getpass.getuser())
    return mask_user(text)


def main():
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"))
    options, for_pytest = parser.parse_known_args()
    if missing := [name for name in NEEDED if importlib.util.find_spec(name) is None]:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}: run `pip install -e '.[dev]'`.")
    if not options.output.parent.is_dir():
        sys.exit(f"There is no folder {options.output.parent} to write the report to.")
    facts = describe_machine()
    if not facts["GPUs"]:
        sys.exit(
            f"torch {facts['torch']} sees no GPU: `nbdist doctor --device cuda` says why. "
            "`make test-simgpu` runs the same tests on simulated GPUs."
        )
    status, results = run_tests(for_pytest)
    report = render(facts, results, status, simulated="SIMGPU_GPUS" in os.environ)
    options.output.write_text(without_secrets(report), encoding="utf-8")
    print(f"The report is in {options.output}. Secrets are masked; read it before you send it.")
    return status


if __name__ == "__main__":
    sys.exit(main())
