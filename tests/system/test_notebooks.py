"""Every tutorial runs from top to bottom, in a copy of its folder."""

import re
import shutil
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support import cases_on_devices, need_gpus

FOLDER = Path(__file__).parents[2] / "notebooks"
every_notebook = pytest.mark.parametrize("name", sorted(p.name for p in FOLDER.glob("*.ipynb")))

# What a tutorial must show, beyond running.
LESSONS = {
    "07_record_diff_inspect.ipynb": [
        "The runs part at step 5",
        "settings.json decay_every  40",
        "recorded in yesterday.nbdist",
        "collective-mismatch · rank 0 · logs_on_one_rank.py",
    ],
    "06_spike_and_straggler.ipynb": [
        "the update has not been applied",
        "9999.0",
        "Step 28 on rank 1: the corrupt row is 331",
        "straggler · rank 1",
        "spiky.py:32",
    ],
    "04_oom_bisection.ipynb": [
        "device-oom",
        "fits on every rank",
        "gradient accumulation",
        "finished after 3 steps",
        "It fits in",
    ],
    "03_why_does_it_hang.ipynb": [
        "collective-mismatch · rank 1",
        "model.join()",
        "groups rebuilt",
        "every rank has at least 6 batches",
        "nothing looked wrong",
    ],
    "02_why_did_it_crash.ipynb": [
        "mat2 must be a matrix",
        "Ranks 0-1 used `model.layers.0.",
        "`model.generate()` at sample_fsdp.py",
        '"cause": "sharded-param-access"',
        "[rank 0]\ntorch.Size([1024])\n[rank 1]\ntorch.Size([0])",
        "torch.Size([2, 10])",
        "Every rank finished, and nothing looked wrong.",
    ],
    "05_check_and_explain.ipynb": [
        "gave the right sum",
        "old_script.py uses torch.set_deterministic",
        "is already in use",
        "index-out-of-range · rank 1",
        "driver-unavailable",
    ],
    "01_step_through.ipynb": [
        "Ranks 0-1 paused after init_process_group",
        "Ranks 0-1 paused after model_load",
        "Ranks 0-1 paused after lora_wrap",
        "Ranks 0-1 paused after distribute",
        "Ranks 0-1 paused after first_forward",
        "GPT2Attention(",
        "c_attn.lora_A",
        "Every rank holds a copy",
        "Each copy sees different data",
        "mean loss over 2 ranks",
        "finetune.py · 2 ranks",
        "step 3: loss",
    ],
}

# What its text says of one device alone.
ON_DEVICE = {
    ("01_step_through.ipynb", "cpu"): ["the two ranks run on cpu", "gloo"],
    ("01_step_through.ipynb", "cuda"): ["the two ranks run on cuda", "rank 1: cuda:1"],
    ("03_why_does_it_hang.ipynb", "cuda"): ["loss.item()", "The weights were put back"],
}

ON_GPUS_IN_CI = [name for name in LESSONS if name.startswith(("01", "03"))]


def shown_text(cell):
    outputs = cell.get("outputs", [])
    return "\n".join(o.get("text") or o.get("data", {}).get("text/plain", "") for o in outputs)


@every_notebook
def test_a_tutorial_has_no_outputs_and_no_dead_links(name):
    notebook = nbformat.read(FOLDER / name, as_version=4)
    assert name in LESSONS
    assert not any(cell.get("outputs") for cell in notebook.cells)
    prose = "".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    copied = {file.name for file in FOLDER.iterdir()}  # `nbdist demo` copies nothing else
    assert set(re.findall(r"\]\((?!https:)(.+?)\)", prose)) <= copied


@pytest.mark.parametrize(("device", "name"), cases_on_devices(LESSONS, ON_GPUS_IN_CI))
def test_a_tutorial_runs(name, device, tmp_path, monkeypatch):
    need_gpus(device, 2, shared=False)  # their text speaks of a GPU for each rank
    if device == "cpu":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    folder = shutil.copytree(FOLDER, tmp_path / "notebooks")
    notebook = nbformat.read(folder / name, as_version=4)
    NotebookClient(notebook, timeout=500, resources={"metadata": {"path": folder}}).execute()

    for cell in notebook.cells:
        raised = any(output.output_type == "error" for output in cell.get("outputs", []))
        assert raised == ("raises-exception" in cell.metadata.get("tags", [])), cell.source
    shown = "\n".join(map(shown_text, notebook.cells))
    lessons = LESSONS[name] + ON_DEVICE.get((name, device), [])
    assert [lesson for lesson in lessons if lesson not in shown] == [], shown
