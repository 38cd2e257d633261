"""The `lab` fixture. Tests that use it carry the marker `browser`."""

import pytest

from tests.system.browser.lab import CHROMIUM_FLAGS, PATIENCE_MS, Lab, find_chromium, serve


@pytest.fixture(scope="module")
def chromium():
    playwright = pytest.importorskip("playwright.sync_api", reason="needs Playwright")
    path = find_chromium()
    if path is None:
        pytest.skip("needs Chromium on PATH")
    playwright.expect.set_options(timeout=PATIENCE_MS)
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=path, args=CHROMIUM_FLAGS)
        yield browser
        browser.close()


@pytest.fixture(scope="module")
def lab_server(chromium, tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebooks")
    with serve(folder, tmp_path_factory.mktemp("jupyter")) as (url, token):
        yield folder, url, token


@pytest.fixture(scope="module")
def browser_window(chromium):
    """Shared, so that later tests find JupyterLab's scripts in its cache."""
    return chromium.new_context(viewport={"width": 1400, "height": 1100})


@pytest.fixture
def lab(browser_window, lab_server):
    tab = Lab(browser_window.new_page(), *lab_server)
    yield tab
    tab.end_kernels()
    tab.page.close()
