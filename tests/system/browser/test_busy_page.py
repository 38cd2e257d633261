"""anywidget stops listening to a widget whose module took the page more than 2 s to load."""

import shutil

import pytest

from tests.system.browser.test_bisection import LAUNCH, SCRIPT

expect = pytest.importorskip("playwright.sync_api", reason="needs Playwright").expect
pytestmark = pytest.mark.browser

STALL_AT_EACH_MODULE = """() => {
    const address = URL.createObjectURL;
    URL.createObjectURL = (blob) => {
        for (const end = performance.now() + 2500; performance.now() < end; );
        return address(blob);
    };
}"""


def test_widgets_that_load_slowly_still_follow_the_kernel(lab):
    shutil.copy(SCRIPT, lab.folder)
    search = "%dist_bisect batch_size=1..2 --background"
    lab.create("busy.ipynb", "%load_ext nbdist", LAUNCH, search)
    lab.page.evaluate(STALL_AT_EACH_MODULE)

    lab.run("%load_ext", "%dist_launch")
    expect(lab.dashboard).to_contain_text("PAUSED before the first line")
    lab.click("Step")
    expect(lab.dashboard.locator(".annotation", has_text="init")).to_be_visible()

    lab.run("%dist_bisect")
    widget = lab.page.locator(".bisection:has(input)")
    expect(widget.locator(".status")).to_have_text("DONE")
    expect(widget.get_by_label("A value to try")).to_be_enabled()
