"""The `lab` fixture. Tests that use it carry the marker `browser`."""

import pytest

from tests.system.browser.lab import (
    CHROMIUM_FLAGS,
    PATIENCE_MS,
    Lab,
    find_chromium,
    serve,
    server_environment,
)


@pytest.fixture(scope="package")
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


@pytest.fixture(scope="package")
def lab_server(chromium, tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebooks")
    with serve(folder, tmp_path_factory.mktemp("jupyter")) as (url, token):
        yield folder, url, token


@pytest.fixture(scope="package")
def browser_window(chromium):
    """Shared, so that later tests find JupyterLab's scripts in its cache."""
    return chromium.new_context(viewport={"width": 1400, "height": 1100})


@pytest.fixture(scope="package")
def server_prefix(tmp_path_factory):
    return tmp_path_factory.mktemp("server")


@pytest.fixture(scope="package")
def other_server(chromium, server_prefix, tmp_path_factory):
    folder, python = tmp_path_factory.mktemp("notebooks"), server_environment(server_prefix)
    with serve(folder, tmp_path_factory.mktemp("jupyter"), python) as (url, token):
        yield folder, url, token


@pytest.fixture
def lab(request, browser_window):
    """JupyterLab, in the kernel's environment. A parameter picks another."""
    front_end, _, elsewhere = getattr(request, "param", "JupyterLab").partition(" in ")
    if front_end == "Notebook 7":
        pytest.importorskip("notebook", reason="needs Notebook 7")
    server = request.getfixturevalue("other_server" if elsewhere else "lab_server")
    tab = Lab(browser_window.new_page(), *server, notebook7=front_end == "Notebook 7")
    yield tab
    tab.end_kernels()
    tab.page.close()
