"""Every Python of a job runs a copy of this first, as `sitecustomize` or from `nbdist.pth`.

A launcher is replaced by `nbdist.launching.handover`. Any other process gets nbdist's hooks when
it imports torch, and becomes a rank if it joins a process group. This may be any Python 3, with or
without nbdist, so only the standard library is used.
"""

import os
import sys

LAUNCHERS = ("torchrun", "deepspeed", "accelerate-launch")
LAUNCHER_MODULES = (
    "accelerate.commands.launch",
    "deepspeed.launcher.runner",
    "torch.distributed.launch",
    "torch.distributed.run",
)
ACCELERATE = ("accelerate", "accelerate.commands.accelerate_cli")

# The node's own sys.path, so that nothing in the job's environment can break the handover.
_BOOT = (
    "import sys; sys.path[:] = sys.argv.pop(1).split(':'); "
    "from nbdist.launching.handover import main; main()"
)


def is_launcher(arguments: "list[str]") -> bool:
    """`arguments` are the interpreter's own."""
    words = list(arguments)
    while words and words[0].startswith("-") and not words[0].startswith(("-m", "-c")):
        del words[: 2 if words[0] in ("-W", "-X") else 1]
    if words[:1] == ["-m"]:
        del words[0]
    elif words and words[0].startswith("-m"):
        words[0] = words[0][2:]
    if not words or words[1:] in (["-h"], ["--help"]):
        return False
    name = os.path.basename(words[0])
    return name in LAUNCHERS + LAUNCHER_MODULES or (name in ACCELERATE and words[1:2] == ["launch"])


class TorchFinder:
    """Gives the process its hooks just before torch is imported."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def find_spec(self, name: str, *_: object) -> object:
        if name != "torch":
            return None
        import importlib.util

        sys.meta_path.remove(self)  # type: ignore[arg-type]
        sys.path.append(os.path.join(self._folder, "lent"))  # for an environment without nbdist
        try:
            from nbdist.rank.adopted import prepare

            prepare(self._folder)
        except (ImportError, SyntaxError) as error:
            print(
                f"nbdist cannot watch process {os.getpid()} ({error}): install it there with "
                f"`{sys.executable} -m pip install nbdist`.",
                file=sys.stderr,
            )
        return importlib.util.find_spec(name)


def take_part(folder: str) -> None:
    if hasattr(sys, "_nbdist_job") or not os.path.exists(os.path.join(folder, "node.socket")):
        return
    sys._nbdist_job = True  # type: ignore[attr-defined]
    arguments = getattr(sys, "orig_argv", [])[1:]
    if is_launcher(arguments) and not os.environ.pop("NBDIST_JOB_OWN_LAUNCHER", None):
        with open(os.path.join(folder, "python")) as file:
            python, path = file.read().split("\n")
        os.execv(python, [python, "-I", "-c", _BOOT, path, sys.executable, *arguments])
    sys.meta_path.insert(0, TorchFinder(folder))  # type: ignore[arg-type]


def run_users_sitecustomize(folder: str) -> None:
    """This file has taken its place."""
    import importlib.machinery
    import importlib.util

    sys.path[:] = [entry for entry in sys.path if entry != folder]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", sys.path)
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ in ("sitecustomize", "nbdist_job_hook"):
    _folder = os.path.dirname(__file__)
    if os.environ.get("NBDIST_JOB_HOOK") == __file__:
        take_part(_folder)
    if __name__ == "sitecustomize":
        run_users_sitecustomize(_folder)
