"""What release 0.1.0 has stored or started, with that release's own package from the project's history."""

import io
import subprocess
import tarfile
from pathlib import Path

import pytest

from tests.support import plugins
from tests.support.backends import IS_REQUIRED, leftovers, selector
from tests.support.kernel import eventually

ROOT, RELEASE = Path(__file__).parents[2], "1e418ee"
UNTIL_INTERRUPTED = "import signal; signal.pthread_sigmask(signal.SIG_BLOCK, [2]); print('one'); signal.sigwait([2])"


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """A folder with its package."""
    archive = subprocess.run(["git", "archive", RELEASE, "jupyter_trainer"], cwd=ROOT, capture_output=True, check=False)
    if archive.returncode:
        (pytest.fail if IS_REQUIRED else pytest.skip)(f"this checkout lacks the commit {RELEASE}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder := tmp_path_factory.mktemp("release"), filter="data")
    (folder / "jupyter_trainer/frontend/static").symlink_to(ROOT / "jupyter_trainer/frontend/static")
    return folder


@pytest.fixture
def old_kernel(release, new_kernel):
    def start(*more_paths):
        kernel = new_kernel(PYTHONPATH=":".join(map(str, [release, *more_paths])))
        assert kernel.value("__import__('jupyter_trainer').__file__").startswith(str(release))
        return kernel

    return start


@pytest.mark.backends("local", "docker", "kubernetes", on_hosts=False)
@pytest.mark.ci_on("local", "docker", "kubernetes")
def test_job_that_it_started_is_attached_and_those_that_it_stored_open(old_kernel, kernel, backend, home):
    old = old_kernel()
    old.run("import os\nclass Model: weight = 0\nmodel, data = Model(), os.urandom(1_000_000)")
    # Both values are of classes of the runtime's own.
    old.run("%%train --name stored\nfrom jupyter_trainer import Status\nstatus = Status.FAILED\nlines = !echo a")
    old.start(
        f"%%train --name night --nodes 2\n{UNTIL_INTERRUPTED}\n"
        "print('two'); model.weight = len(data); open('done', 'w').close()\n5"
    )
    old.until(lambda cell: cell.stdout.count("one") == 2)
    old.kill()
    assert [(job["name"], job["status"]) for job in kernel.command("list")] == [
        ("stored", "Complete"),
        ("night", "Running"),
    ]
    kernel.start("%train attach night")
    kernel.until(lambda cell: cell.stdout.count("one") == 2)
    kernel.interrupt()
    cell = kernel.finish()
    assert (cell.stdout.count("two"), cell.result, cell.error, cell.warnings) == (2, "5", None, "")
    assert (kernel.value("[model.weight, type(model) is Model]"), Path("done").exists()) == ([1_000_000, True], True)
    eventually(lambda: backend == "local" or not leftovers(backend, selector(home, "night")))
    assert not kernel.run("%train pull stored").warnings
    assert kernel.value("[status.is_final, lines.s]") == [True, "a"]


@pytest.mark.slow
def test_backend_that_was_written_for_it_works_on_both(old_kernel, new_kernel, tmp_path):
    source = (Path(__file__).parents[1] / "support/earlier_backend.py").read_text()
    plugins.install(site := tmp_path / "site", "earlier_backend", source, "earlier = earlier_backend:EarlierBackend")
    dies_once = "if not this_job.attempt: print('begun'); time.sleep(1); os.kill(os.getppid(), 9); time.sleep(60)"
    for kernel in (old_kernel(site), new_kernel(PYTHONPATH=str(site))):
        kernel.run("import os, time\nfrom pathlib import Path\nfrom jupyter_trainer import this_job\nnumbers = [20]")
        kernel.run(f"%%train -b earlier --retries 1\n{dies_once}\nnumbers += [22, this_job.attempt, Path.cwd().name]")
        assert kernel.value("numbers") == [20, 22, 1, "there"]
        assert "does not support --cpu" in kernel.refusal("%%train -b earlier --cpu 1\n1")
        assert kernel.command("top node -b earlier")["gpus_free"] == 1
        assert kernel.command("data list -b earlier") == []
        assert kernel.command("doctor -b earlier")[0]["finding"] == "as it always was"
        kernel.run("%train clean --all")
