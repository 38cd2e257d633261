import pytest

from tests.integration.memory.trained import SCRIPT
from tests.support import write_script

pytestmark = pytest.mark.browser


def test_the_table_and_both_figures_are_drawn(lab):
    from playwright.sync_api import expect

    write_script(lab.folder, SCRIPT)
    start = (
        "%dist_launch --device cpu --track-memory --memory-limit 1=32MiB train.py ddp 512 history"
    )
    lab.create("memory.ipynb", f"%load_ext nbdist\n{start}\n%dist_continue", "%dist_memory")
    lab.run("%load_ext", "%dist_memory")
    cell = lab.page.locator(".jp-CodeCell").nth(1)
    expect(cell.locator(".memory-parts")).to_contain_text("optimizer state")
    expect(cell.locator(".verdict")).to_contain_text("self.history.append")
    expect(cell.locator(".barlayer .point").first).to_be_attached()
    expect(cell.locator(".treemaplayer").last).to_contain_text("activations")
