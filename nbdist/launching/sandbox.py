"""Make a launch safe for nbdist to start by itself, as a trial or a baseline.

This part changes the command and its environment. `nbdist.rank.rehearsal` does the rest.
"""

import shutil
from dataclasses import replace
from pathlib import Path

from nbdist.launching.settings import Setting, change, settings_of
from nbdist.launching.spec import LaunchSpec
from nbdist.protocol.trials import SCRATCH_VARIABLE

UNPROTECTED = (
    "These reruns have trackers and hub pushes off, and keep known output folders and the saves "
    "of torch and transformers away from your files; whatever else the script writes, deletes or "
    "sends before it is stopped is not protected."
)

# Not `checkpoint_dir` or `model_dir`: as often as not, those are where the weights come from.
OUTPUT_FOLDERS = tuple(
    f"{what}_{folder}"
    for what in ("output", "out", "save", "log", "logging", "run", "results", "project", "work")
    for folder in ("dir", "folder")
)

TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "debug",
    "COMET_START_ONLINE": "0",
    "CLEARML_OFFLINE_MODE": "1",
}


def in_sandbox(spec: LaunchSpec, scratch_folder: Path) -> LaunchSpec:
    """The same launch, with what it writes sent to `scratch_folder`. Show `UNPROTECTED` once.

    What an earlier rehearsal left in that folder is deleted, so no run resumes from another.
    """
    scratch = Path(scratch_folder).resolve() / "rehearsal"
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    outputs = [setting for setting in settings_of(spec) if _is_output(setting)]
    moved = change(spec, {out: _stand_in(out, spec.cwd, scratch) for out in outputs}, scratch)
    local_trackers = {
        "MLFLOW_TRACKING_URI": f"sqlite:///{scratch / 'mlflow.db'}",
        "COMET_OFFLINE_DIRECTORY": str(scratch / "comet"),
        "TRACKIO_DIR": str(scratch / "trackio"),
    }
    env = {**spec.env, **TRACKERS_OFF, **local_trackers, SCRATCH_VARIABLE: str(scratch)}
    return replace(moved, env=env, sandboxed=True)


def _is_output(setting: Setting) -> bool:
    named = any(setting.is_called(name) for name in (*OUTPUT_FOLDERS, "outdir", "logdir"))
    return named and setting.value.lower() not in ("", "null", "none", "~")


def _stand_in(output: Setting, cwd: str, scratch: Path) -> str:
    """Scripts insist that the folder exists, or that it does not: do as the real one does."""
    folder = scratch / output.key.replace("/", "_")
    if Path(cwd, output.value).is_dir():
        folder.mkdir(exist_ok=True)
    return str(folder)
