"""Drives a JupyterLab of our own, on loopback, in Chromium."""

import contextlib
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

import nbformat
import psutil
from playwright.sync_api import expect, sync_playwright

PATIENCE = 300_000  # In milliseconds: torch.compile takes minutes on a busy machine.
_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none", "autoClosingBrackets": False},
    "codemirror-extension/plugin": {"defaultConfig": {"cursorBlinkRate": 0}},
}
# Without a GPU, each frame of an animation costs the CPU that the kernel under test needs.
_NO_ANIMATION = "* { animation: none !important; transition: none !important }"


class Notebook:
    def __init__(self, page, server):
        self.page, self.server = page, server
        self.hosts, self.received = set(), 0
        page.set_default_timeout(PATIENCE)
        page.on("request", lambda request: self.hosts.add(urlsplit(request.url).hostname))
        page.on("websocket", lambda socket: socket.on("framereceived", self._count))

    def _count(self, frame):
        self.received += len(frame)

    def cell(self, text):
        return self.page.locator(
            ".jp-CodeCell", has=self.page.locator(".cm-content", has_text=text)
        )

    def start(self, cell, source=None):
        editor = cell.locator(".cm-content")
        editor.focus()
        if source is not None:
            self.page.keyboard.press("Control+a")
            self.page.keyboard.insert_text(source)
        self.page.keyboard.press("Control+Enter")

    def run(self, cell, source=None, may_fail=False):
        prompt = cell.locator(".jp-InputPrompt")
        before = prompt.text_content()
        self.start(cell, source)
        prompt.filter(has_text=re.compile(r"\d"), has_not_text=before).wait_for()
        errors = cell.locator(
            "[data-mime-type='application/vnd.jupyter.stderr']", has_text="Traceback"
        )
        assert may_fail or not errors.all_text_contents()

    @property
    def code_cells(self):
        return self.page.locator(".jp-CodeCell").all()

    def lab(self, index=0):
        return Lab(
            self.page.locator(".workbench-panel", has=self.page.locator(".workbench-verdict")).nth(
                index
            )
        )


class Lab:
    """It waits with `wait_for`, which polls twice as often as `expect`."""

    def __init__(self, root):
        self.root, self.verdict = root, root.locator(".workbench-verdict")

    def says(self, words):
        self.verdict.filter(has_text=re.compile(re.escape(words))).wait_for()

    def fill(self, label, text):
        box = self.root.get_by_label(label, exact=True)
        box.fill(text)
        box.press("Enter")

    def shows(self, words):
        self.root.get_by_text(words).filter(visible=True).first.wait_for()

    def rests(self):
        self.root.locator("button", has_text="Run again").wait_for()

    def choose(self, label, option):
        self.root.get_by_label(label, exact=True).select_option(label=option)

    def press(self, label):
        self.root.get_by_role("button", name=label).click()

    def open(self, tab):
        self.root.get_by_role("tab", name=tab).click()

    @property
    def plot(self):
        return self.root.locator(".js-plotly-plot").filter(visible=True).first

    def photograph(self, name):
        """`make screenshots` keeps one of each panel, to be looked at."""
        if folder := os.environ.get("SCREENSHOTS"):
            self.root.page.wait_for_timeout(700)
            self.root.screenshot(path=Path(folder, f"{name}.png"))

    def plotted(self):
        return self.plot.evaluate("plot => JSON.stringify(plot.data[0].z.bdata)")


def write_notebook(path, *sources):
    cells = [nbformat.v4.new_code_cell(source) for source in sources]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), path)


@contextlib.contextmanager
def opened(path: Path, theme="JupyterLab Light", **environment):
    """The notebook's folder is on the path of its workers too, as an installed package is."""
    home, token = path.parent / ".jupyter", secrets.token_hex()
    for name, values in (_SETTINGS | {"apputils-extension/themes": {"theme": theme}}).items():
        file = home / "settings" / "@jupyterlab" / f"{name}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(values))
    environment = os.environ | environment
    search_path = [str(path.parent), *filter(None, [environment.get("PYTHONPATH")])]
    environment |= {
        "PYTHONPATH": os.pathsep.join(search_path),
        "JUPYTERLAB_SETTINGS_DIR": str(home / "settings"),
        "JUPYTERLAB_WORKSPACES_DIR": str(home / secrets.token_hex(4)),
        "JUPYTER_RUNTIME_DIR": str(home / token),
        "JUPYTER_TOKEN": token,
    }
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"]
    options += ["--LabApp.extension_manager=readonly", "--LabApp.news_url=None"]
    options += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    command = [sys.executable, "-m", "jupyterlab", *options]
    server = psutil.Popen(command, cwd=path.parent, env=environment, stderr=subprocess.DEVNULL)
    try:
        while not (
            ports := [c.laddr.port for c in server.net_connections() if c.status == "LISTEN"]
        ):
            assert server.poll() is None
            time.sleep(0.1)
        with sync_playwright() as playwright:
            installed = shutil.which("chromium") or shutil.which("google-chrome")
            browser = playwright.chromium.launch(executable_path=installed, args=["--disable-gpu"])
            notebook = Notebook(browser.new_page(viewport={"width": 1280, "height": 1100}), server)
            notebook.page.goto(f"http://127.0.0.1:{ports[0]}/lab/tree/{path.name}?token={token}")
            notebook.page.get_by_text("| Idle").wait_for()
            count = sum(cell.cell_type == "code" for cell in nbformat.read(path, 4).cells)
            editors = notebook.page.locator(".jp-CodeCell .cm-content")
            expect(editors).to_have_count(count, timeout=PATIENCE)  # Drawn a few at a time.
            notebook.page.add_style_tag(content=_NO_ANIMATION)
            notebook.page.keyboard.press("Control+b")  # Folds the file browser away.
            yield notebook
    finally:
        for process in (*server.children(recursive=True), server):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        server.wait()
