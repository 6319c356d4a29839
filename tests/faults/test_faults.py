"""Each phase of a remote job, cut by each fault. It ends with all of its log and results, or says what was lost."""

import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from jupyter_trainer.backends.remote import SCRATCH
from jupyter_trainer.client.registry import stored_jobs
from jupyter_trainer.jobs.folder import JobFolder
from tests.support import faults
from tests.support.backends import HOSTS, REMOTE, leftovers, selector
from tests.support.kernel import eventually

SIZE, LINES = 40_000_000, 3000
INPUTS = f"import random; data = random.Random(1).randbytes({SIZE}); notes = ['before']"
CELL = f"""
import os, time
notes.append('job')
for number in range({LINES}):
    print(number)
    while number == 100 and waits and not os.path.exists('/tmp/go'): time.sleep(0.02)
result = data[::-1]
"""
PHASES = ("upload", "run", "download")
HARMLESS = ("kernel killed", "server killed", "dropped", "silent", "token rotated", "our disk full")
LOSSES = {
    "agent killed": r"was killed \(SIGKILL\)",
    "instance deleted": "was (removed|deleted|killed)|told to end",
    "its disk full": "disk is full before its inputs|could not be saved: .*No space left",
}
BACKENDS_IN_CI = {
    "kernel killed": ("docker", "docker", "docker"),
    "server killed": ("docker", "podman", "docker"),
    "dropped": ("kubernetes", "docker", "podman"),
    "silent": ("kubernetes", "docker", "kubernetes"),  # Its stream must break a send that is blocked while it closes.
    "token rotated": ("kubernetes", "kubernetes", "kubernetes"),
    "our disk full": ("docker", "docker", "docker"),
    "agent killed": ("docker", "kubernetes", "docker"),
    "instance deleted": ("docker", "docker", "kubernetes"),
    "its disk full": ("docker", "docker", "docker"),
}
"""Where CI causes each fault, in the order of `PHASES`. The other backends are `thorough`."""
IN_CI = {(b, phase, fault) for fault, each in BACKENDS_IN_CI.items() for b, phase in zip(each, PHASES, strict=True)}
CASES = [
    pytest.param(*case, marks=[getattr(pytest.mark, case[0]), *[pytest.mark.thorough] * (case not in IN_CI)])
    for case in ((b, p, f) for b in REMOTE for p in PHASES for f in (*HARMLESS, *LOSSES))
    if case[0] == "kubernetes" or case[2] != "token rotated"
]


def test_ci_causes_every_fault_in_every_phase():
    """pytest is asked what CI's step selects, so that no marker or hook can drop a fault unseen."""
    (selection,) = re.findall(r'-m "(slow [^"]*)"', (Path(__file__).parents[2] / ".ci/run").read_text())
    collect = [sys.executable, "-m", "pytest", "--collect-only", "--quiet", "-m", selection, f"{__file__}::test_fault"]
    listed = subprocess.run(collect, capture_output=True, text=True, check=True).stdout
    caused = set(re.findall(rf"test_fault\[(?:{'|'.join((*REMOTE, *HOSTS))})-(\w+)-(.*)\]", listed))
    assert caused == {(phase, fault) for phase in PHASES for fault in (*HARMLESS, *LOSSES)}


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "phase", "fault"), CASES, indirect=["backend"])
def test_fault(backend, phase, fault, new_kernel, new_server, home, tmp_path):
    with (faults.Pods if backend == "kubernetes" else faults.Containers)(home, tmp_path) as stage:
        stage.set_up(backend, is_cramped=fault == "its disk full", has_tokens=fault == "token rotated")
        if fault == "our disk full":
            faults.small_disk(home, stage)
        stage.callback(lambda: [job.delete() for job in stored_jobs()])
        stage.callback(stage.proxy.resume)
        proxy, kernel, way = stage.proxy, new_kernel(), {"upload": "up", "download": "down"}.get(phase)
        server = new_server() if fault == "server killed" else None
        proxy.hold(way, after=SIZE * (0.2 if fault in LOSSES else 0.6))
        kernel.run(f"{INPUTS}; waits = {phase == 'run'}")
        kernel.start(f"%%train --name {stage.name} {stage.options}{CELL}")
        kernel.until(lambda cell: proxy.holds if way else "100\n" in cell.stdout)
        if phase == "download":  # What is held up may be chunks that were sent ahead, with the news of the end behind.
            stage.run("sh", "-c", f"until grep -q '^..status.: .Complete' {SCRATCH}/status.json; do sleep 0.05; done")
        knows_of_end = stored_jobs()[0].folder.state().is_fetching

        if fault in ("kernel killed", "server killed"):
            kernel.kill()
            if server:
                eventually(JobFolder(home / "jobs" / stage.name).is_locked)
                server.kill()
            proxy.cut()
        elif fault == "token rotated":
            stage.rotate_token()
            proxy.cut()
        elif fault == "our disk full":
            filler = faults.fill(home)
        elif fault == "its disk full":
            stage.run("sh", "-c", f"cat /dev/zero > {SCRATCH}/filler")
        else:
            actions = {"dropped": proxy.cut, "silent": proxy.silence, "agent killed": stage.kill_agent}
            actions.get(fault, stage.delete_instance)()
        proxy.resume()
        if phase == "run" and fault not in ("agent killed", "instance deleted"):
            stage.run("touch", "/tmp/go")

        if fault == "our disk full":
            assert "Make room, and then `%train attach victim`" in kernel.finish().error[1]
            assert kernel.value("[notes, 'result' in globals()]") == [["before"], False]
            filler.unlink()
        elif not kernel.manager.has_kernel:
            (kernel := new_kernel()).run(INPUTS)
        cell = kernel.attempt("%train attach") if kernel.cell.is_done else kernel.finish()

        # What a job has finished is safe on its full disk, and in a container that has only stopped.
        is_safe = phase == "download" and fault in ("its disk full", *["agent killed"] * (backend != "kubernetes"))
        facts, log = kernel.command("get"), stored_jobs()[0].logs()
        if fault in HARMLESS or is_safe or (phase == "download" and not cell.error):
            assert (cell.error, facts["status"]) == (None, "Complete")
            assert log == list(map(str, range(LINES)))
            assert cell.stdout.startswith("".join(f"{number}\n" for number in range(2000)))
            assert kernel.value("[notes, result == data[::-1]]") == [["before", "job"], True]
            assert max(proxy.passed.values()) < SIZE * 1.5, "a transfer began again"
        else:
            assert (cell.error[0], facts["status"]) == ("TrainerError", "Failed")
            assert re.search(LOSSES[fault], cell.error[1]), cell.error
            assert not knows_of_end or "its results were lost on their way" in cell.error[1]
            numbers = [line for line in log if line.isdigit()]
            assert numbers == list(map(str, range(len(numbers))))
            # A cell that was warned of its end comes back as far as it got, as after an interrupt.
            outcomes = [[["before"], False], *[[["before", "job"], False]] * (phase == "run")]
            assert kernel.value("[notes, 'result' in globals()]") in outcomes
        if (backend, phase, fault) == ("podman", "download", "silent"):
            # It cannot remove a container for as long as it has output for the silent connection.
            assert "`clean` tries again to remove them" in cell.said("note")
            proxy.cut()
            eventually(lambda: kernel.run("%train clean") and not stage.leftovers())
        eventually(lambda: not stage.leftovers())


@pytest.mark.slow
def test_local_job_on_a_full_disk_keeps_its_log_and_waits_with_its_results(new_kernel, home, folder):
    with ExitStack() as stack:
        faults.small_disk(home, stack)
        kernel = new_kernel()
        kernel.run(f"{INPUTS}; waits = True")
        kernel.start(f"%%train --keep-warm 0{CELL.replace('/tmp/go', 'go')}")
        kernel.until(lambda cell: "100\n" in cell.stdout)
        filler = faults.fill(home)
        (folder / "go").touch()
        assert f"The disk of {home} is full" in kernel.finish().error[1]
        assert re.search("no room for data|No space left", kernel.refusal("%%train\ndata"))
        filler.unlink()
        assert not kernel.run("%train attach").warnings
        assert stored_jobs()[0].logs() == list(map(str, range(LINES)))
        assert kernel.value("[notes, result == data[::-1]]") == [["before", "job"], True]


@pytest.mark.slow
@pytest.mark.parametrize(
    "backend",
    ["local", *(pytest.param(each, marks=[getattr(pytest.mark, each), pytest.mark.thorough]) for each in REMOTE)],
    indirect=True,
)
def test_twenty_jobs_from_two_kernels_keep_apart(backend, new_kernel, home):
    kernels = [new_kernel(), new_kernel()]
    cell = "print(*[me] * 3, sep='\\n'); open(me, 'w').write(me); answer = me, sum(shared)"
    for number, kernel in enumerate(kernels):
        kernel.start(
            f"shared, jobs = bytes([1]) * 5_000_000, {{}}\nfor me in ['{number}-' + str(i) for i in range(10)]:\n"
            f"    get_ipython().run_cell_magic('train', '--background --name twin --as job', {cell!r})\n"
            "    jobs[me] = job\n"
            "answers = {me: [job.result()['answer'], job.logs()] for me, job in jobs.items()}"
        )
    for number, kernel in enumerate(kernels):
        assert not kernel.until(lambda cell: cell.is_done, 170).error
        names = [f"{number}-{i}" for i in range(10)]
        assert kernel.value("answers") == {me: [[me, 5_000_000], [me] * 3] for me in names}
    assert len({job.name for job in stored_jobs()}) == 20
    kernels[0].run("%train clean")
    for job in stored_jobs() if backend != "local" else ():
        eventually(lambda job=job: not leftovers(backend, selector(home, job.name)))
    for kernel in kernels:
        own = psutil.Process(kernel.manager.provisioner.pid)
        eventually(lambda own=own: not own.children())
