"""Threads, tasks and processes that outlast the cell's last line."""

import pytest

pytestmark = pytest.mark.slow

MONITOR = """
import threading, time
def watch():
    while True:
        time.sleep(0.05)
def save():
    end = time.monotonic() + 1
    while time.monotonic() < end:
        pass
    open("saved", "w").close()
def start():
    for work in (watch, save):
        threading.Thread(target=work).start()
"""


@pytest.mark.parametrize("options", ["", "--session s"])
def test_work_that_never_ends_is_named_and_the_results_come_back(options, kernel):
    cell = kernel.attempt(
        f"%%train {options}\nimport asyncio, threading, time\n"
        "__import__('sys').modules['jupyter_trainer.runtime.rank.unfinished'].WAIT_S = 1\n"
        "async def poll():\n    while True: await asyncio.sleep(0.01)\n"
        "asyncio.create_task(poll()); threading.Thread(target=time.sleep, args=[999], name='scorer').start(); loss = 3"
    )
    assert "Waiting up to 1 s for the task poll(), the thread scorer." in cell.said()
    assert cell.error[0] == "TrainerError"
    assert "still ran: the task poll(), the thread scorer" in cell.error[1]
    assert kernel.value("loss") == 3
    assert not kernel.run(f"%%train {options}\nloss += 1").said("note", "warning")


def test_interrupt_ends_the_wait(kernel):
    kernel.start("%%train\nimport threading; threading.Timer(999, print).start(); loss = 3")
    kernel.until(lambda cell: "Waiting up to 300 s" in cell.said())
    kernel.interrupt()
    assert kernel.finish().error[0] == "KeyboardInterrupt"
    assert kernel.value("loss") == 3


def test_monitor_of_a_library_is_not_awaited_but_its_busy_thread_finishes(new_kernel, folder, tmp_path):
    (site := tmp_path / "site-packages").mkdir()
    (site / "monitoring.py").write_text(MONITOR)
    cell = new_kernel().run(
        f"%%train\nimport sys; sys.path.append({str(site)!r}); import monitoring; monitoring.start(); del monitoring"
    )
    assert not cell.said("note", "warning")
    assert (folder / "saved").exists()


@pytest.mark.backends("local", "docker")
@pytest.mark.ci_on("local")
def test_processes_that_end_with_the_job_are_named(kernel):
    code = (
        "import multiprocessing, os, subprocess, time\n"
        "subprocess.Popen(['sleep', '901']); os.system('sleep 902 &'); subprocess.run(['true'])\n"
        "multiprocessing.Process(target=time.sleep, args=[903], name='loader', daemon=True).start()\n"
        "vars(time)['pool'] = multiprocessing.Pool(1); time.sleep(0.5)"
    )
    named = kernel.run(f"%%train\n{code}").warnings.partition("with the job: ")[2].partition(". Wait")[0]
    assert sorted(named.split(", ")) == ["loader", "sleep 901", "sleep 902"]
    assert not kernel.run("%%train\nos.system('true'); subprocess.Popen(['true']).wait()").warnings
