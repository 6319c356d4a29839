"""JupyterLab's own debugger, driving a job."""

import json

import pytest
from playwright.sync_api import expect

from tests.support.editor import Editor

pytestmark = pytest.mark.browser


@pytest.mark.backends("kubernetes")
@pytest.mark.thorough
def test_gutter_breakpoint_stops_the_job(new_lab, folder):
    (folder / "beside.py").write_text("def double(n):\n    twice = n * 2\n    return twice\n")
    lab = new_lab()
    lab.open_notebook(
        "import beside\ndef helper(n):\n    more = n + 1\n    return beside.double(more)",
        "%%train\nprint('ordinary')",
        "%%train --debug\nstart = 20\nanswer = helper(start)\nprint('end')",
        "mine = answer + 1\nprint(mine)",
    )
    page = lab.page
    stack, variables = page.locator(".jp-DebuggerCallstack-body li"), page.locator(".jp-DebuggerVariables-body").first

    def step(command, *frames):
        lab.command(f"debugger:{command}")
        expect(stack).to_contain_text(list(frames))
        expect(stack).to_have_count(len(frames))

    lab.switch_debugger_on()
    lab.finish(lab.start(1))
    expect(lab.finish(lab.start(2)).locator(".jp-RenderedText[data-mime-type$=stdout]")).to_have_text("ordinary")
    lab.set_breakpoint(3, 3)
    lab.start(3)
    expect(lab.cell(3).locator(".jp-DebuggerEditor-highlight")).to_have_text("answer = helper(start)")
    expect(variables).to_contain_text("start")
    step("stepIn", "helper", "<module>")
    expect(lab.cell(1).locator(".jp-DebuggerEditor-highlight")).to_have_text("    more = n + 1")
    step("next", ":4", ":3")
    expect(variables).to_contain_text("more")
    step("stepIn", "double", "helper", "<module>")
    lab.evaluate_in_debugger("n = 50")
    lab.command("debugger:continue")
    lab.command("docmanager:open", path="demo.ipynb")
    expect(lab.finish(lab.cell(3)).locator(".jp-RenderedText[data-mime-type$=stdout]")).to_have_text("end")
    expect(lab.cell(3).locator("[data-mime-type$=stderr]")).to_have_count(0)

    lab.set_breakpoint(4, 2)
    lab.start(4)
    expect(lab.cell(4).locator(".jp-DebuggerEditor-highlight")).to_have_text("print(mine)")
    lab.command("debugger:continue")
    expect(lab.finish(lab.cell(4)).locator(".jp-OutputArea")).to_have_text("101")


def test_running_cell_is_attached_to_by_the_button_and_by_the_gutter(new_lab, folder):
    lab = new_lab()
    loop = "import time\nrounds = 0\nwhile rounds >= 0:\n    rounds += 1; time.sleep(0.05)"
    lab.open_notebook(f"%%train --background\n{loop}", "%train attach")
    lab.switch_debugger_on()
    lab.finish(lab.start(1))
    lab.start(2).get_by_role("button", name="Debug").click()
    dialog = lab.page.get_by_role("dialog")
    dialog.get_by_role("button", name="Add to launch.json").click()
    expect(dialog).to_contain_text(f"is in {folder}/.vscode/launch.json")
    dialog.get_by_role("button", name="Close").click()
    (config,) = json.loads((folder / ".vscode/launch.json").read_text())["configurations"]
    editor = Editor(config, {config["pathMappings"][0]["localRoot"]: [5]})
    editor.stopped()
    editor.detach()

    lab.set_breakpoint(1, 5)
    expect(lab.cell(1).locator(".jp-DebuggerEditor-highlight")).to_contain_text("rounds += 1")
    lab.evaluate_in_debugger("rounds = -9")
    lab.page.locator(".jp-DebuggerBugButton").click()
    expect(lab.finish(lab.cell(2)).get_by_role("region")).to_have_attribute("data-status", "Complete")
