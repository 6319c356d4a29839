"""JupyterLab in Chromium, driven as a user would."""

import re
import shutil

import nbformat
from playwright.sync_api import expect

from tests.support.kernel import eventually
from tests.support.server import fetch

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]
expect.set_options(timeout=60_000)


class Lab:
    def __init__(self, browser, server, folder, **context):
        self.server, self.folder = server, folder
        self.page = browser.new_context(
            **{"viewport": {"width": 1280, "height": 900}, "reduced_motion": "reduce"} | context
        ).new_page()
        self.page.set_default_timeout(60_000)
        self.errors = []
        self.page.on("pageerror", lambda error: self.errors.append(error.stack))
        server.open_in(self.page)
        self.await_start()

    def await_start(self):
        self.page.wait_for_function("window.jupyterapp")
        self.page.evaluate("jupyterapp.restored")
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def command(self, name, **arguments):
        """Without waiting for it, as it may open a dialog."""
        self.page.evaluate("([name, args]) => void jupyterapp.commands.execute(name, args)", [name, arguments])

    def open_notebook(self, *sources, name="demo.ipynb"):
        """With the extension loaded by a first cell, number 0."""
        cells = [nbformat.v4.new_code_cell(source) for source in ("%load_ext jupyter_trainer", *sources)]
        kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
        nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), self.folder / name)
        self.command("docmanager:open", path=name)
        self.page.wait_for_function("name => jupyterapp.shell.currentWidget?.sessionContext?.path === name", arg=name)
        self.page.wait_for_function("jupyterapp.shell.currentWidget?.sessionContext?.kernelDisplayStatus === 'idle'")
        self.finish(self.start(0))

    def cell(self, number):
        return self.page.locator(".jp-NotebookPanel:not(.lm-mod-hidden) .jp-CodeCell").nth(number)

    def start(self, number):
        """In one step: unlike a click, this moves no focus, so a card that takes it would make its own cell active."""
        # A notebook is shown a moment before it becomes the current tab.
        self.page.wait_for_function("jupyterapp.shell.currentWidget?.content?.activeCell")
        self.page.evaluate(
            """number => {
                jupyterapp.shell.currentWidget.content.activeCellIndex = number;
                void jupyterapp.commands.execute('notebook:run-cell');
            }""",
            number,
        )
        return self.cell(number)

    def finish(self, cell):
        expect(cell.locator(".jp-InputPrompt")).to_have_text(re.compile(r"\[\d+\]"))
        return cell

    def switch_debugger_on(self):
        self.page.locator(".jp-DebuggerBugButton:visible").click()
        expect(self.cell(0).locator(".cm-breakpoint-gutter").first).to_be_visible()

    def set_breakpoint(self, number, line):
        before = self.page.locator(".jp-DebuggerBreakpoint").count()
        row = self.cell(number).locator(".cm-line").nth(line - 1)
        row.scroll_into_view_if_needed()
        gutter, box = self.cell(number).locator(".cm-breakpoint-gutter").first.bounding_box(), row.bounding_box()
        self.page.mouse.click(gutter["x"] + gutter["width"] / 2, box["y"] + box["height"] / 2)
        expect(self.page.locator(".jp-DebuggerBreakpoint")).to_have_count(before + 1)

    def evaluate_in_debugger(self, code):
        """As its Evaluate button does, whose own form differs between releases."""
        self.page.evaluate(
            """async code => {
                const plugins = (jupyterapp.pluginRegistry ?? jupyterapp)._plugins;
                await plugins.get('@jupyterlab/debugger-extension:service').service.evaluate(code);
            }""",
            code,
        )

    def reload(self):
        self.page.goto(f"{self.server.url}lab")
        self.await_start()

    def await_saved(self, text):
        """Wait until the workspace on the server has that text. JupyterLab saves it a moment after each change."""
        login = {"Authorization": f"token {self.server.token}"}
        eventually(lambda: text.encode() in fetch(f"{self.server.url}lab/api/workspaces/default", headers=login)[1])

    def go_dark(self):
        self.page.evaluate("jupyterapp.commands.execute('apputils:change-theme', {theme: 'JupyterLab Dark'})")
        expect(self.page.locator("body")).to_have_attribute("data-jp-theme-light", "false")
        self.await_start()

    def sidebar(self):
        self.command("jupyter-trainer:show-jobs")
        return self.page.get_by_role("region", name="Training Jobs")
