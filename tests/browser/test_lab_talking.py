"""Prompts, Continue, live bars and comparisons, in JupyterLab."""

import re

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.browser


def type_in(cell, text):
    box = cell.locator(".jp-Stdin-input:enabled").last
    box.fill(text)
    box.press("Enter")


@pytest.mark.backends("kubernetes")
def test_pod_asks_draws_a_bar_and_is_continued(new_lab, folder):
    lab = new_lab()
    lab.open_notebook(
        "%%train --name talk --packages tqdm\nimport time\nfrom tqdm.auto import trange\n"
        "rounds = int(input('Rounds? '))\n"
        "for i in trange(rounds, desc='fit'):\n    time.sleep(0.2)\n    if i == 2: breakpoint()",
        "print(i)",
    )
    cell = lab.start(1)
    expect(cell.locator(".jp-Stdin-prompt")).to_have_text("Rounds?")
    type_in(cell, "4")
    expect(cell.locator(".widget-hbox")).to_contain_text("2/4")
    expect(cell.locator(".jp-Stdin-prompt")).to_have_text("(Pdb)")
    type_in(cell, "p i * 21")
    expect(cell.locator(".jp-RenderedText").filter(has_text=re.compile("^42"))).to_be_visible()
    expect(cell.get_by_text("pathMappings")).to_be_hidden()
    expect(lab.sidebar().locator("[aria-label=Continue]")).to_have_count(1)
    lab.page.screenshot(path=folder.parent / "held.png")
    cell.get_by_role("button", name="Continue").click()
    expect(lab.finish(cell).locator(".widget-hbox")).to_contain_text("4/4")
    expect(cell.get_by_role("region")).to_be_focused()
    expect(lab.start(2).locator(".jp-OutputArea")).to_have_text("3")


@pytest.mark.thorough
def test_runs_are_compared_sorted_and_pulled_into_a_new_kernel(new_lab, folder):
    lab = new_lab()
    lab.open_notebook(
        "%%train --name grid --sweep rate=[0, 0.1, 0.3]\nfrom jupyter_trainer import this_job\n"
        "for step in range(9): this_job.report(step, loss=(1 - rate) ** step, **{'acc': rate * step} if rate else {})\n"
        "score = 1 / rate\nfor i in range(1200): print('line', i)",
        "print(rate)",
    )
    runs = lab.finish(lab.start(1)).get_by_role("region", name="Runs of grid")
    expect(runs.get_by_role("row").filter(has_text="grid-t1")).to_contain_text("ZeroDivisionError")
    expect(runs.locator("[data-run=grid-t3]")).to_have_count(2)
    assert len(set(runs.locator("[data-run=grid-t3]").evaluate_all("all => all.map(it => it.style.cssText)"))) == 1
    lab.page.screenshot(path=folder.parent / "light.png")

    lab.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    lab.sidebar().get_by_title("Compare jobs").click()
    lab.page.get_by_role("button", name="Ok").click()
    tab = lab.page.locator(".jt-tab:visible")
    tab.get_by_role("button", name="loss").click()
    expect(tab.get_by_role("rowheader")).to_have_text(["grid-t3", "grid-t2", "grid-t1"])
    tab.get_by_role("button", name="Pull").first.click()
    expect(tab).to_contain_text("In demo.ipynb: Pulled from job grid-t3")
    lab.go_dark()
    lab.page.screenshot(path=folder.parent / "dark.png")

    tab.get_by_role("button", name="grid-t3").click()
    tab.get_by_role("searchbox").fill("LINE")
    expect(tab).to_contain_text(re.compile("701.1,200 of 1,200 matches"))
    expect(tab.locator("mark").last).to_have_text("line")
    tab.get_by_role("button", name="Earlier lines").click()
    expect(tab).to_contain_text(re.compile("201.700 of 1,200 matches"))
    tab.get_by_role("button", name="Later lines").click()
    expect(tab).to_contain_text(re.compile("701.1,200 of 1,200 matches"))
    lab.command("docmanager:open", path="demo.ipynb")
    expect(lab.cell(1)).to_be_attached()
    expect(lab.start(2).locator(".jp-OutputArea")).to_have_text("0.3")

    # The new kernel has no such widget, so the saved table becomes the view.
    lab.page.evaluate("jupyterapp.shell.currentWidget.context.save()")
    lab.page.evaluate("jupyterapp.shell.currentWidget.dispose()")
    lab.command("docmanager:open", path="demo.ipynb")
    lab.cell(1).get_by_role("button", name="Pull").nth(1).click()
    expect(lab.cell(1)).to_contain_text("Pulled from job grid-t2")
