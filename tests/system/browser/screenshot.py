"""Retake the docs' picture from a real run: `python -m tests.system.browser.screenshot`.

It runs the tutorial's script under a memory limit, with one long sentence in rank 2's data.
"""

import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

from tests.system.browser.lab import CHROMIUM_FLAGS, Lab, find_chromium, serve

ROOT = Path(__file__).parents[3]
LAUNCH = "%dist_launch -n 4 --warm --memory-limit 900MiB train.py --batch-size 4"
SENTENCE = '"The ranks average their gradients."'


def main(folder, home):
    script = (ROOT / "notebooks" / "finetune.py").read_text()
    (folder / "train.py").write_text(script.replace(SENTENCE, f"{SENTENCE} * 60"))
    with sync_playwright() as driver, serve(folder, home) as server:
        browser = driver.chromium.launch(executable_path=find_chromium(), args=CHROMIUM_FLAGS)
        page = browser.new_page(viewport={"width": 1240, "height": 1500}, device_scale_factor=1.5)
        lab = Lab(page, folder, *server)
        lab.create("picture.ipynb", f"%load_ext nbdist\n{LAUNCH}\n%dist_continue")
        page.evaluate("window.jupyterapp.shell.collapseLeft()")
        lab.run(LAUNCH)
        lab.dashboard.get_by_text("Ranks 0-1, 3").first.wait_for()
        lab.dashboard.locator(".annotation", has_text="forward").wait_for()
        lab.dashboard.locator(".verdict", has_text="device-oom").wait_for()
        page.wait_for_timeout(2000)  # for the plot's last sample
        for traceback in lab.dashboard.locator("details[open] > summary").all():
            traceback.click()  # it has this machine's paths
        lab.dashboard.screenshot(path=ROOT / "docs" / "images" / "dashboard.png")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as home:
        main(Path(folder), Path(home))
