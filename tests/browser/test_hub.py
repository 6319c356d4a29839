"""JupyterLab behind a real JupyterHub."""

import shutil
from contextlib import closing

import pytest
from playwright.sync_api import expect

from tests.support.backends import IS_REQUIRED
from tests.support.events import WRITE, scalar
from tests.support.server import Hub


@pytest.fixture
def hub(folder):
    if not shutil.which("configurable-http-proxy"):
        (pytest.fail if IS_REQUIRED else pytest.skip)("npm's configurable-http-proxy is not on the PATH")
    with closing(Hub(folder)) as made:
        yield made


@pytest.mark.browser
def test_cell_runs_shows_tensorboard_and_is_stopped(hub, new_lab):
    lab = new_lab(server=hub)
    lab.open_notebook(f"%%train --name live{WRITE}write({scalar('written', 1, 0.125)}); print('up'); time.sleep(600)")
    card = lab.start(1).get_by_role("region", name="Job live")
    expect(lab.cell(1).locator(".jp-OutputArea")).to_contain_text("up")
    expect(lab.sidebar()).to_contain_text("live")

    card.get_by_role("button", name="TensorBoard").click()
    board = lab.page.frame_locator("iframe[src*='/user/ada/proxy/']")
    expect(board.locator("scalar-card").filter(has_text="written").locator("line-chart")).to_be_visible()
    lab.command("docmanager:open", path="demo.ipynb")

    card.get_by_role("button", name="Stop").click()
    expect(lab.finish(lab.cell(1))).to_contain_text("Job live was stopped")
