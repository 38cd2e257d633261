"""A Trainer fine-tune on GPUs, in a real JupyterLab: stepped, out of memory, and bisected."""

import re
import shutil
from pathlib import Path

import pytest

from tests.unit.diagnose.live.figures import adds_up

pytestmark = [pytest.mark.browser, pytest.mark.gpu(count=2, shared=False)]
expect = pytest.importorskip("playwright.sync_api").expect

SCRIPT = Path(__file__).with_name("trainer_lora.py")
STAGES = "init_process_group model_load lora_wrap distribute first_forward first_backward"
LAUNCH = "%dist_launch -n 2 --warm --memory-limit 100MiB trainer_lora.py tiny --batch-size"
CONTEXT = "import torch; held = torch.ones(1, device='cuda:0')"


@pytest.fixture
def tiny_model(lab):
    """Most of its memory goes to the logits, which take little arithmetic."""
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=2**14)
    GPT2LMHeadModel(config).save_pretrained(lab.folder / "tiny")
    shutil.copy(SCRIPT, lab.folder)


def test_a_fine_tune_is_stepped_runs_out_of_memory_and_is_bisected(lab, tiny_model):
    lab.create("gpus.ipynb", f"%load_ext nbdist\n{CONTEXT}\n{LAUNCH} 1", f"{LAUNCH} 32")
    lab.run("%load_ext")
    bar = lab.dashboard.locator(".gauge").first
    expect(bar).to_contain_text("this notebook's kernel")
    for stage in (*STAGES.split(), "optimizer_step"):
        lab.click("Step")
        expect(lab.dashboard.locator(".status")).to_contain_text(f"PAUSED after {stage}")
        if stage == "model_load":
            expect(lab.dashboard).to_contain_text(re.compile(r"\+1\.\d MiB of tensors"))
    expect(bar).to_contain_text(re.compile("rank 0.*tensors.*cache.*context"))
    lab.click("Stop")
    expect(lab.dashboard).to_contain_text("just after the ranks were ended")
    expect(lab.dashboard.locator(".gauge").nth(1)).not_to_contain_text("context")

    lab.run("--batch-size 32")
    expect(lab.page.locator("[data-nbdist-copy]").first).to_be_visible()  # that run is replaced
    lab.click("Continue")
    verdict = lab.dashboard.locator(".verdict", has_text="device-oom")
    headline = re.search(r"asking for .*? limit, .*?iB\.", verdict.inner_text())
    assert adds_up(headline[0])

    lab.dashboard.get_by_text("Bisect", exact=True).click()
    span = lab.dashboard.get_by_label("NAME=LO..HI")
    span.fill("batch_size=1..32")
    span.press("Enter")
    search = lab.page.locator(".bisection:has(input)")
    expect(search.locator(".status")).to_have_text(re.compile("DONE|FAILED"))
    answer = re.search(r"=(\d+) fits on every rank.*, and (\d+) runs", search.inner_text())
    assert answer and int(answer[2]) == int(answer[1]) + 1, search.inner_text()
    expect(search).to_contain_text("GPU 0 is also used by this notebook's kernel")
