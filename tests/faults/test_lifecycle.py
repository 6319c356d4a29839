"""The kinds of fault in a job's life: mistaken identity, waits without end, hidden errors, and leftovers."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from jupyter_trainer import JobNotFoundError
from jupyter_trainer.client.registry import find_job, stored_jobs
from jupyter_trainer.runtime.processes import pid_in
from jupyter_trainer.runtime.protocol import wire
from jupyter_trainer.workers.choice import call
from jupyter_trainer.workers.pools import pools
from tests.support import faults, plugins
from tests.support.backends import engine, folders_place, leftovers, selector
from tests.support.kernel import eventually

on_folders = pytest.mark.backends("folders")
SLEEP = "import time; print('in'); time.sleep(600)"
AWAIT_GO = "while not os.path.exists({!r}): time.sleep(0.02)"
# The example backend, with a hitch in each method for as long as a file of that name says so.
MOODY = """
import time
from pathlib import Path
from folders_backend import FoldersBackend
from jupyter_trainer.backends import Observation
from jupyter_trainer.errors import PermanentError, TrainerError

def hitch(name):
    if Path(name).exists():
        return eval(Path(name).read_text())

def throw(error):
    raise error

def gate(name):
    Path(name).touch()
    while Path(name).exists(): time.sleep(0.01)

class MoodyBackend(FoldersBackend):
    def start(self, folder, secrets):
        super().start(folder, secrets)
        hitch("start")
    def inspect(self, folder):
        return hitch("inspect") or super().inspect(folder)
    def connect(self, folder):
        return hitch("connect") or super().connect(folder)
    def remove(self, folder):
        return hitch("remove") or super().remove(folder)
"""


@pytest.fixture
def moody(backend, tmp_path, monkeypatch):
    """Has all jobs go to `MoodyBackend`. Call it with a method's name and a hitch, or with None to mend it."""
    plugins.install(site := tmp_path / "site", "moody_backend", MOODY, "moody = moody_backend:MoodyBackend")
    monkeypatch.setenv("PYTHONPATH", f"{os.environ['PYTHONPATH']}{os.pathsep}{site}")
    Path("jupyter_trainer.toml").write_text('backend = "moody"')

    def set_hitch(method, code):
        Path(f"{method}.new").write_text(code or "None")
        Path(f"{method}.new").replace(method)

    yield set_hitch
    # This process does not know the backend.
    for method in ("inspect", "connect", "remove"):
        set_hitch(method, None)
    for job in stored_jobs("moody"):
        subprocess.run(["jupyter", "trainer", "delete", job.name], check=True, capture_output=True)


def statuses(kernel):
    return {job["name"]: job["status"] for job in kernel.command("list")}


# A name is not an identity.


@on_folders
@pytest.mark.slow
def test_supervisor_of_a_deleted_job_leaves_the_next_of_its_name_alone(moody, new_kernel, cli, home):
    first, second = new_kernel(), new_kernel()
    moody("inspect", "Observation(waiting='Pending')")
    first.run(f"%%train --name exp --background --as job\n{SLEEP}")
    old = selector(home, "exp")
    moody("inspect", "gate('looking') or Observation(is_over=True, failure='Deleted')")
    eventually(Path("looking").exists)
    moody("inspect", None)
    cli("delete", "exp", "--here-only")
    second.start(f"%%train --name exp\nimport os, time; print('in')\n{AWAIT_GO.format(os.path.abspath('go'))}\n42")
    second.until(lambda cell: cell.stdout)
    Path("looking").unlink()
    eventually(lambda: "job exp" not in first.value("[each.name for each in __import__('threading').enumerate()]"))
    assert first.value("repr(job)") == "<Job exp: deleted>"
    for action in ("job.stop()", "job.delete()", "job.logs()"):
        assert "has been deleted" in first.refusal(action)
    Path("go").touch()
    assert (second.finish().result, statuses(second)) == ("42", {"exp": "Complete"})
    for process in plugins.processes_under(folders_place(old)):
        process.kill()


@pytest.mark.slow
def test_deleting_a_name_twice_never_takes_another_job(cli):
    for name in ("exp", "exp-1"):
        cli("submit", "--name", name, "true")
    deleted = find_job("exp-1", {})
    cli("delete", "exp-1")
    for command in ("delete", "stop"):
        assert 'There is no job "exp-1"' in cli(command, "exp-1", code=1)
    cli("submit", "--name", "exp-1", "true")
    with pytest.raises(JobNotFoundError):
        deleted.delete()
    assert [job.name for job in stored_jobs()] == ["exp", "exp-1"]


# Only what is ours is removed.


@pytest.mark.backends("kubernetes")
@pytest.mark.skipif("TESTBED_NOTEBOOK_KUBECONFIG" not in os.environ, reason="needs the test bed's claim")
@pytest.mark.parametrize("below", ["shared", pytest.param("", marks=pytest.mark.thorough)])
def test_warm_pod_never_tidies_a_volume_of_the_users(kernel, folder, below):
    volume = {"name": "mine", "persistentVolumeClaim": {"claimName": "training-data"}}
    mount = {"name": "mine", "mountPath": str(folder / below)}
    Path("patch.json").write_text(json.dumps({"volumes": [volume], "containers": [{"volumeMounts": [mount]}]}))
    kernel.run(f"import os; kept = {str(folder / below / os.urandom(4).hex())!r}")
    kernel.run("%%train --keep-warm 1m --pod-patch patch.json --exclude '*'\nopen(kept, 'w').close()")
    kernel.run("%%train --keep-warm 1m --pod-patch patch.json --exclude '*'\nos.remove(kept)")


# An interrupt, or a failure, in a gap.


@on_folders
@pytest.mark.slow
def test_interrupts_while_the_backend_makes_instances_end_the_job(moody, new_kernel, home):
    kernel = new_kernel()
    moody("start", "gate('starting')")
    kernel.start(f"%%train --name gap\n{SLEEP}")
    eventually(Path("starting").exists)
    kernel.interrupt()
    eventually((home / "jobs/gap/end-request.json").exists)
    kernel.interrupt()
    assert kernel.finish().error[0] == "KeyboardInterrupt"
    assert kernel.command("get")["phase"] == "Launching"
    Path("starting").unlink()
    eventually(lambda: statuses(kernel) == {"gap": "Stopped"})
    assert not leftovers("folders", selector(home, "gap"))


@on_folders
def test_launch_that_cannot_be_undone_is_a_failed_job_that_clean_finishes(moody, new_kernel, home):
    kernel = new_kernel()
    moody("start", "throw(TrainerError('The API is down.'))")
    assert kernel.refusal(f"%%train\n{SLEEP}") == "The API is down."
    assert statuses(kernel) == {}
    moody("remove", "throw(TrainerError('It is still down.'))")
    assert kernel.refusal(f"%%train --name half\n{SLEEP}") == "The API is down."
    assert statuses(kernel) == {"half": "Failed"}
    assert leftovers("folders", selector(home, "half"))
    moody("remove", None)
    kernel.run("%train clean")
    assert not leftovers("folders", selector(home, "half"))


@pytest.mark.backends("docker", "podman", "kubernetes")
@pytest.mark.thorough
def test_clean_finds_by_label_only_what_this_home_has_lost(new_kernel, backend, home, tmp_path, cli, monkeypatch):
    kernel, labels = new_kernel(), {}
    for name, options in (("lost", "--nodes 2"), ("forgotten", ""), ("kept", "")):
        kernel.run(f"%train submit --name {name} {options} 'sleep 600'")
        labels[name] = selector(home, name)
    kernel.kill()
    shutil.copytree(home / "jobs/forgotten", tmp_path / "forgotten")
    cli("delete", "forgotten", "--here-only")
    shutil.rmtree(home / "jobs/lost")
    shutil.copytree(home / "places", tmp_path / "copy/places")
    with monkeypatch.context() as patch:
        patch.setenv("JUPYTER_TRAINER_HOME", str(tmp_path / "copy"))
        cli("clean", "--all")
    assert all(leftovers(backend, label) for label in labels.values())
    cli("clean")
    eventually(lambda: not leftovers(backend, labels["lost"]))
    assert [bool(leftovers(backend, labels[name])) for name in ("forgotten", "kept")] == [True, True]
    shutil.copytree(tmp_path / "forgotten", home / "jobs/forgotten")


@pytest.mark.slow
def test_interrupt_stops_a_replay(kernel):
    kernel.run("%%train --background --as job\nfor number in range(4000): display(number)\nanswer = 1")
    # Each display takes so long that the replay cannot end by itself.
    kernel.run(
        "job.wait(); import time; shell = get_ipython(); publish = shell.display_pub.publish\n"
        "shell.display_pub.publish = lambda *data, **more: publish(*data, **more) or time.sleep(0.1)"
    )
    try:
        kernel.start("%train attach")
        kernel.until(lambda cell: cell.displays)
        kernel.interrupt()
        cell = kernel.finish()
    finally:
        kernel.run("del shell.display_pub.publish")
    assert (cell.error[0], kernel.value("'answer' in globals()")) == ("KeyboardInterrupt", False)
    assert "earlier output was passed over" in cell.said("note")


# Every wait ends.


@on_folders
@pytest.mark.slow
def test_permanent_error_fails_a_new_job_and_spares_one_that_trains(moody, new_kernel, home):
    kernel = new_kernel()
    moody("connect", "throw(PermanentError('You may not.'))")
    assert "failed. You may not." in kernel.refusal(f"%%train --name new\n{SLEEP}")
    assert not leftovers("folders", selector(home, "new"))
    moody("connect", None)
    kernel.start(f"%%train --name old\nimport os, time; print('in')\n{AWAIT_GO.format(os.path.abspath('go'))}\n42")
    kernel.until(lambda cell: cell.stdout)
    kernel.kill()
    moody("connect", "throw(PermanentError('You may not.'))")
    kernel = new_kernel()
    assert "has not ended, but cannot be followed from here. You may not." in kernel.refusal("%train attach old")
    moody("connect", None)
    Path("go").touch()
    assert kernel.run("%train attach old").result == "42"


@pytest.mark.backends("docker")
@pytest.mark.thorough
def test_warm_container_that_is_frozen_is_given_up_at_the_start_timeout(kernel):
    kernel.run("%%train --keep-warm 5m\n1")
    label = f"jupyter-trainer/id={pools()[0].record.id}"
    engine("docker").kill(leftovers("docker", label)[0]["Id"], "SIGSTOP")
    message = kernel.refusal("%%train --keep-warm 5m --start-timeout 3s\n1")
    assert "--start-timeout of 3 s. Its first instance is up, but does not answer" in message
    assert not leftovers("docker", label)


@pytest.mark.thorough
def test_timeout_ends_a_job_whose_result_blocks_in_pickling(kernel):
    kernel.run("import time\nclass Slow:\n    def __getstate__(self): time.sleep(600)")
    message = kernel.refusal("%%train --timeout 1s\nfine, models = 1, {'best': Slow()}")
    assert 'as pickling "models" (in Slow.__getstate__) did not end' in message


# Our own errors can be seen, and harm no other job.


@on_folders
@pytest.mark.slow
def test_fault_in_a_backend_is_in_the_jobs_log(moody, new_kernel):
    kernel = new_kernel()
    kernel.run("%%train -b local --name sound\n1")
    for method in ("start", "inspect"):
        moody(method, "{}['oops']")
        assert "has a fault (KeyError: 'oops')" in kernel.refusal(f"%%train --name {method}\n{SLEEP}")
        log = kernel.command("get")["diagnostics"]
        assert log in kernel.run("%train get").said()
        assert f"in {method}\n" in Path(log).read_text()
        moody(method, None)
    assert statuses(kernel) == {"sound": "Complete", "start": "Failed", "inspect": "Failed"}


@on_folders
@pytest.mark.slow
def test_backend_that_is_gone_or_broken_harms_only_its_own_jobs(cli, tmp_path, monkeypatch):
    cli("submit", "--name", "orphan", "sleep 600")
    cli("submit", "--name", "sound", "-b", "local", "true")
    cli("attach", "sound")
    Path(os.environ["JUPYTER_CONFIG_DIR"], "jupyter_trainer.toml").unlink()
    plugins.install(
        site := tmp_path / "site", "broken_backend", "import no_such_sdk", "broken = broken_backend:Backend"
    )
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", os.environ["PYTHONPATH"].replace(os.environ["PYTHONPATH"].split(":")[-1], str(site)))
        orphan, sound = json.loads(cli("list", "--json"))
        assert ('There is no backend "folders"' in orphan["reason"], sound["status"]) == (True, "Complete")
        assert "Removed 1 job " in cli("clean", "--all")
        assert "--here-only" in cli("delete", "orphan", code=1)
        assert "No module named 'no_such_sdk'" in cli("submit", "-b", "broken", "true", code=1)
        assert "import no_such_sdk" in (tmp_path / "home/trainer.log").read_text()
        assert "no_such_sdk" in cli("doctor")


@on_folders
def test_lead_refuses_what_it_does_not_know(kernel):
    kernel.run(f"%%train --background\n{SLEEP}")
    (job,) = stored_jobs()
    eventually(job.logs)
    for request, words in (({"kind": "teleport"}, "does not know the request"), ({"kind": "sync"}, "TypeError")):
        with call(job.folder, job._backend) as channel:
            channel.send(request)
            with pytest.raises(wire.RefusedError, match=words):
                channel.receive()


# Looking does not act with the looker's environment.


@pytest.mark.slow
def test_attempt_has_the_jobs_environment_or_waits(new_kernel, cli, home, monkeypatch):
    kernel = new_kernel(FLAVOUR="kernel")
    kernel.start(
        "%%train --name long --retries 2\nimport os, time\n"
        "print(os.environ['FLAVOUR'], 'EXTRA' in os.environ); time.sleep(600)"
    )
    kernel.until(lambda cell: cell.stdout)
    kernel.kill()
    os.kill(pid_in(home / "jobs/long/node-0.lock"), signal.SIGKILL)
    monkeypatch.setenv("FLAVOUR", "terminal")
    (waiting,) = eventually(lambda: [job for job in json.loads(cli("list", "--json")) if job["status"] != "Running"])
    assert (waiting["status"], "environment variable FLAVOUR" in waiting["reason"]) == ("Created", True)
    monkeypatch.setenv("FLAVOUR", "kernel")
    monkeypatch.setenv("EXTRA", "1")
    eventually(lambda: cli("logs") == "kernel False\n" * 2)


@pytest.mark.slow
def test_retry_in_the_kernel_has_the_environment_of_the_first_attempt(new_kernel, home):
    kernel = new_kernel(FLAVOUR="first")
    kernel.run(f"%%train --name long --retries 1 --background\nimport os; print(os.environ['FLAVOUR']); {SLEEP}")
    kernel.run("%env FLAVOUR=later")
    (job,) = stored_jobs()
    eventually(job.logs)
    os.kill(pid_in(home / "jobs/long/node-0.lock"), signal.SIGKILL)
    eventually(lambda: job.logs().count("first") == 2)


# Two clocks.


@pytest.mark.backends("folders", "kubernetes")
@pytest.mark.parametrize("skew_s", [3600, -3600])
@pytest.mark.slow
@pytest.mark.ci_on("folders")
def test_notebook_whose_clock_is_an_hour_off(new_kernel, skew_s):
    kernel = new_kernel()
    kernel.run(f"import time; real = time.time; time.time = lambda: real() + {skew_s}")
    assert kernel.run("%%train\n42").result == "42"
    assert 0 < kernel.command("get")["duration_s"] < 600
    assert "Removed 0 jobs" in kernel.run("%train clean --older-than 10m").said()
    assert "Removed 1 job " in kernel.run("%train clean --all").said()


# Nothing is left.


def as_a_plain_user(*words):
    """Run a command without root's right to pass over permissions."""
    powerless = [] if os.getuid() else ["setpriv", "--bounding-set=-dac_override,-dac_read_search,-fowner"]
    return subprocess.run([*powerless, "jupyter", "trainer", *words], capture_output=True, text=True, check=False)


@pytest.mark.skipif(sys.platform != "linux", reason="needs setpriv")
@pytest.mark.slow
def test_read_only_checkpoints_are_deleted_and_a_read_only_home_is_named(kernel, home):
    kernel.run(
        "%%train --name frozen\nfrom jupyter_trainer import this_job\n"
        "(best := this_job.checkpoint_dir / 'best').mkdir(); (best / 'weights').touch(); best.chmod(0o500)"
    )
    assert as_a_plain_user("delete", "frozen").stdout == "Job frozen is deleted.\n"
    assert not list((home / "jobs").iterdir())
    (home / "jobs").chmod(0o500)
    assert "Permission denied. Point JUPYTER_TRAINER_HOME at a folder that you can write to" in (
        as_a_plain_user("submit", "true").stderr
    )
    (home / "jobs").chmod(0o700)


@on_folders
def test_pool_of_a_job_that_was_forgotten_is_collected(kernel):
    kernel.run(f"%%train --keep-warm 5m --background --as job\n{SLEEP}")
    eventually(lambda: kernel.value("job.logs()"))
    label = f"jupyter-trainer/id={pools()[0].record.id}"
    kernel.run("%train clean")
    assert leftovers("folders", label)
    kernel.run("%train delete --here-only\n%train clean")
    eventually(lambda: not pools() and not leftovers("folders", label))


@pytest.mark.slow
@on_folders
def test_job_can_be_deleted_from_a_full_disk(new_kernel, home):
    with ExitStack() as stack:
        faults.small_disk(home, stack)
        kernel = new_kernel()
        kernel.run(f"%%train --name big --background --as job\n{SLEEP}")
        eventually(lambda: kernel.value("job.logs()"))
        label = selector(home, "big")
        faults.fill(home)
        kernel.run("%train delete big")
        assert (statuses(kernel), leftovers("folders", label)) == ({}, [])


# A backend's own options.


@on_folders
@pytest.mark.slow
def test_backends_own_option_is_in_the_one_table(kernel, tmp_path, cli):
    (tmp_path / "other").mkdir()
    cell = kernel.run("%%train --scratch ../other\nimport os; print(os.getcwd())")
    assert cell.stdout.startswith(f"{tmp_path}/other/folders-")
    assert "--scratch PATH" in cli("submit", "--help")
    assert "--scratch" in kernel.ask("complete", "%%train --scr")["matches"]
    assert kernel.command("config")["scratch"] == str(tmp_path / "scratch")
    assert "The local backend ignores --scratch." in kernel.run("%%train -b local\n1").said("note")
    assert "does not support --memory" in kernel.refusal("%%train --memory 1Gi\n1")
