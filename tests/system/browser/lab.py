"""A real JupyterLab or Notebook 7 on loopback, driven through a real Chromium."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
import venv
from contextlib import contextmanager, suppress
from pathlib import Path

import nbformat

from tests import ports

PATIENCE_MS = 180_000  # a wait ends when its condition holds; this only bounds a failure

CHROMIUM_NAMES = ("chromium", "chromium-browser", "google-chrome")
CHROMIUM_FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]
SETTINGS = {  # all others are the defaults, as users have them
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
}
PANEL = "window.jupyterapp?.shell.currentWidget"


def find_chromium():
    return next(filter(None, map(shutil.which, CHROMIUM_NAMES)), None)


def server_environment(prefix):
    """Jupyter and its widgets, as links to ours. Only its kernel has nbdist, torch and plotly."""
    venv.create(prefix, symlinks=True)
    packages = Path(sysconfig.get_path("purelib")).relative_to(sys.prefix)
    for folder in (packages, "share/jupyter/labextensions", "share/jupyter/lab", "etc/jupyter"):
        (prefix / folder).mkdir(parents=True, exist_ok=True)
        for entry in Path(sys.prefix, folder).iterdir():
            if not any(name in entry.name for name in ("nbdist", "torch", "plotly")):
                (prefix / folder / entry.name).symlink_to(entry)
    kernel = prefix / "share/jupyter/kernels/python3/kernel.json"
    kernel.parent.mkdir(parents=True)
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    kernel.write_text(json.dumps({"argv": argv, "display_name": "Python 3", "language": "python"}))
    return prefix / "bin" / "python"


@contextmanager
def serve(folder, home, python=sys.executable):
    """Serve `folder`, with all of Jupyter's own files under `home`. Yields the URL and token."""
    for name, values in SETTINGS.items():
        file = home / "settings" / f"{name}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(values))
    config = home / "jupyter_config_dir" / "jupyter_server_config.py"
    config.parent.mkdir()
    config.write_text(f"import runpy\nrunpy.run_path({ports.__file__!r})['use_for_kernels']()\n")
    token = secrets.token_hex(16)
    places = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    environment = {
        **os.environ,
        **{name: str(home / name.lower()) for name in places},
        "JUPYTERLAB_SETTINGS_DIR": str(home / "settings"),
        "JUPYTERLAB_WORKSPACES_DIR": str(home / "workspaces"),
        "JUPYTER_TOKEN": token,
    }
    options = [
        *("--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"),
        "--LabApp.expose_app_in_browser=True",
        "--JupyterNotebookApp.expose_app_in_browser=True",
        "--LabApp.extension_manager=readonly",
        "--ServerApp.jpserver_extensions=jupyter_lsp=False",
    ]
    with (home / "lab.log").open("w") as log:
        command = [python, "-m", "jupyterlab", *options]
        server = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
    try:
        yield f"http://127.0.0.1:{record_of(server, home)['port']}", token
    finally:
        server.terminate()
        server.wait(60)


def record_of(server, home):
    """A server's port and token, once it listens. It writes them down before it does."""
    record = home / "jupyter_runtime_dir" / f"jpserver-{server.pid}.json"
    while server.poll() is None:
        with suppress(FileNotFoundError, json.JSONDecodeError, ConnectionRefusedError):
            details = json.loads(record.read_text())
            socket.create_connection(("127.0.0.1", details["port"])).close()
            return details
        time.sleep(0.1)
    raise RuntimeError((home / "lab.log").read_text())


class Lab:
    """One browser tab, with one notebook open. Files go in `folder`."""

    def __init__(self, page, folder, url, token, *, notebook7=False):
        self.page, self.folder, self._url, self._token = page, folder, url, token
        self._notebook7 = notebook7
        page.set_default_timeout(PATIENCE_MS)
        page.on("dialog", lambda dialog: dialog.accept())  # "leave this page?"

    @property
    def dashboard(self):
        """The live widget, as opposed to its saved copy."""
        return self.page.locator(".nbdist:has(button[data-action])").first

    @property
    def saved_copy(self):
        return self.page.locator("[data-nbdist-copy]").last

    def create(self, name, *cells):
        kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
        code = [nbformat.v4.new_code_cell(cell) for cell in cells]
        notebook = nbformat.v4.new_notebook(cells=code, metadata={"kernelspec": kernel})
        nbformat.write(notebook, self.folder / name)
        self.open(name)

    def open(self, name):
        view = f"lab/workspaces/{secrets.token_hex(4)}/tree"  # or earlier notebooks would reopen
        if self._notebook7:
            view = "notebooks"
        self.page.goto(f"{self._url}/{view}/{name}?token={self._token}")
        self._wait_for_kernel()

    def reload(self):
        self.page.reload()
        self._wait_for_kernel()

    def start(self, source):
        """Start the first code cell that contains `source`, and do not wait for it."""
        self.page.evaluate(
            f"""source => {{
                const notebook = {PANEL}.content;
                const holds = ({{model}}) =>
                    model.type === "code" && model.sharedModel.getSource().includes(source);
                if (!notebook.widgets.some(holds)) throw new Error(`no cell has ${{source}}`);
                notebook.activeCellIndex = notebook.widgets.findIndex(holds);
                window.running = window.jupyterapp.commands.execute("notebook:run-cell");
            }}""",
            source,
        )

    def finish(self):
        self.page.evaluate("window.running.then(() => null)")

    def run(self, *sources):
        for source in sources:
            self.start(source)
            self.finish()

    def command(self, name, **arguments):
        execute = "([name, args]) => window.jupyterapp.commands.execute(name, args).then(() => 0)"
        self.page.evaluate(execute, [name, arguments])

    def click(self, button):
        self.dashboard.get_by_role("button", name=button, exact=True).click()

    def save(self):
        self.page.evaluate(f"{PANEL}.context.save().then(() => null)")

    def restart_kernel(self):
        self.page.evaluate(f"{PANEL}.sessionContext.restartKernel().then(() => null)")

    def end_kernels(self):
        headers = {"Authorization": f"token {self._token}"}
        sessions = f"{self._url}/api/sessions"
        self.page.goto("about:blank")
        for session in self.page.request.get(sessions, headers=headers).json():
            self.page.request.delete(f"{sessions}/{session['id']}", headers=headers)

    def _wait_for_kernel(self):
        self.page.wait_for_function(f"{PANEL}?.sessionContext?.session?.kernel?.status === 'idle'")
