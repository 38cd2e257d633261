"""What `nbdist explain` costs, for a usual log and for the worst large ones.

    python benchmarks/logs.py

Each log goes through the real command, so the times include the interpreter's start. They are CPU
times, which a busy machine disturbs less. The reference is Python splitting the same file into
words, measured beside it.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from nbdist.common.units import size

MB = 10**6
MAX_USUAL_SECONDS, MAX_SECONDS, MAX_RAM, MAX_GROWTH = 0.5, 10, 200 * MB, 4.5

FAILURE = (
    "[rank1]: Traceback (most recent call last):\n"
    '[rank1]:   File "train.py", line 12, in <module>\n'
    "[rank1]:     main()\n[rank1]: KeyError: 'label'\n"
)
RANDOM = random.Random(0)


def words(count: int) -> str:
    return "".join(RANDOM.choices("ghijklmnopqrst  ", k=count))


NOISES: dict[str, Callable[[int], str]] = {
    "steps": lambda n: f"[rank{n % 8}]: step {n} lr {n * 1e-9:.3e} took {n % 997} ms\n",
    "warnings": lambda n: f"WARNING: sample {n} skipped after ValueError: bad image {n:x}\n",
    "unique lines": lambda n: f"{words(70)}\n",
    "progress bar": lambda n: f"\rMap:  1%|█         | {n}/999999 [00:01<00:02, {n % 97}.5it/s]",
    "one line": lambda n: f"token{n} ",
    "one word": lambda n: "x" * 100,
    "blank lines": lambda n: "\n" * 100,
}
SPLIT = "import sys\nwith open(sys.argv[1], 'rb') as f:\n  while b := f.read(1 << 20): b.split()"


def write(path: Path, noise: Callable[[int], str], total: int) -> None:
    """The failure goes in the middle, where reading only the ends would miss it."""
    block = b"".join(noise(n).encode() for n in range(min(100_000, total // 140)))
    with path.open("wb") as file:
        for ending in (FAILURE, ""):
            for _ in range(max(1, round(total / 2 / len(block)))):
                file.write(block)
            file.write(ending.encode())


def measure(*command: str | Path) -> tuple[float, int, bytes]:
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    output = process.stdout.read()
    _, _, usage = os.wait4(process.pid, 0)
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024, output


def explain(path: Path) -> tuple[float, int]:
    seconds, ram, output = measure(
        Path(sys.executable).parent / "nbdist", "explain", "--json", path
    )
    if json.loads(output)["ranks"] != [1]:
        sys.exit(f"The failure was missed: {output.decode()}")
    return seconds, ram


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "train.log")
        write(path, NOISES["steps"], 50_000)
        usual = min(explain(path)[0] for _ in range(5))
        print(f"a usual log ({size(path.stat().st_size)}): {usual:.2f} s\n")
        passed = usual < MAX_USUAL_SECONDS
        print(f"{'100 MB of':14}{'time':>8}{'/ split':>9}{'/ 25 MB':>9}{'RAM':>11}")
        for name, noise in NOISES.items():
            write(path, noise, 25 * MB)
            quarter, _ = explain(path)
            write(path, noise, 100 * MB)
            seconds, ram = explain(path)
            ratio = seconds / measure(sys.executable, "-c", SPLIT, path)[0]
            print(f"{name:14}{seconds:6.1f} s{ratio:8.1f}x{seconds / quarter:8.1f}x{size(ram):>11}")
            passed &= seconds < MAX_SECONDS and ram < MAX_RAM and seconds / quarter < MAX_GROWTH
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
