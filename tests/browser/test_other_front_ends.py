"""Cards where our extensions are absent, as in VS Code and Colab, and in Notebook 7."""

import json
import os
import re
from pathlib import Path
from urllib.parse import urlsplit

import nbformat
import pytest
from playwright.sync_api import expect

from tests.support.editor import Editor, in_a_shell
from tests.support.server import fetch, served

pytestmark = pytest.mark.browser
NO_SERVER_EXTENSION = "--ServerApp.jpserver_extensions=jupyter_trainer=False"
TRAINS = """%%train --name live --gpus 1 --no-gpu-check
import os, time
from jupyter_trainer import this_job
print('up'); this_job.report(loss=0.5)
while not os.path.exists('go'): time.sleep(0.05)
print('later'); this_job.report(loss=0.25)
while True:
    time.sleep(0.05)"""


@pytest.fixture
def _gpu(tmp_path, monkeypatch):
    """An `nvidia-smi` whose GPU gets busy once there is a file `go`."""
    (program := tmp_path / "bin/nvidia-smi").parent.mkdir()
    load = f"$([ -e {tmp_path}/notebooks/go ] && echo 87 || echo 3)"
    program.write_text(f'#!/bin/sh\necho "0, GPU-0abc, {load}, 2048, 16384"')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")


def assert_is_live(card, folder):
    expect(card.get_by_role("figure")).to_contain_text("0.5")
    expect(card.locator(".jt-usage")).to_contain_text("GPU 3%")
    (folder / "go").touch()
    expect(card.get_by_role("figure")).to_contain_text("0.25")
    expect(card.locator(".jt-usage")).to_contain_text("GPU 87%")
    card.get_by_role("tab", name="Logs").click()
    expect(card.locator(".jt-line")).to_have_text(["up", "later"])


@pytest.mark.usefixtures("_gpu")
def test_card_is_live_and_offers_what_works_with_no_extension(new_lab, folder):
    (config := Path(os.environ["JUPYTER_CONFIG_DIR"], "labconfig/page_config.json")).parent.mkdir(parents=True)
    config.write_text(json.dumps({"disabledExtensions": {"jupyter-trainer": True}}))
    lab = new_lab(NO_SERVER_EXTENSION)
    lab.open_notebook(TRAINS)
    assert lab.page.evaluate("globalThis.jupyterTrainer") is None
    cell = lab.start(1)
    card = cell.get_by_role("region", name="Job live")
    assert_is_live(card, folder)
    expect(cell.locator(".jt-stand-in")).to_be_hidden()
    expect(card.locator("header").get_by_role("button")).to_have_text(["TensorBoard", "Debug"])

    # VS Code allows no pop-up, so there is a link.
    lab.page.evaluate("window.open = () => null")
    card.get_by_role("button", name="TensorBoard").click()
    link = cell.get_by_role("link", name="Open TensorBoard")
    root = f"http://127.0.0.1:{urlsplit(link.get_attribute('href')).port}/"
    assert [fetch(root + query)[0] for query in ("", "?key=wrong")] == [403, 403]
    with lab.page.context.expect_page() as opened:
        link.click()
    expect(opened.value.locator("scalar-card").filter(has_text="loss")).to_be_visible()
    opened.value.close()

    # Colab has a proxy for the kernel's ports.
    lab.page.evaluate("window.google = {colab: {kernel: {proxyPort: async port => `http://127.0.0.1:${port}/?via`}}}")
    card.get_by_role("button", name="TensorBoard").click()
    expect(cell.frame_locator("iframe[src*='?via']").locator("scalar-card")).to_contain_text("loss")

    card.get_by_role("button", name="Debug").click()
    command = card.get_by_text(re.compile("run: jupyter trainer")).inner_text().partition("run: ")[2]
    with in_a_shell(*command.split()[2:]) as facts:
        (launch,) = json.loads((folder / ".vscode/launch.json").read_text())["configurations"]
        editor = Editor(launch, {facts["source_path"]: [8]})
        editor.stopped()
        assert editor.evaluate("this_job.rank") == "0"
        editor.detach()

    expect(cell.locator(".jp-InputPrompt")).to_have_text("[*]:")
    lab.command("notebook:interrupt-kernel")
    expect(lab.finish(cell)).to_contain_text("KeyboardInterrupt")
    expect(card).to_have_attribute("data-status", "Stopped")
    assert served(root)
    lab.page.screenshot(path=folder.parent / "stopped.png")


@pytest.mark.thorough
@pytest.mark.usefixtures("_gpu")
@pytest.mark.parametrize("options", [(), (NO_SERVER_EXTENSION,)], ids=["served", "through the kernel"])
def test_card_in_notebook_7(new_lab, folder, options):
    pytest.importorskip("notebook")
    lab = new_lab(*options, "--JupyterNotebookApp.expose_app_in_browser=True")
    cells = [nbformat.v4.new_code_cell(source) for source in ("%load_ext jupyter_trainer", TRAINS)]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), folder / "demo.ipynb")
    lab.page.goto(f"{lab.server.url}notebooks/demo.ipynb")
    lab.page.wait_for_function("window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus === 'idle'")
    assert lab.page.evaluate("jupyterapp.name") == "Jupyter Notebook"
    lab.finish(lab.start(0))
    card = (cell := lab.start(1)).get_by_role("region", name="Job live")
    assert_is_live(card, folder)
    if options:
        with lab.page.context.expect_page() as opened:
            card.get_by_role("button", name="TensorBoard").click()
        expect(opened.value.locator("scalar-card")).to_contain_text("loss")
        opened.value.close()
        lab.command("notebook:interrupt-kernel")
    else:
        card.get_by_role("button", name="Debug").click()
        expect(lab.page.get_by_role("dialog")).to_contain_text("attach to port")
        lab.page.keyboard.press("Escape")
        card.get_by_role("button", name="Open").click()
        expect(lab.page.locator(".jt-tab").get_by_role("log")).to_be_visible()
        card.get_by_role("button", name="TensorBoard").click()
        expect(lab.page.frame_locator("iframe[src*='/proxy/']").locator("scalar-card")).to_be_visible()
        card.get_by_role("button", name="Stop").click()
    lab.finish(cell)
    expect(card).to_have_attribute("data-status", "Stopped")
