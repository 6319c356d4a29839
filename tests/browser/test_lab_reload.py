"""What a reloaded page still shows and takes, and what a card says of prompts and waits."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.support.kernel import eventually

pytestmark = pytest.mark.browser


def test_reloaded_card_shows_bars_and_output_and_takes_answers(new_lab, folder, home):
    lab = new_lab()
    lab.open_notebook(
        "%%train --name talk\nfrom tqdm.auto import trange\nfrom jupyter_trainer import this_job\n"
        "for i in trange(3, desc='fit'):\n    this_job.report(loss=i)\n"
        "    if i == 1: name = input('Name? '); print('hello', name); breakpoint()\n"
        "import getpass; word = getpass.getpass('Word? ')",
        "print(name, word[::-1])",
        "%%train --name stopped\ninput('Never? ')",
        "print(input('Plain? '))",
    )
    cell = lab.start(1)
    card = cell.get_by_role("region", name="Job talk")
    expect(cell.locator(".jp-Stdin-prompt")).to_have_text("Name?")
    expect(card.get_by_role("status")).to_have_text("Waiting for input")
    expect(card.get_by_role("textbox")).to_have_count(0)
    expect(cell.locator(".widget-hbox")).to_contain_text("fit")
    lab.page.evaluate("jupyterapp.shell.currentWidget.context.save()")
    lab.await_saved('"notebook:demo.ipynb"]')
    lab.reload()

    expect(card.get_by_role("log")).to_contain_text("fit:")
    expect(cell.get_by_text("widget").filter(visible=True)).to_have_count(0)
    lab.page.screenshot(path=folder.parent / "asked.png")
    assert "no longer asks" in lab.server.call("jobs/talk/answer", "POST", 409, {"ticket": "0", "text": ""})["message"]
    card.get_by_label("Name?").press_sequentially("Ada\n")
    expect(card.get_by_role("log")).to_contain_text("hello Ada")
    expect(card.get_by_role("status")).to_have_text(re.compile("Paused in .*c continues"))
    card.get_by_label("(Pdb)").press_sequentially("c\n")
    expect(card.get_by_role("log")).to_contain_text("3/3")
    card.get_by_label("Word?").press_sequentially("open sesame\n")
    expect(card).to_have_attribute("data-status", "Complete")
    expect(lab.start(2).locator(".jp-OutputArea")).to_have_text("Ada emases nepo")
    assert not [path for path in home.rglob("*") if path.is_file() and b"open sesame" in path.read_bytes()]
    expect(card).to_contain_text("The cell's own output stops short")
    lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    lab.reload()
    expect(card.get_by_role("log")).to_contain_text("hello Ada")
    expect(cell.get_by_text("widget").filter(visible=True)).to_have_count(0)
    lab.finish(lab.start(0))

    cell = lab.start(3)
    expect(cell.locator(".jp-Stdin-input")).to_be_visible()
    cell.get_by_role("button", name="Stop").click()
    expect(lab.finish(cell).locator(".jp-Stdin-input")).to_be_hidden()
    lab.start(4).locator(".jp-Stdin-input").press_sequentially("yes\n")
    expect(lab.finish(lab.cell(4)).locator(".jp-RenderedText").last).to_have_text("yes")


@pytest.mark.thorough
def test_sweep_and_session_tell_of_their_waits_and_ends(new_lab, folder, home, cli):
    lab = new_lab()
    page, waits = lab.page, "import os, time\nwhile not os.path.exists('go'): time.sleep(0.05)"
    lab.open_notebook(
        f"%%train --name grid --sweep n=[1, 0] --max-parallel 1\n{waits}\nx = 1 / n",
        "%%train --name made --session s --keep-above 1k\nimport os, time\nclass Slow(list):\n"
        "    def __reduce__(self):\n        while os.path.exists('hold'): time.sleep(0.05)\n"
        "        return list, (self[:],)\nbig = Slow([7] * 900)",
        "%train fetch big",
    )
    lab.start(1)
    sidebar = lab.sidebar()
    expect(sidebar.get_by_role("listitem").filter(has_text="grid-t1")).to_contain_text("Running")
    sidebar.get_by_role("button", name="grid-t2").click()
    tab = page.locator(".jt-tab:visible")
    tab.get_by_role("tab", name="Events").click()
    expect(tab.get_by_role("row")).to_have_text([re.compile("Sent"), re.compile("Waiting for its turn")])
    eventually(lambda: lab.server.call("jobs/grid-t1")["duration_s"] > 0)
    assert lab.server.call("jobs/grid-t2")["duration_s"] == 0
    (folder / "go").touch()
    page.locator(".jp-Notification-Status").click()
    notices = page.locator(".jp-Notification-List-Item")
    expect(notices).to_have_text([re.compile("Sweep grid has ended: 1 complete, 1 failed.")])
    notices.get_by_role("button", name="Compare").click()
    expect(tab.get_by_role("rowheader")).to_have_text(["grid-t1", "grid-t2"])
    lab.await_saved('"current": "jupyter-trainer-comparison')
    lab.reload()
    expect(tab.get_by_role("rowheader")).to_have_text(["grid-t1", "grid-t2"])

    lab.command("docmanager:open", path="demo.ipynb")
    lab.finish(lab.start(2))
    (folder / "hold").touch()
    lab.start(3)
    eventually(lambda: list(home.glob("jobs/fetch-*/job.json")))
    assert [job["name"] for job in lab.server.call("jobs")["jobs"]] == ["made", "grid-t2", "grid-t1"]
    assert {job["name"] for job in json.loads(cli("list", "--json"))} == {"made", "grid-t2", "grid-t1"}
    session = lab.sidebar().get_by_role("region", name="Session s")
    expect(session).to_contain_text("Running")
    session.get_by_role("button", name="End").click()
    expect(page.get_by_role("dialog")).to_contain_text("A cell is running in it, and would be killed.")
    page.get_by_role("button", name="Discard").click()
    expect(session).to_have_count(0)


def test_fetch_works_in_a_new_kernel_and_says_what_it_replaces(new_lab):
    lab = new_lab()
    lab.open_notebook(
        "%%train --session s --keep-above 1k\nimport numpy\nbig = numpy.full(500_000, 7); pair = [big, big + 1]",
        "big = 'mine'",
        "int(big[0]), _before_pull",
    )
    lab.finish(lab.start(1))
    session = lab.sidebar().get_by_role("region", name="Session s")
    expect(session.locator(".jt-dim")).to_contain_text(["big4.0 MB", "pair8.0 MB, 4.0 MB of it in big"])
    lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    lab.finish(lab.start(2))
    session.get_by_role("button", name="Fetch").click()
    expect(session).to_contain_text("Replacing the notebook's big.")
    expect(lab.start(3).locator(".jp-OutputArea")).to_contain_text("(7, {'big': 'mine'})")
