"""One worker serves job after job."""

import psutil
import pytest

from tests.support.kernel import eventually

WORKER = "import os; worker = os.getppid()"


@pytest.mark.backends("local", "folders")
@pytest.mark.parametrize("options", ["--keep-warm 1m", "--session s"])
@pytest.mark.thorough
def test_it_keeps_no_thread_descriptor_or_process_of_earlier_jobs(kernel, folder, options):
    def holdings():
        return worker.num_threads(), worker.num_fds(), len(worker.children(recursive=True))

    (folder / "data.txt").write_text("text")
    cells = [
        f"{WORKER}; print(open('data.txt').read()); open('out.txt', 'w').close()",
        "import subprocess; subprocess.run('true & true', shell=True); raise ValueError",
    ]
    kernel.run(f"%%train {options} --nodes 2\n{cells[0]}")
    worker = psutil.Process(kernel.value("worker"))
    first = holdings()
    for cell in cells * 10 + cells[:1]:
        kernel.attempt(f"%%train {options} --nodes 2\n{cell}")
    assert kernel.value("worker") == worker.pid
    # The first job's next rank may not have been forked yet.
    eventually(lambda: all(now <= before + 1 for now, before in zip(holdings(), first, strict=True)))


@pytest.mark.slow
def test_wait_for_a_turn_does_not_count_towards_the_start_timeout(kernel):
    kernel.run("%%train --session s\nimport time; order = []")
    kernel.run("%%train --session s --background\ntime.sleep(3); order.append(1)")
    kernel.run("%%train --session s --background --start-timeout 2s\norder.append(2)")
    assert kernel.run("%%train --session s\norder").result == "[1, 2]"


def test_each_local_job_has_its_own_environment_and_folder_in_one_worker(kernel, folder):
    (folder / "inner").mkdir()
    code = f"{WORKER}; facts = [os.environ.get('FLAVOUR'), os.path.basename(os.getcwd())]"
    kernel.run(f"%%train --env FLAVOUR=sweet --working-dir inner\n{code}")
    worker, facts = kernel.value("[worker, facts]")
    kernel.run(f"%%train\n{code}")
    assert [facts, kernel.value("facts"), kernel.value("worker")] == [["sweet", "inner"], [None, folder.name], worker]


def test_local_job_gets_a_new_worker_if_the_warm_one_has_died(kernel):
    kernel.run(f"%%train\n{WORKER}")
    (worker := psutil.Process(kernel.value("worker"))).kill()
    eventually(lambda: not worker.is_running())
    assert kernel.run(f"%%train\n{WORKER}; worker != {worker.pid}").result == "True"
