"""Make a launch safe for nbdist to start by itself, as a trial or a baseline.

This part changes the command and its environment. `nbdist.node.sandbox` protects the files, and
`nbdist.rank.trials.sandbox` deals with what the script does in code.
"""

import shutil
from dataclasses import replace
from pathlib import Path

from nbdist.launching.settings import Setting, change, settings_of
from nbdist.launching.spec import LaunchSpec
from nbdist.protocol.sandbox import SandboxRequest

# Not `checkpoint_dir` or `model_dir`: as often as not, those are where the weights come from.
OUTPUT_FOLDERS = tuple(
    f"{what}_{folder}"
    for what in ("output", "out", "save", "log", "logging", "run", "results", "project", "work")
    for folder in ("dir", "folder")
)
DOWNLOAD_FOLDERS = tuple(
    f"{what}_{folder}"
    for what in ("cache", "download", "data", "dataset")
    for folder in ("dir", "folder", "root", "path")
)

TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "debug",
    "COMET_START_ONLINE": "0",
    "CLEARML_OFFLINE_MODE": "1",
}


def in_sandbox(spec: LaunchSpec, scratch_folder: Path) -> LaunchSpec:
    """The same launch, for its nodes to keep from the user's files.

    What an earlier rerun left in `scratch_folder` is deleted, so that none resumes from another.
    """
    scratch = Path(scratch_folder).resolve() / "sandbox"
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    settings = [s for s in settings_of(spec) if s.value.lower() not in ("", "null", "none", "~")]
    outputs = {s: _stand_in(s, spec.cwd, scratch) for s in settings if _is_output(s)}
    remote = {s: folder for s, folder in outputs.items() if "://" in s.value}  # no overlay has it
    without_overlay = change(spec, outputs, scratch / "without-overlay").program.args
    caches = tuple(setting.value for setting in settings if _is_cache(setting))
    local_trackers = {
        "MLFLOW_TRACKING_URI": f"sqlite:///{scratch / 'mlflow.db'}",
        "COMET_OFFLINE_DIRECTORY": str(scratch / "comet"),
        "TRACKIO_DIR": str(scratch / "trackio"),
    }
    return replace(
        change(spec, remote, scratch),
        env={**spec.env, **TRACKERS_OFF, **local_trackers},
        job=None,  # or a restart could run it again, outside the sandbox
        sandboxed=True,
        sandbox=SandboxRequest(str(scratch), without_overlay, caches),
    )


def _is_output(setting: Setting) -> bool:
    return any(setting.is_called(name) for name in (*OUTPUT_FOLDERS, "outdir", "logdir"))


def _is_cache(setting: Setting) -> bool:
    return setting.key.endswith((*DOWNLOAD_FOLDERS, "cache"))


def _stand_in(output: Setting, cwd: str, scratch: Path) -> str:
    """Scripts insist that the folder exists, or that it does not: do as the real one does."""
    folder = scratch / output.key.replace("/", "_")
    if Path(cwd, output.value).is_dir():
        folder.mkdir(exist_ok=True)
    return str(folder)
