"""The bisection widget, in a real JupyterLab."""

import os
import re
import shutil
import signal
from pathlib import Path

import pytest

pytestmark = pytest.mark.browser
expect = pytest.importorskip("playwright.sync_api").expect

SCRIPT = Path(__file__).parents[2] / "integration" / "memory" / "bisected.py"
LAUNCH = "%dist_launch --device cpu --memory-limit 12MiB bisected.py --stall-above 99"


def test_a_search_is_started_from_the_dashboard_steered_and_opened(lab):
    shutil.copy(SCRIPT, lab.folder)
    question = "%%dist -r 0\nprint('opened at', args.batch_size)"
    load = (
        "%load_ext nbdist\nimport os, pathlib; pathlib.Path('kernel').write_text(str(os.getpid()))"
    )
    lab.create("bisection.ipynb", load, LAUNCH, question)
    lab.run("%load_ext", "%dist_launch")

    lab.dashboard.get_by_text("Bisect", exact=True).click()
    span = lab.dashboard.get_by_label("NAME=LO..HI")
    span.fill("batch_size=9..2")
    lab.click("Find the largest that fits")
    expect(lab.dashboard).to_contain_text("write batch_size=2..9")
    span.fill("batch_size=1..256")
    span.press("Enter")

    widget = lab.page.locator(".bisection:has(input)")
    status = widget.locator(".status")

    def click(name):
        widget.get_by_role("button", name=name, exact=True).click()

    def try_value(value):
        widget.get_by_label("A value to try").fill(str(value))
        click("Try")

    # A trial of 100 never ends, which holds the search still however fast the machine is.
    try_value(100)
    expect(status).to_have_text("SEARCHING trying 100")
    kernel, not_live = int((lab.folder / "kernel").read_text()), widget.get_by_text("Not live")
    os.kill(kernel, signal.SIGSTOP)  # like a lost connection, this sends the page no message
    try:
        expect(not_live).to_be_visible()
    finally:
        os.kill(kernel, signal.SIGCONT)
    expect(not_live).to_have_count(0)
    click("Pause")
    expect(status).to_have_text("PAUSING trying 100")
    click("Stop")
    expect(status).to_have_text(re.compile("STOPPED|DONE"))
    expect(widget).to_contain_text(re.compile(r"batch_size=\d+ fits"))

    if status.inner_text() == "STOPPED":
        click("Resume")
    expect(status).to_have_text("DONE")
    answer = re.search(
        r"batch_size=(\d+) fits on every rank.*, and (\d+) runs", widget.inner_text()
    )
    fits, fails = map(int, answer.groups())
    assert fails == fits + 1
    expect(widget.locator(".scatterlayer .point")).to_have_count(widget.locator("tr").count() - 1)
    expect(widget.locator(".annotation")).to_have_text("limit 12.0 MiB")

    widget.locator(f'button[data-value="{fails}"]').click()
    expect(widget).to_contain_text(f"batch_size={fails} is open in the stepper")
    lab.run("%%dist -r 0")
    expect(lab.page.get_by_text(f"opened at {fails}")).to_be_visible()
    lab.save()
    assert f"batch_size={fits} fits on every rank" in (lab.folder / "bisection.ipynb").read_text()
