"""Cards and the sidebar, in real JupyterLab and real Chromium, under a base URL."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.support.backends import leftovers, selector
from tests.support.events import WRITE, scalar
from tests.support.kernel import eventually

pytestmark = pytest.mark.browser
SLEEP = "import time; time.sleep(600)"
MARKUP = "<img src=x onerror=alert(1)>"


def test_cell_is_watched_stopped_and_saved(new_lab, folder):
    lab = new_lab()
    lab.open_notebook(
        f"%%train --nproc 2 --name live{WRITE}write({scalar('written', 1, 0.125)})\n"
        f"print('\\x1b[31mred\\x1b[0m {MARKUP}', this_job.rank); this_job.report(**{{'{MARKUP}': 0.5}})\n"
        "while not os.path.exists('go'): time.sleep(0.05)\n"
        "for i in range(3): print(f'\\rbar {i}', end=''); time.sleep(0.1)\n"
        "while not os.path.exists('more'): time.sleep(0.05)\nthis_job.report(afterwards=1); time.sleep(600)",
        "%%train --background --name late\nanswer = 42; print('made')",
        "print(answer + 1)",
    )
    card = lab.start(1).get_by_role("region", name="Job live")
    expect(card.get_by_role("figure")).to_have_count(2)
    expect(card.get_by_role("figure").filter(has_text=MARKUP)).to_contain_text("rank 1 0.5")
    expect(card).to_contain_text(re.compile(r"CPU \d.*Memory \d+ MiB"))
    expect(lab.cell(1).locator(".jt-stand-in")).to_be_hidden()
    expect(card.get_by_role("log")).to_have_count(0)
    expect(card.get_by_role("tab")).to_have_text(["Logs", "Metrics", "Instances", "Events"])

    card.get_by_role("tab", name="Logs").click()
    card.get_by_label("Instance", exact=True).select_option("1")
    expect(card.locator(".jt-line")).to_have_text([f"rank 1red {MARKUP} 1"])
    expect(card.get_by_text("red", exact=True)).to_have_css("color", "rgb(224, 80, 77)")
    (folder / "go").touch()
    expect(card.locator(".jt-line")).to_have_text([f"rank 1red {MARKUP} 1", "rank 1bar 2"])
    card.get_by_role("searchbox").press_sequentially("BAR")
    expect(card.locator(".jt-line")).to_have_count(1)
    assert not lab.page.locator("img[src=x]").count()

    card.get_by_role("button", name="TensorBoard").click()
    board = lab.page.frame_locator("iframe[src*='/user/ada/proxy/']")
    expect(board.locator("scalar-card").filter(has_text=MARKUP).locator("line-chart")).to_be_visible()
    expect(board.locator("runs-selector")).to_contain_text("live/logs/r1")
    (folder / "more").touch()
    expect(board.get_by_text("afterwards").first).to_be_attached()
    lab.command("docmanager:open", path="demo.ipynb")

    expect(lab.cell(1).locator(".jp-InputPrompt")).to_have_text("[*]:")
    card.get_by_role("button", name="Stop").click()
    expect(lab.finish(lab.cell(1))).to_contain_text("Job live was stopped")
    lab.page.get_by_role("button", name="Hide notification").click()

    card = lab.start(2).get_by_role("region", name="Job late")
    expect(card.get_by_role("log")).to_have_text("made")
    card.get_by_role("button", name="Pull").click()
    expect(card).to_contain_text("Pulled from job late: answer.")
    expect(lab.start(3).locator(".jp-OutputArea")).to_have_text("43")
    warm = lab.sidebar().get_by_role("region", name="Warm instances")
    expect(warm.locator(".jt-dim")).to_have_text([re.compile(r"local · Python\d+m left")])
    warm.get_by_role("button", name="End all").click()
    expect(warm).to_have_count(0)

    lab.page.evaluate("jupyterapp.shell.currentWidget.context.save()")
    assert (
        len(json.dumps([each["outputs"] for each in json.loads((folder / "demo.ipynb").read_text())["cells"]])) < 5000
    )
    lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    lab.page.evaluate("jupyterapp.shell.currentWidget.dispose()")
    lab.server.call("jobs/live", "DELETE")
    lab.command("docmanager:open", path="demo.ipynb")
    expect(lab.cell(1).get_by_text("Job live (local): Stopped after")).to_be_visible()
    lab.cell(2).scroll_into_view_if_needed()
    lab.cell(2).get_by_role("button", name="Open").click()
    expect(lab.page.locator(".jt-tab").get_by_role("log")).to_have_text("made")
    lab.command("docmanager:open", path="demo.ipynb")
    expect(lab.cell(2).get_by_role("region")).to_be_visible()
    expect(lab.cell(2).get_by_text("widget")).to_be_hidden()


@pytest.mark.backends("kubernetes")
def test_sidebar_runs_a_cluster_job_by_keyboard_with_no_kernel(new_lab, cli, home):
    lab = new_lab()
    page, sidebar = lab.page, lab.sidebar()
    expect(sidebar).to_contain_text("No jobs yet.")
    expect(sidebar.get_by_role("region", name="GPUs: This machine")).to_be_visible()
    cli("submit", "--name", "pod", "--gpus", "1", "--no-gpu-check", "seq 1000000; sleep 600")
    label = selector(home, "pod")
    row = sidebar.get_by_role("listitem")
    expect(row).to_contain_text(re.compile(r"pod\d+s agoRunning · kubernetes · 1 GPU"))
    expect(sidebar.get_by_role("region", name="namespace")).to_contain_text(re.compile("in this namespace: [1-4]"))

    page.keyboard.press("Control+Shift+C")
    page.keyboard.type("Show Jobs and GPUs")
    page.keyboard.press("Enter")
    expect(row.get_by_role("button").first).to_be_focused()
    page.keyboard.press("Enter")
    tab = page.locator(".jt-tab")
    expect(tab.locator(".jt-line").last).to_have_text("1000000")
    expect(tab.locator(".jt-line").last).to_be_in_viewport()
    expect(tab.locator(".jt-line")).to_have_count(500)
    tab.get_by_role("searchbox").fill("432100")
    tab.get_by_role("button", name="432100").click()
    expect(tab.get_by_text("432101")).to_be_in_viewport()

    row.get_by_role("button").first.focus()
    while page.evaluate("document.activeElement.ariaLabel") != "Stop":
        page.keyboard.press("Tab")
        assert row.locator(":focus").count()
    page.keyboard.press("Enter")
    expect(page.get_by_text("Job pod was stopped after")).to_be_visible()
    eventually(lambda: not leftovers("kubernetes", label))
    lab.command("jupyter-trainer:delete")
    page.get_by_role("button", name="Ok").click()
    page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    expect(tab).to_have_text("Job pod has been deleted.")
    expect(sidebar).to_contain_text("No jobs yet.")
    lab.server.close()
    expect(sidebar.get_by_role("alert").first).to_contain_text("The Jupyter server does not answer.")


@pytest.mark.backends("folders")
def test_files_of_a_remote_job_are_listed_and_fetched(new_lab, folder):
    lab = new_lab()
    lab.open_notebook(
        "%%train --name writer\nimport os; os.mkdir('many')\n"
        f"for name in ['~', '{MARKUP}', *(f'many/{{i}}' for i in range(300))]: open(name, 'w').close()\n"
        f"log = open('log.txt', 'w'); print('so far', file=log, flush=True); print('up')\n{SLEEP}"
    )
    asked = []
    lab.page.on("request", lambda request: "/writer/files" in request.url and asked.append(request.method))
    card = lab.start(1).get_by_role("region", name="Job writer")
    expect(lab.cell(1).locator(".jp-OutputArea").get_by_text("up", exact=True)).to_be_visible()
    # The card may hear of the start a second after the output, and lists the files again when the status changes.
    expect(card).to_have_attribute("data-status", "Running")
    assert not asked
    card.get_by_role("tab", name="Files").click()
    expect(card).to_contain_text("303 files, 103 of them not shown")
    expect(card.get_by_role("row").first).to_have_text(f"{MARKUP}0 BFetch")
    card.get_by_title("Bring log.txt into").click()
    expect(card.get_by_role("alert")).to_contain_text("The job is still writing log.txt")
    assert (folder / "log.txt").read_text() == "so far\n"

    card.get_by_role("button", name="Open").click()
    tab = lab.page.locator(".jt-tab")
    tab.get_by_role("tab", name="Files").click()
    expect(tab).to_contain_text("303 files")
    tab.get_by_role("searchbox").fill("~")
    tab.get_by_role("searchbox").press("Enter")
    expect(tab.get_by_role("row")).to_have_text(["~0 BFetch"])
    tab.get_by_role("button", name="Fetch").click()
    expect(tab.get_by_role("row")).to_have_text(["~0 BHere"])
    assert asked == ["GET", "POST", "GET", "GET", "GET", "POST", "GET"]
    for path in ("", 1, "../home", "unwritten"):
        assert lab.server.call("jobs/writer/files", "POST", 400, {"path": path})["message"]


@pytest.mark.thorough
def test_card_shows_only_what_works_without_the_server_extension(new_lab):
    lab = new_lab("--ServerApp.jpserver_extensions=jupyter_trainer=False")
    lab.open_notebook(f"%%train\nprint('up')\n{SLEEP}", f"%%train --background\nprint('on')\n{SLEEP}", "%train top")
    expect(lab.sidebar().get_by_role("alert").first).to_contain_text("does not have jupyter-trainer")
    card = lab.start(1).get_by_role("region")
    card.get_by_role("tab", name="Logs").click()
    expect(card.get_by_role("log")).to_have_text("up")
    expect(card.get_by_role("button")).to_have_text(["TensorBoard", "Debug"])
    lab.command("notebook:interrupt-kernel")
    lab.finish(lab.cell(1))
    card = lab.start(2).get_by_role("region")
    expect(card.get_by_role("log")).to_have_text("on")
    card.get_by_role("button", name="Stop").click()
    expect(card).to_have_attribute("data-status", "Stopped")
    expect(lab.start(3).get_by_role("row").last).to_contain_text("127.0.0.1")


@pytest.mark.thorough
def test_sidebar_shows_a_session_and_fetches_and_ends_it(new_lab):
    lab = new_lab()
    lab.open_notebook(
        "%%train --session llm --keep-above 1k\nbig = [7] * 900; g = (i for i in ())",
        "big",
        "%%train --session llm\ndel g; more = [8] * 900",
        "more[0]",
    )
    expect(lab.finish(lab.start(1))).to_contain_text("Kept big, g.")
    session = lab.sidebar().get_by_role("region", name="Session llm")
    expect(session.locator(".jt-dim")).to_have_text([re.compile(r"localIdle for \d+s"), "big1.8 kB", "ggenerator"])
    session.get_by_role("button", name="Fetch").click()
    expect(session.locator(".jt-dim")).to_have_count(2)
    expect(lab.start(2).locator(".jp-OutputArea")).to_contain_text("[7,")
    session.get_by_role("button", name="End").click()
    lab.page.get_by_role("button", name="Save and End").click()
    expect(session.get_by_role("alert")).to_contain_text("g is a generator")
    lab.finish(lab.start(3))
    expect(session).to_contain_text("more")
    session.get_by_role("button", name="End").click()
    lab.page.get_by_role("button", name="Save and End").click()
    expect(session).to_contain_text("Saved")
    expect(lab.finish(lab.start(4)).locator(".jp-OutputArea-executeResult")).to_contain_text("8")
    expect(session).to_have_count(0)


def test_fetch_button_takes_the_value_on_its_row_and_a_discarded_one_says_so(new_lab):
    lab = new_lab()
    lab.open_notebook(
        *(f"%%train --session {title} --keep-above 1k\nmodel = ['of {title}'] * 900" for title in "ab"),
        "model[0]",
        "model[1]",
        "%%train --session a\nmore = [1] * 900",
        "more",
    )
    for number in (1, 2):
        expect(lab.finish(lab.start(number))).to_contain_text("Kept model.")
    sidebar = lab.sidebar()
    for number, title in ((3, "a"), (4, "b")):
        (button := sidebar.get_by_role("region", name=f"Session {title}").get_by_role("button", name="Fetch")).click()
        expect(button).to_have_count(0)
        expect(lab.start(number).locator(".jp-OutputArea-executeResult")).to_contain_text(f"of {title}")

    lab.finish(lab.start(5))
    expect(session := sidebar.get_by_role("region", name="Session a")).to_contain_text("more")
    session.get_by_role("button", name="End").click()
    lab.page.get_by_role("button", name="Discard").click()
    expect(session).to_have_count(0)
    expect(lab.start(6).locator(".jp-OutputArea")).to_contain_text("lost with session a")
