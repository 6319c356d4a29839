"""Sweeps whose kernel has ended, or whose instances are lost."""

import json
import os
import signal
import time

import psutil
import pytest

from jupyter_trainer.workers.dealing.deal import Deal
from tests.support.backends import kubectl, leftovers, objects
from tests.support.kernel import eventually
from tests.support.server import free_port

SLEEP = "import time; print('up'); time.sleep(600)"
TIMED = """
import os, time
began = time.time()
assert not os.path.exists(f'of-{n - 1}.txt') or not os.environ.get('JUPYTER_TRAINER_REMOTE')
open(f'of-{n}.txt', 'w').write(str(data[n]))
time.sleep(long_s if n == 0 else 0.3)
byte, ended = data[n], time.time() + 0 / (n - 3)
"""


def workers(home, place="dealers/*"):
    """Give the label of each dealer's instances, or of each lane's."""
    return [f"jupyter-trainer/id={json.loads(path.read_text())['id']}" for path in home.glob(f"{place}/job.json")]


def lanes(home):
    return workers(home, "dealers/*/lanes/*")


def has_left(backend, label, home):
    """Tell whether a lane has ended, without a look at any of its trials."""
    lane_id = label.partition("=")[2]
    if backend == "kubernetes":
        return [pod["status"]["phase"] for pod in objects("pods", label)] in (["Succeeded"], ["Succeeded"] * 2)
    if backend in ("docker", "podman"):
        return not [each for each in leftovers(backend, label) if each.get("State") == "running"]
    if backend == "ssh":
        return not [each for each in leftovers(backend, label) if each.startswith("/proc")]
    if backend == "folders":
        return len(leftovers(backend, label)) == 1
    (folder,) = (path.parent for path in home.glob("dealers/*/lanes/*/job.json") if lane_id in path.read_text())
    return not psutil.pid_exists(pid := int((folder / "node-0.lock").read_text())) or is_zombie(pid)


def is_zombie(pid):
    return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@pytest.mark.backends("local", "folders", "docker", "podman", "kubernetes", "ssh", on_hosts=False)
@pytest.mark.parametrize("nodes", [1, pytest.param(2, marks=pytest.mark.thorough)])
@pytest.mark.slow
@pytest.mark.ci_on("local", "kubernetes", "ssh")
def test_sweep_finishes_without_its_kernel_and_its_lanes_end(new_kernel, backend, home, folder, nodes):
    kernel = new_kernel()
    kernel.run("import os; data, long_s = bytes(range(5)) + os.urandom(2_000_000), 4")
    kernel.run(f"%%train --name night --background --sweep n=range(5) --max-parallel 2 --nodes {nodes}{TIMED}")
    kernel.kill()
    made = [*workers(home), *lanes(home)]
    assert len(made) == 3
    eventually(lambda: all(has_left(backend, label, home) for label in lanes(home)), 120)
    morning, kernel = time.time(), new_kernel()
    assert "Trial night-t4 failed" in kernel.run("%train attach night --as sweep").warnings
    rows = [row for row in kernel.value("sweep.table()") if row["status"] == "Complete"]
    assert [(row["n"], row["byte"]) for row in rows] == [(0, 0), (1, 1), (2, 2), (4, 4)]
    assert max(row["ended"] for row in rows) < morning
    assert max(sum(row["began"] <= each["began"] < row["ended"] for row in rows) for each in rows) <= 2
    kernel.run("sweep.jobs[2].pull()")
    assert (folder / "of-2.txt").read_text() == "2"
    if backend != "local":
        sent = [kernel.command(f"get night-t{number}")["bytes_sent"] for number in (1, 2)]
        assert [round(size / 1e6) for size in sent] == [2, 0]
        eventually(lambda: not any(leftovers(backend, label) for label in made) and not workers(home))


@pytest.mark.backends("slurm")
@pytest.mark.thorough
def test_array_finishes_without_its_kernel(new_kernel, cli):
    kernel = new_kernel()
    kernel.run("%%train --name night --background --sweep n=range(3) --max-parallel 1\ny = 2 * n")
    kernel.kill()
    assert cli("wait", "night") == "Sweep night: 3 Complete.\n"
    assert [row["results"]["y"] for row in json.loads(cli("compare", "night", "--json"))] == [0, 2, 4]


@pytest.mark.backends("local", "folders")
@pytest.mark.plain_on("local")
def test_free_lane_takes_the_trials_behind_a_long_one_and_stop_ends_that(kernel, home):
    line = "%%train --name uneven --as sweep --background --sweep n=range(5) --max-parallel 2"
    kernel.run(f"{line}\nif n in (0, 3, 4):\n    {SLEEP}")
    statuses = "[job.status for job in sweep.jobs]"
    eventually(lambda: kernel.value(statuses) == ["Running", "Complete", "Complete", "Running", "Created"])
    eventually(lambda: kernel.value("[job.logs() for job in sweep.jobs[::3]]") == [["up"]] * 2)
    assert "has not ended" in kernel.refusal("%train rerun uneven")
    assert kernel.run("%train stop uneven").said("answer") == "Sweep uneven: 2 Complete, 3 Stopped."
    assert kernel.value("[job.folder.results.exists() for job in sweep.jobs]") == [True] * 4 + [False]
    eventually(lambda: not workers(home))


@pytest.mark.backends("local", "folders")
@pytest.mark.slow
def test_timeout_counts_for_each_trial_from_its_own_start(kernel):
    kernel.run("%%train --as sweep --sweep s=[600, 0] --max-parallel 1 --timeout 2s\nimport time; time.sleep(s)")
    assert kernel.value("[row['status'] for row in sweep.table()]") == ["Failed", "Complete"]


DIES_ONCE = """
import os, time
from jupyter_trainer import this_job
mark = os.path.join(this_job.checkpoint_dir, 'mark')
if n == 0 and not (resumed := os.path.exists(mark)):
    open(mark, 'w').close()
    time.sleep(4)
    os.kill(os.getppid(), 9)
    time.sleep(600)
"""


@pytest.mark.backends("local", "folders", "ssh", on_hosts=False)
@pytest.mark.parametrize("retries", [0, 1])
@pytest.mark.slow
@pytest.mark.ci_on("folders")
def test_lost_lane_costs_only_its_trial_or_one_retry(kernel, retries):
    kernel.run(f"%%train --as sweep --sweep n=range(2) --max-parallel 1 --retries {retries}{DIES_ONCE}")
    first, second = kernel.value("sweep.table()")
    assert (first["status"], first.get("resumed")) == (("Complete", True) if retries else ("Failed", None))
    assert second["status"] == "Complete"


@pytest.mark.backends("local", "folders")
@pytest.mark.thorough
def test_trials_that_wait_outlive_a_lost_dealer(kernel, home, backend):
    kernel.run(f"%%train --as sweep --background --sweep n=range(2) --max-parallel 1\nif not n:\n    {SLEEP}")
    eventually(lambda: kernel.value("sweep.jobs[0].logs()") == ["up"])
    dealer_id = workers(home)[0].partition("=")[2]
    (lock,) = [*home.glob("dealers/*/node-0.lock"), *home.parent.glob(f"scratch/folders-{dealer_id}/0/lock")]
    os.kill(int(lock.read_text()), signal.SIGKILL)
    assert kernel.value("sweep.wait() or [job.status for job in sweep.jobs]") == ["Failed", "Complete"]


@pytest.mark.backends("folders")
@pytest.mark.slow
def test_sweep_whose_instances_cannot_reach_each_other_says_that_it_needs_a_kernel(kernel):
    astray = (
        "from jupyter_trainer.workers.dealing import sending; from unittest import mock; import socket\n"
        "closed = socket.socket(); closed.bind(('127.0.0.1', 0))\n"
        "address = {'host': '127.0.0.1', 'port': closed.getsockname()[1]}\n"
        "patch = mock.patch.object(sending, 'asdict', lambda x: address if hasattr(x, 'port') else vars(x))\n"
        "patch.start();"
    )
    kernel.run(astray)
    try:
        cell = kernel.run("%%train --as sweep --sweep n=range(3) --max-parallel 1\ny = 2 * n")
    finally:
        kernel.run("patch.stop(); closed.close()")
    assert "goes on only while a kernel or Jupyter's server is running" in cell.warnings
    assert kernel.value("[row['y'] for row in sweep.table()]") == [0, 2, 4]


@pytest.mark.backends("kubernetes")
@pytest.mark.thorough
def test_results_wait_on_a_claim_when_all_pods_have_ended(new_kernel, backend, home):
    kernel = new_kernel()
    kernel.run(
        "%%train --name kept --background --storage training-data --sweep n=range(3) --max-parallel 1\ny = 2 * n"
    )
    kernel.kill()
    made = [*workers(home), *lanes(home)]
    eventually(lambda: all(has_left(backend, label, home) for label in made), 120)
    kernel = new_kernel()
    kernel.run("%train attach kept --as sweep")
    assert kernel.value("[row['y'] for row in sweep.table()]") == [0, 2, 4]
    eventually(lambda: not any(leftovers(backend, label) for label in made))


@pytest.mark.backends("kubernetes")
@pytest.mark.thorough
def test_cluster_replaces_a_lost_lane_with_no_kernel(new_kernel, backend, home):
    kernel = new_kernel()
    kernel.run(f"%%train --name hit --background --sweep n=range(2) --max-parallel 1\nif not n:\n    {SLEEP}")
    eventually(lambda: kernel.run("%train logs hit-t1").stdout == "up\n")
    kernel.kill()
    kubectl("delete", "pods", "--selector", *lanes(home))
    eventually(lambda: has_left(backend, *lanes(home), home), 120)
    kernel = new_kernel()
    kernel.run("%train attach hit --as sweep")
    assert kernel.value("[job.status for job in sweep.jobs]") == ["Failed", "Complete"]


@pytest.mark.backends("kubernetes")
@pytest.mark.parametrize("kind", ["trainjob", "pytorchjob", "tfjob"])
@pytest.mark.thorough
def test_lanes_are_of_the_kind_that_was_asked_for(kernel, crds, kind):
    with crds:
        cell = kernel.run(f"%%train --as sweep --kind {kind} --sweep n=range(3) --max-parallel 1\ny = 2 * n")
    assert (cell.warnings, kernel.value("[row['y'] for row in sweep.table()]")) == ("", [0, 2, 4])


@pytest.mark.backends("docker")
@pytest.mark.thorough
def test_kept_instances_go_with_the_sweep(kernel, backend, home):
    kernel.run("%%train --name kept --keep-instances --sweep n=range(2) --max-parallel 1\nn")
    made = [*workers(home), *lanes(home)]
    assert [len(leftovers(backend, label)) for label in made] == [1, 1]
    kernel.run("%train delete kept")
    assert not any(leftovers(backend, label) for label in made)


@pytest.mark.backends("folders")
@pytest.mark.thorough
def test_lane_that_is_told_to_end_costs_one_retry_and_keeps_the_log(kernel):
    cell = f"print('attempt', flush=True){DIES_ONCE.replace('time.sleep(4)', 'pass').replace(', 9)', ', 15)')}"
    kernel.run(f"%%train --as sweep --sweep n=[0] --retries 1\n{cell}")
    assert kernel.value("[sweep.table()[0]['resumed'], sweep.jobs[0].logs().count('attempt')]") == [True, 2]


@pytest.mark.backends("folders")
@pytest.mark.slow
def test_running_trial_is_reached_through_its_dealer(kernel, folder):
    serve = "import http.server as h; open('page', 'w').write('hi'); print('up')\n"
    serve += "h.HTTPServer(('127.0.0.1', port), h.SimpleHTTPRequestHandler).serve_forever()"
    kernel.run(f"%%train --as sweep --background --sweep port=[{free_port()}]\n{serve}")
    eventually(lambda: kernel.value("sweep.jobs[0].logs()") == ["up"])
    kernel.run("from urllib.request import urlopen; tunnel = sweep.jobs[0].forward(sweep.table()[0]['port'])")
    assert kernel.value("urlopen(tunnel.url + 'page').read().decode()") == "hi"
    kernel.run("sweep.jobs[0].pull(files=['page']); sweep.delete()")
    assert ((folder / "page").read_text(), kernel.command("list")) == ("hi", [])


@pytest.mark.backends("folders")
@pytest.mark.thorough
def test_server_fetches_many_trials_and_sends_the_files_that_they_ask_for(new_kernel, new_server, folder, home, cli):
    (folder / "late-7.txt").write_text("found")
    kernel = new_kernel()
    cell = "import time; time.sleep(n < 2)\n"
    cell += "word = open(f'la{chr(116)}e-{n}.txt').read() if n == 7 else ''"
    kernel.run(f"%%train --name many --background --sweep n=range(150) --max-parallel 2\n{cell}")
    kernel.kill()
    new_server()
    eventually(lambda: not workers(home), 150)
    rows = json.loads(cli("compare", "many", "--json"))
    assert ({row["status"] for row in rows}, rows[7]["results"]["word"]) == ({"Complete"}, "found")


@pytest.mark.backends("docker", "kubernetes")
@pytest.mark.thorough
@pytest.mark.parametrize("ending", ["interrupt", "kill"])
def test_sweep_that_is_cut_off_while_it_is_sent_leaves_nothing_or_is_resumed(new_kernel, backend, home, ending):
    kernel = new_kernel()
    kernel.run("import os; data = os.urandom(150_000_000)")
    kernel.start("%%train --name cut --sweep n=range(3) --max-parallel 2\nsize = len(data) + n")
    eventually(lambda: lanes(home))
    made = [*workers(home), *lanes(home)]
    getattr(kernel, ending)()
    if ending == "interrupt":
        assert kernel.finish().error[0] == "KeyboardInterrupt"
        assert kernel.command("list") == []
    else:
        assert new_kernel().run("%train wait cut").said("answer") == "Sweep cut: 3 Complete."
    eventually(lambda: not any(leftovers(backend, label) for label in made) and not workers(home))


@pytest.mark.backends("docker", "kubernetes", "ssh")
@pytest.mark.thorough
def test_bare_instances_get_the_cells_packages_for_all_trials(new_kernel, backend, home):
    kernel = new_kernel()
    kernel.run("import numpy as np; x = np.arange(4)")
    kernel.run("%%train --name bare --background --sweep n=range(3) --max-parallel 1\ntotal = int(np.sum(x * n))")
    kernel.kill()
    eventually(lambda: has_left(backend, *lanes(home), home), 90)
    kernel = new_kernel()
    kernel.run("%train attach bare --as sweep")
    assert kernel.value("[row['total'] for row in sweep.table()]") == [0, 6, 12]


@pytest.mark.backends("docker")
def test_deal_can_be_ended_while_another_process_is_halfway_through_removing_it(kernel, home):
    kernel.run("%%train --as sweep --sweep n=[0] --keep-instances\npass")
    (deal,) = map(Deal, home.glob("dealers/*/"))
    deal.terms_file.unlink()
    assert deal.end_if_done()
    assert not deal.path.exists()
