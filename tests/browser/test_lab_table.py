"""The table of runs, in JupyterLab."""

import json
import re
from datetime import datetime

import pytest
from playwright.sync_api import expect

from tests.support.events import WRITE, scalar
from tests.support.kernel import eventually
from tests.support.many_runs import multiply

pytestmark = pytest.mark.browser
MARKUP = "<img src=x onerror=alert(1)>"
CELL = "\nimport net\nfor step in range(9): this_job.report(step, loss=decay(lr, step))\nscore = net.WIDTH * lr"


def test_two_runs_show_curves_and_code_and_are_pulled_run_again_and_deleted(new_lab, folder):
    lab = new_lab()
    page = lab.page
    (folder / "net.py").write_text("WIDTH = 10\n")
    lab.open_notebook(
        "import net; from jupyter_trainer import this_job\nlr = 0.1\ndef decay(lr, step):\n    return (1 - lr) ** step",
        f"%%train --name first{CELL}",
        f"lr = 0.2\ndef decay(lr, step):\n    return (1 - lr) ** step / 2  # {MARKUP}\n"
        "open('net.py', 'w').write('WIDTH = 300'); import importlib; importlib.reload(net)",
        f"%%train --name second{CELL}",
        f"%%train --name live{WRITE}write({scalar('written', 1, 0.125)})\n"
        f"while not os.path.exists('go'): time.sleep(0.05)\nwrite({scalar('written', 2, 0.5)})",
        "%train compare first second",
        "print(score)",
    )
    for number in (1, 2, 3, 4):
        lab.finish(lab.start(number))
    lab.start(5)
    lab.sidebar().get_by_title("Show the table of runs").click()
    grid, ticked = page.get_by_role("grid", name="Runs"), page.get_by_role("region", name="Ticked runs")
    expect(grid.get_by_role("rowheader")).to_have_text(["live", "second", "first"])
    live, second, first = (grid.get_by_role("row").filter(has_text=name) for name in ("live", "second", "first"))
    expect(first).to_have_text(re.compile(r"first\d{4}-\d\d-\d\d \d\d:\d\ddemo.ipynbComplete\d+s\w{6}0\.43047.0\.1"))
    expect(live).to_have_text(re.compile(r"Running.*0\.125"))
    (folder / "go").touch()
    expect(live).to_have_text(re.compile(r"Complete.*0\.5"))

    second.get_by_role("checkbox").check()
    first.get_by_role("checkbox").check()
    expect(ticked.locator("[data-run]")).to_have_count(2)
    expect(ticked.get_by_role("note")).to_have_text("The code differs between these runs: decay, module net.")
    changes = ticked.get_by_role("region", name="Changes from first to second")
    expect(changes.get_by_role("row").last).to_have_text("lr0.10.2")
    expect(changes.locator("pre del")).to_have_text(["- return (1 - lr) ** step", "-WIDTH = 10"])
    expect(changes.locator("pre ins")).to_have_text([f"+ return (1 - lr) ** step / 2 # {MARKUP}", "+WIDTH = 300"])
    assert not page.locator("img[src=x]").count()
    page.screenshot(path=folder.parent / "light.png")
    lab.go_dark()
    page.screenshot(path=folder.parent / "dark.png")

    first.get_by_role("button", name="Pull").click()
    expect(page.locator(".jt-outcome")).to_contain_text(re.compile("In demo.ipynb: .*Pulled from job first", re.DOTALL))
    lab.command("docmanager:open", path="demo.ipynb")
    expect(lab.start(7).locator(".jp-OutputArea")).to_have_text("1.0")
    expect(lab.start(6).get_by_role("note")).to_contain_text("The code differs")
    page.screenshot(path=folder.parent / "cell.png")
    lab.open_notebook(name="other.ipynb")
    lab.command("jupyter-trainer:show-runs")
    first.get_by_role("button", name="Pull").click()
    expect(page.get_by_role("dialog")).to_contain_text("Pull first into other.ipynb?It was started from demo.ipynb.")
    page.get_by_role("button", name="Cancel").click()

    page.evaluate("jupyterapp.serviceManager.sessions.shutdownAll()")
    second.get_by_role("button", name="Run again").click()
    expect(page.get_by_text("Job second runs again as second-2.")).to_be_visible()
    expect(grid.get_by_role("row").filter(has_text="second-2")).to_have_text(re.compile(r"Complete.*0\.083886"))
    ticked.get_by_role("button", name="Delete").click()
    expect(page.get_by_role("dialog")).to_contain_text("They are second, first.")
    page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    expect(grid.get_by_role("rowheader")).to_have_text(["second-2", "live"])
    expect(ticked).to_be_hidden()


def test_best_of_many_runs_is_found_by_keyboard_and_outlasts_a_reload(new_lab, cli, home, folder):
    cli("submit", "--name", "model", "true")
    eventually(lambda: "Complete" in cli("list"))
    losses = multiply(home / "jobs/model", 600, steps=10)
    cli("delete", "model")
    lab = new_lab()
    page, keys = lab.page, lab.page.keyboard
    page.locator(".jp-LauncherCard").filter(has_text="Training Runs").click()
    grid, ticked = page.get_by_role("grid", name="Runs"), page.get_by_role("region", name="Ticked runs")
    names, amount = grid.get_by_role("rowheader"), page.locator(".jt-filters").get_by_role("status")
    expect(amount).to_have_text("600 runs")
    assert names.count() < 60
    expect(grid).to_be_focused()
    keys.press("End")
    expect(grid.get_by_text("run-599")).to_be_in_viewport(ratio=1)
    grid.get_by_role("button", name="loss").press("Enter")
    expect(names.first).to_have_text(min(losses, key=losses.get))
    page.screenshot(path=folder.parent / "many.png")
    page.get_by_role("button", name="Columns").click()
    page.get_by_label("config.setting3", exact=True).check()
    page.screenshot(path=folder.parent / "columns.png")
    keys.press("Escape")

    now = datetime.now()
    days = {name: (now.date() - datetime.fromtimestamp(created(home, name)).date()).days for name in losses}
    wanted = [f"run-{n}" for n in range(0, 600, 3) if n % 10 != 9 and days[f"run-{n}"] == 1]
    wanted.sort(key=losses.get)
    page.get_by_label("Dates").select_option("Yesterday")
    page.get_by_label("Filter the runs").press_sequentially("RESNET -failed loss < 9")
    expect(names).to_have_text(wanted)
    for key in ("ArrowDown", "Home", "Space", "Shift+ArrowDown", "Shift+ArrowDown"):
        keys.press(key)
    expect(ticked.locator("[data-run]")).to_have_count(6)
    expect(ticked.get_by_role("note")).to_have_count(0)
    page.screenshot(path=folder.parent / "three.png")

    lab.await_saved(f"{int(wanted[2].removeprefix('run-')):016x}")
    lab.await_saved('jupyter-trainer-table:jupyter-trainer-table"]')
    lab.reload()
    expect(names).to_have_text(wanted)
    expect(grid.get_by_role("button", name="config.setting3")).to_be_visible()
    expect(ticked).to_contain_text("3 runs ticked")
    page.evaluate("jupyterapp.shell.currentWidget.close()")
    keys.press("Control+Shift+C")
    keys.type("Show Table of Runs")
    keys.press("Enter")
    expect(amount).to_have_text("600 runs")
    expect(grid).to_be_focused()
    keys.press("ArrowDown")
    keys.press("Delete")
    page.get_by_role("dialog").get_by_role("button", name="Delete").press("Enter")
    expect(amount).to_have_text("599 runs")
    expect(grid).to_be_focused()
    keys.press("Enter")
    expect(page.get_by_role("region", name="Job run-2")).to_be_visible()


def created(home, name):
    return json.loads((home / "jobs" / name / "job.json").read_text())["created"]
