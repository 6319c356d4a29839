"""Times the table of runs in Chromium, with 200 and 2,000 jobs. Run it as `python -m tests.benchmarks.table_of_runs`.

Each job has 43 inputs, and two metrics with 100 points. Times are taken in the page, up to the frame that
shows the change.
"""

import os
import statistics
import subprocess
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

from tests.support.kernel import eventually
from tests.support.lab import CHROMIUM, QUIET, Lab
from tests.support.many_runs import multiply
from tests.support.server import Server

TOOLS = """() => {
    const frame = () => new Promise(done => requestAnimationFrame(() => setTimeout(done)));
    const text = selector => document.querySelector(`.jt-runs-table ${selector}`)?.textContent;
    const until = async isDone => { do await frame(); while (!isDone()); return performance.now(); };
    const change = async (act, selector) => {
        const [before, began] = [text(selector), performance.now()];
        act();
        return await until(() => text(selector) !== before) - began;
    };
    window.load = async () => {
        const began = performance.now();
        jupyterapp.commands.execute('jupyter-trainer:show-runs');
        const first = await until(() => text('.jt-value'));
        return [first - began, await until(() => /runs$/.test(text('[role=status]'))) - began];
    };
    window.sortBy = name => change(() => document.querySelector(`[title="Sort by ${name}"]`).click(), 'tbody');
    window.filterBy = value => change(() => {
        const box = Object.assign(document.querySelector('.jt-filters input'), {value});
        box.dispatchEvent(new Event('input'));
    }, '[role=status]');
}"""


def trainer(*words):
    return subprocess.run(["jupyter", "trainer", *words], capture_output=True, text=True, check=True).stdout


def measure(browser, root, count):
    (folder := root / "work").mkdir()
    os.environ.update({f"JUPYTER_{name}": str(root / name) for name in ("TRAINER_HOME", "CONFIG_DIR", "DATA_DIR")})
    trainer("submit", "--name", "model", "--keep-warm", "0", "true")
    eventually(lambda: "Complete" in trainer("list"))
    multiply(root / "TRAINER_HOME/jobs/model", count)
    trainer("delete", "model")
    server = Server(folder)
    try:
        for load in ("first load", "later load"):
            page = Lab(browser, server, folder).page
            page.evaluate(TOOLS)
            first, whole = page.evaluate("load()")
            print(f"{count} jobs, {load}: {first:.0f} ms to the first values, {whole:.0f} to all")
            if load == "first load":
                page.close()
        for action, arguments in (("sortBy", ["loss", "name"]), ("filterBy", ["resnet complete", "-failed loss<0.9"])):
            times = [page.evaluate(f"each => {action}(each)", each) for each in arguments * 5]
            print(f"{count} jobs, {action}: median {statistics.median(times):.0f} ms, at most {max(times):.0f}")
        page.close()
    finally:
        server.close()


if __name__ == "__main__":
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET) as chromium:
        for jobs in (200, 2000):
            with tempfile.TemporaryDirectory() as scratch:
                measure(chromium, Path(scratch), jobs)
