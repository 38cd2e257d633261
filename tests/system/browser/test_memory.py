import sys
from pathlib import Path

import pytest

from tests.integration.memory.trained import SCRIPT
from tests.support import write_script

expect = pytest.importorskip("playwright.sync_api", reason="needs Playwright").expect
pytestmark = pytest.mark.browser


@pytest.fixture
def install(other_server, server_prefix):
    """The server lacks anywidget and plotly until this is called."""
    folder = "share/jupyter/labextensions"
    anywidget, plotly = (server_prefix / folder / n for n in ("anywidget", "jupyterlab-plotly"))
    anywidget.unlink()

    def link(*extensions):
        for extension in extensions:
            extension.unlink(missing_ok=True)
            extension.symlink_to(Path(sys.prefix, folder, extension.name))

    yield lambda: link(anywidget, plotly)
    link(anywidget)
    plotly.unlink(missing_ok=True)


@pytest.mark.parametrize("lab", ["JupyterLab in another environment"], indirect=True)
def test_memory_is_drawn_with_and_without_the_servers_extensions(lab, install):
    write_script(lab.folder, SCRIPT)
    start = (
        "%dist_launch --device cpu --track-memory --memory-limit 1=32MiB train.py ddp 512 history"
    )
    lab.create("memory.ipynb", f"%load_ext nbdist\n{start}\n%dist_continue", "%dist_memory")
    lab.run("%load_ext", "%dist_memory")
    cell = lab.page.locator(".jp-CodeCell").nth(1)
    expect(cell.locator(".memory-parts")).to_contain_text("optimizer state")
    expect(cell.locator(".verdict")).to_contain_text("self.history.append")
    expect(cell.locator(".plain-bars")).to_contain_text(["first_backward", "The largest modules"])
    expect(lab.saved_copy.get_by_text("anywidget in the Jupyter server's")).to_be_visible()
    expect(lab.saved_copy.locator(".status")).to_contain_text("FINISHED")
    expect(lab.page.get_by_text("AnyModel").locator("visible=true")).to_have_count(0)

    install()
    lab.save()
    lab.reload()
    expect(lab.dashboard).to_contain_text("FINISHED")
    cell.scroll_into_view_if_needed()
    expect(cell.locator(".barlayer .point").first).to_be_attached()
    expect(cell.locator(".treemaplayer").last).to_contain_text("activations")
