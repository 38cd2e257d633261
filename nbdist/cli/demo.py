"""`nbdist demo`: the tutorials, in JupyterLab."""

import importlib.util
import os
import shutil
import sys
from pathlib import Path

from nbdist.cli.options import Parser
from nbdist.errors import NbdistError

NEEDED = ("jupyterlab", "transformers", "peft", "accelerate")


def main(words: list[str]) -> int:
    parser = Parser(
        prog="nbdist demo",
        description="Copy the tutorials to a folder and open them in JupyterLab. Files that are "
        "there already are kept. Other options are passed on to JupyterLab.",
        epilog="example: nbdist demo --no-browser",
    )
    parser.add_argument(
        "--folder", default="nbdist-tutorials", metavar="DIR", help="default: %(default)s"
    )
    options, for_lab = parser.parse_known_args(words)
    if missing := [name for name in NEEDED if importlib.util.find_spec(name) is None]:
        raise NbdistError(f"The tutorials need more packages: pip install {' '.join(missing)}")
    folder = Path(options.folder).resolve()
    try:
        _copy_missing(_tutorials(), folder)
    except OSError as error:
        raise NbdistError(f"Cannot write to {folder} ({error.strerror}); try --folder.") from None
    os.chdir(folder)
    first = min(Path().glob("01_*.ipynb"))
    # Tutorials call `torchrun` and `nbdist`, also when this environment is not activated.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    lab = [sys.executable, "-m", "jupyterlab", f"--LabApp.default_url=/lab/tree/{first}"]
    if os.geteuid() == 0:
        as_root = ["--allow-root"]
    else:
        as_root = []
    os.execv(sys.executable, [*lab, *as_root, *for_lab])


def _tutorials() -> Path:
    """Inside the installed package, or beside it in a checkout."""
    package = Path(__file__).parents[1]
    return next(p / "notebooks" for p in (package, package.parent) if (p / "notebooks").is_dir())


def _copy_missing(source: Path, target: Path) -> None:
    for file in source.rglob("*"):
        copy = target / file.relative_to(source)
        hidden = any(part.startswith((".", "__")) for part in file.relative_to(source).parts)
        if file.is_file() and not hidden and not copy.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
