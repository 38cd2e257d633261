import pytest

from tests.integration.memory.trained import SCRIPT
from tests.support import write_script

expect = pytest.importorskip("playwright.sync_api", reason="needs Playwright").expect
pytestmark = pytest.mark.browser


def show_memory(lab):
    write_script(lab.folder, SCRIPT)
    start = (
        "%dist_launch --device cpu --track-memory --memory-limit 1=32MiB train.py ddp 512 history"
    )
    lab.create("memory.ipynb", f"%load_ext nbdist\n{start}\n%dist_continue", "%dist_memory")
    lab.run("%load_ext", "%dist_memory")
    return lab.page.locator(".jp-CodeCell").nth(1)


def test_the_table_and_both_figures_are_drawn(lab):
    cell = show_memory(lab)
    expect(cell.locator(".memory-parts")).to_contain_text("optimizer state")
    expect(cell.locator(".verdict")).to_contain_text("self.history.append")
    expect(cell.locator(".barlayer .point").first).to_be_attached()
    expect(cell.locator(".treemaplayer").last).to_contain_text("activations")


@pytest.fixture
def without_anywidget(other_server, server_prefix):
    extension = server_prefix / "share/jupyter/labextensions/anywidget"
    aside = extension.rename(server_prefix / "anywidget")
    yield
    aside.rename(extension)


@pytest.mark.parametrize("lab", ["JupyterLab in another environment"], indirect=True)
def test_a_server_without_plotly_and_anywidget_shows_plain_copies(lab, without_anywidget):
    bars = show_memory(lab).locator(".plain-bars")
    expect(bars).to_contain_text(["first_backward", "The largest modules"])
    expect(bars.last.locator(".split i").first).to_be_attached()
    expect(lab.saved_copy.get_by_text("anywidget in the Jupyter server's")).to_be_visible()
    expect(lab.saved_copy.locator(".status")).to_contain_text("FINISHED")
    expect(lab.page.get_by_text("AnyModel").locator("visible=true")).to_have_count(0)
