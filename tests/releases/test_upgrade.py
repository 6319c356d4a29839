"""What earlier releases have stored or started, with their own packages from the project's history."""

import io
import json
import os
import subprocess
import tarfile
from functools import cache
from pathlib import Path

import pytest

from jupyter_trainer.backends import backend_of
from jupyter_trainer.jobs import sessions
from jupyter_trainer.jobs.folder import JobFolder
from jupyter_trainer.runtime.system import is_locked
from jupyter_trainer.workers import pools
from tests.support.backends import HOSTS, IS_REQUIRED, REMOTE, configure, leftovers, selector
from tests.support.kernel import eventually

ROOT = Path(__file__).parents[2]
FIRST, SECOND = "1e418ee", "d206e66"
"""Both call themselves 0.1.0. The first has neither sessions nor the SSH and Slurm backends."""
EARLIER = "An earlier release of jupyter-trainer (0.1.0) started"
SETUP = "import os, time\nclass Model: weight = 0\nmodel, data = Model(), os.urandom(1_000_000)"
TRAINING = "model.weight = len(data); open('done', 'w').close(); print('two')\n5"
UNTIL_INTERRUPTED = "import signal; signal.pthread_sigmask(signal.SIG_BLOCK, [2]); print('one'); signal.sigwait([2])"
UNTIL_TOLD = "print('one')\nwhile not os.path.exists('go'): time.sleep(0.05)"

pytestmark = pytest.mark.slow


def case(backend, *values, tier="ci"):
    marks = [getattr(pytest.mark, backend), *([pytest.mark.thorough] if tier == "thorough" else [])]
    return pytest.param(backend, *values, marks=marks)


@pytest.fixture(scope="session")
def package_of(tmp_path_factory):
    @cache
    def unpack(commit):
        command = ["git", "archive", commit, "jupyter_trainer"]
        if (archive := subprocess.run(command, cwd=ROOT, capture_output=True, check=False)).returncode:
            (pytest.fail if IS_REQUIRED else pytest.skip)(f"this checkout lacks the commit {commit}")
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(folder := tmp_path_factory.mktemp(commit), filter="data")
        (folder / "jupyter_trainer/frontend/static").symlink_to(ROOT / "jupyter_trainer/frontend/static")
        return folder

    return unpack


@pytest.fixture
def old_kernel(package_of, new_kernel):
    def start(release):
        kernel = new_kernel(PYTHONPATH=f"{package_of(release)}{os.pathsep}{os.environ['PYTHONPATH']}")
        assert kernel.value("__import__('jupyter_trainer').__file__").startswith(str(package_of(release)))
        kernel.run(SETUP)
        return kernel

    return start


def leave_running(old, cell):
    old.start(cell)
    old.until(lambda cell: "one" in cell.stdout)
    old.kill()


def is_over(worker):
    return backend_of(worker).inspect(worker).is_over


def listed(kernel, name="night"):
    """A cluster also lists the jobs of the tests that run beside this one."""
    return [(job["name"], job["status"]) for job in kernel.command("list") if job["name"] == name]


def assert_opens_whole(kernel, cell):
    assert (cell.stdout, cell.result, cell.error, cell.warnings) == ("one\ntwo\n", "5", None, "")
    assert (kernel.value("[model.weight, type(model) is Model]"), Path("done").exists()) == ([1_000_000, True], True)


@pytest.mark.parametrize("release", [FIRST, SECOND])
def test_stored_job_opens_with_values_of_the_runtimes_own(old_kernel, kernel, release):
    old = old_kernel(release)
    old.run("import jupyter_trainer; from jupyter_trainer import Status, TrainerError, this_job")
    old.run(
        "%%train --name stored\nlines = !echo a\nstatus, error, job, report = Status.FAILED, TrainerError('e'), "
        "this_job, this_job.report\nshow = display\nfrom IPython.display import clear_output as clear"
    )
    old.run("stored = jupyter_trainer.TrainerClient().get_job('stored'); stored.inspect(); state = stored.state()")
    old.run("%%train --name state\nstate.reason = 'changed'; handles = [stored]")
    assert not kernel.run("%train pull stored\n%train pull state").warnings
    facts = "[status.is_final, lines.s, str(error), job.rank, callable(report), callable(show), callable(clear)]"
    assert kernel.value(facts) == [True, "a", "e", 0, True, True, True]
    assert kernel.value("[state.reason, state.status, handles[0].status]") == ["changed", "Complete", "Complete"]


@pytest.mark.backends("folders")
def test_stored_job_opens_with_handles_of_other_jobs(old_kernel, kernel):
    old = old_kernel(SECOND)
    old.run("%%train -b local --sweep rate=[1,2] --as sweep\n1")
    old.run("%%train --name warm --keep-warm 1\n1")
    old.run("%%train -b local --name kept --session s\n1")
    old.run("from jupyter_trainer import TrainerClient; jobs = [*map(TrainerClient().get_job, ['warm', 'kept'])]")
    old.run("[job.inspect() for job in jobs]")
    old.run("%%train -b local --name handles\nhandles = [sweep, *jobs]")
    assert not kernel.run("%train pull handles").warnings
    assert kernel.value("[[row['rate'] for row in handles[0].table()], handles[1].status]") == [[1, 2], "Complete"]


def test_sweep_opens_by_its_name(old_kernel, kernel):
    old_kernel(SECOND).run("%%train --name grid --sweep rate=[1,2]\nscore = 3 * rate")
    kernel.run("%train attach grid --as sweep\nsweep.best('score').pull()")
    assert kernel.value("[[row['rate'] for row in sweep.table()], score]") == [[1, 2], 6]
    assert "another release of jupyter-trainer has stored it" in kernel.refusal("%train rerun grid-t1")


def test_file_from_save_opens(old_kernel, kernel):
    old = old_kernel(SECOND)
    old.run(f"%%train --name night\nprint('one'); {TRAINING}")
    old.run("%train save night -o night.zip\n%train delete night")
    kernel.run("%train load night.zip")
    assert_opens_whole(kernel, kernel.run("%train attach night"))


@pytest.mark.parametrize("release", [FIRST, SECOND])
def test_running_local_job_is_followed_from_its_folder(old_kernel, kernel, home, release):
    leave_running(old_kernel(release), f"%%train --name night --start-timeout 30 --retries 1\n{UNTIL_TOLD}\n{TRAINING}")
    kernel.run("%train clean --all")
    assert listed(kernel) == [("night", "Running")]
    assert EARLIER in kernel.run("%train get night").said("answer")
    assert "only that release can stop it" in kernel.refusal("%train stop night")
    kernel.start("%train attach night")
    kernel.until(lambda cell: "one" in cell.stdout)
    kernel.interrupt()
    assert "only that release can stop it" in kernel.finish().error[1]
    kernel.start("%train attach night")
    kernel.until(lambda cell: "one" in cell.stdout)
    Path("go").touch()
    assert_opens_whole(kernel, kernel.finish())


@pytest.mark.parametrize("release", [FIRST, SECOND])
def test_clean_removes_the_folders_of_warm_processes_that_have_expired(old_kernel, kernel, home, release):
    old_kernel(release).run("%%train --keep-warm 1\n1")
    (lock,) = home.glob("warm/*/lock")
    eventually(lambda: not is_locked(lock))
    kernel.run("%train clean")
    assert not (home / "warm").exists()


@pytest.mark.parametrize(
    ("backend", "release", "options"),
    [
        case("ssh", SECOND, ""),
        case("slurm", SECOND, "", tier="thorough"),
        case("kubernetes", SECOND, "--storage training-data"),
        case("kubernetes", FIRST, "--storage training-data", tier="thorough"),
    ],
    indirect=["backend"],
)
def test_job_on_a_host_or_claim_comes_back_when_it_ends(old_kernel, kernel, backend, home, release, options):
    name = f"stored-{release}"
    leave_running(old_kernel(release), f"%%train --name {name} {options}\nprint('one'); time.sleep(8); {TRAINING}")
    assert listed(kernel, name) == [(name, "Running")]
    said = kernel.run(f"%train clean --all\n%train get {name}").said("answer")
    assert (EARLIER in said, "come here once it has ended" in said) == (True, True)
    assert_opens_whole(kernel, kernel.attempt(f"%train attach {name}"))
    eventually(lambda: not leftovers(backend, selector(home, name)))


@pytest.mark.parametrize(
    ("backend", "release", "options"),
    [
        case("docker", FIRST, ""),
        case("docker", SECOND, "--keep-warm 60"),
        case("docker", SECOND, "--nodes 2 --retries 1", tier="thorough"),
        case("docker", FIRST, "--keep-warm 60", tier="thorough"),
        case("podman", FIRST, "", tier="thorough"),
        case("podman", SECOND, "", tier="thorough"),
        case("ssh", SECOND, "--keep-warm 60", tier="thorough"),
    ],
    indirect=["backend"],
)
def test_unfetched_results_open_from_the_ended_instance(old_kernel, kernel, backend, home, release, options):
    quiet = "if os.environ.get('RANK', '0') != '0': print = len"
    cell = f"%%train --name night --hold 1 {options}\n{quiet}\nprint('one'); time.sleep(2); {TRAINING}"
    leave_running(old_kernel(release), cell)
    (worker,) = pools.pools() or [JobFolder(home / "jobs/night")]
    eventually(lambda: is_over(worker))
    label = f"jupyter-trainer/id={worker.record.id}"
    cell = kernel.attempt("%train attach night")
    cell.stdout = cell.stdout.replace("[rank 0] ", "")
    assert_opens_whole(kernel, cell)
    eventually(lambda: not leftovers(backend, label))


@pytest.mark.parametrize(
    ("backend", "release", "options"),
    [
        case("docker", SECOND, "--keep-warm 60"),
        case("docker", FIRST, "--retries 1", tier="thorough"),
        case("kubernetes", SECOND, "", tier="thorough"),
    ],
    indirect=["backend"],
)
@pytest.mark.thorough
def test_held_results_are_left_for_their_release(old_kernel, kernel, new_server, home, release, options):
    name = f"held-{release}"
    leave_running(old_kernel(release), f"%%train --name {name} {options}\nprint('one'); time.sleep(2); {TRAINING}")
    record = json.loads((path := home / f"jobs/{name}/job.json").read_text())
    path.write_text(json.dumps(record | {"options": record["options"] | {"start_timeout": 0.1}}))
    server = new_server()
    eventually(lambda: EARLIER in str(server.call("jobs")))
    refusal = kernel.refusal(f"%train attach {name}")
    assert (EARLIER in refusal, f"`jupyter trainer attach {name}`" in refusal) == (True, True)
    assert "only that release can stop it" in kernel.refusal(f"%train stop {name}")
    kernel.run("%train clean --all")
    kernel.run("%%train --keep-warm 1\n1")
    assert listed(kernel, name) == [(name, "Running")]
    assert old_kernel(release).run(f"!jupyter trainer attach {name}").stdout.split()[:2] == ["one", "two"]
    assert_opens_whole(kernel, kernel.attempt(f"%train attach {name}"))


@pytest.mark.backends("local", "docker", "ssh")
@pytest.mark.ci_on("local", "ssh")
def test_delete_removes_a_running_job(old_kernel, kernel, backend, home):
    leave_running(old_kernel(SECOND), f"%%train --name night\n{UNTIL_INTERRUPTED}")
    label, agent = selector(home, "night"), (home / "jobs/night/node-0.lock")
    process = Path("/proc", agent.read_text().strip(), "cwd") if backend == "local" else None
    kernel.run("%train delete night")
    assert listed(kernel) == []
    eventually(lambda: not (process.exists() if process else leftovers(backend, label)))


def test_job_that_has_lost_an_instance_is_left_for_its_release_to_retry(old_kernel, kernel, home):
    dies = "if not this_job.attempt:\n    print('one'); time.sleep(2); os.kill(os.getppid(), 9); time.sleep(60)"
    cell = f"%%train --name night --retries 1\nfrom jupyter_trainer import this_job\n{dies}\n{TRAINING}"
    leave_running(old_kernel(SECOND), cell)
    assert "Only that release can try it again" in kernel.refusal("%train attach night")
    old_kernel(SECOND).run("%train attach night")
    assert listed(kernel) == [("night", "Complete")]


@pytest.mark.backends("local", *REMOTE, *HOSTS, on_hosts=False)
@pytest.mark.ci_on("local", "ssh")
def test_session_is_left_alone_until_it_has_saved_and_then_opens_whole(old_kernel, kernel, backend):
    if backend == "kubernetes":
        configure(storage="training-data")
    old = old_kernel(SECOND)
    old.run("%%train --session s --keep-above 1000 --keep-warm 8\nmodel.data = data[:5000]; large = [model, data * 2]")
    old.kill()
    assert f"{EARLIER} session s" in kernel.refusal("%%train --session s\n1")
    assert "`jupyter trainer end s`" in kernel.refusal("%train end s")
    assert "`jupyter trainer end s`" in kernel.refusal("%train fetch large")
    assert EARLIER in kernel.run("%train clean --all\n%train sessions").said("answer")
    (session,) = sessions.all_sessions()
    eventually(lambda: is_over(session))
    assert [(each["status"], "large" in str(each["kept"])) for each in kernel.command("sessions")] == [("Saved", True)]
    assert not kernel.run("%train fetch large").warnings
    assert kernel.value("[len(large[0].data), len(large[1])]") == [5000, 2_000_000]
    eventually(lambda: backend == "local" or not leftovers(backend, f"jupyter-trainer/id={session.record.id}"))


@pytest.mark.backends("local", "docker")
@pytest.mark.ci_on("local")
def test_session_that_its_release_has_ended_goes_on_here(old_kernel, kernel):
    old = old_kernel(SECOND)
    old.run("%%train --session s --keep-above 1000\nlarge = data * 2")
    assert EARLIER in kernel.refusal("%%train --session s\n1")
    old.run("!jupyter trainer end s")
    assert kernel.run("%%train --session s\nlen(large)").result == "2000000"


@pytest.mark.backends("local", "docker")
def test_session_with_a_running_cell_is_removed_only_by_discard(old_kernel, kernel):
    leave_running(old_kernel(SECOND), f"%%train --session s --name night\n{UNTIL_INTERRUPTED}")
    for command in ("stop", "delete"):
        assert "end s --discard" in kernel.refusal(f"%train {command} night")
    kernel.run("%train clean --all")
    assert listed(kernel) == [("night", "Running")]
    kernel.run("%train end s --discard")
    assert kernel.command("sessions") == []
    eventually(lambda: listed(kernel) == [("night", "Failed")])


@pytest.mark.backends("folders")
def test_job_of_a_newer_release_is_left_alone_even_when_it_has_ended(new_kernel, kernel, home):
    leave_running(new_kernel(), "%%train --name night --hold 1\nimport time; print('one'); time.sleep(2)")
    record = json.loads((path := home / "jobs/night/job.json").read_text())
    path.write_text(json.dumps(record | {"release": "0.10.0"}))
    eventually(lambda: is_over(JobFolder(path.parent)))
    assert "A newer release of jupyter-trainer (0.10.0) started" in kernel.refusal("%train attach night")
    kernel.run("%train clean --all")
    assert listed(kernel) == [("night", "Running")]
    assert leftovers("folders", selector(home, "night"))
