"""`--retries`: a job that loses an instance starts again from its checkpoints."""

import os
import signal
import socket
import subprocess
import threading
from contextlib import ExitStack, closing

import psutil
import pytest
from docker.errors import APIError
from filelock import FileLock

from jupyter_trainer.client.registry import stored_jobs
from jupyter_trainer.runtime.folder.layout import Layout, save
from jupyter_trainer.runtime.folder.plan import Plan
from jupyter_trainer.runtime.folder.state import State
from jupyter_trainer.runtime.notices import Notifier
from jupyter_trainer.runtime.processes import pid_in
from jupyter_trainer.runtime.protocol import checkpoints
from jupyter_trainer.runtime.protocol.wire import Channel
from jupyter_trainer.runtime.status import Status
from jupyter_trainer.runtime.worker.lead import Lead
from jupyter_trainer.workers.pools import pools
from tests.support.backends import engine, folders_place, kubectl, leftovers, objects, selector
from tests.support.cluster import on_test_bed
from tests.support.kernel import eventually
from tests.support.tiers import marks_for

WARM = "--keep-warm 5m"
MODEL = """
import json, os, signal, time
from jupyter_trainer import this_job
class Line:
    slope, steps = 0.0, 0
    def learn(self):
        self.slope -= 0.1 * sum((self.slope * x - 3 * x) * x for x in (0.5, 1, 1.5)) / 3
        self.steps += 1
model, whole = Line(), Line()
for _ in range(30): whole.learn()
"""
# The first attempt saves at step 10, trains on to step 15, and waits there for its fate.
TRAINING = """
saved = this_job.checkpoint_dir / 'last.json'
def save(*details):
    if this_job.rank == 0: saved.write_text(json.dumps(vars(model)))
    if details: print('warned'); os._exit(1)
signal.signal(signal.SIGTERM, save)
if this_job.attempt: vars(model).update(json.loads(saved.read_text()))
resumed = [this_job.attempt, model.steps]
print('from', *resumed)
while model.steps < 30:
    model.learn()
    if model.steps == 10: save()
    if model.steps == 15 and not this_job.attempt: print('waiting'); time.sleep(600)
"""


def kill_agent(home, node, number=signal.SIGKILL):
    os.kill(pid_in(home / f"jobs/long/node-{node}.lock"), number)


def take_away(backend, label, home, node, how):
    number = signal.SIGTERM if how == "evicted" else signal.SIGKILL
    if backend == "local":
        kill_agent(home, node, number)
    elif backend == "folders":
        os.kill(pid_in(folders_place(label) / f"{node}/lock"), number)
    elif backend == "kubernetes":
        pod = sorted(each["metadata"]["name"] for each in objects("pods", label))[node]
        kubectl("delete", "pod", pod, "--wait=false")
    else:
        api, found = engine(backend), leftovers(backend, label)
        (victim,) = (each["Id"] for each in found if each.get("Names", [""])[0].endswith(f"-{node}"))
        try:
            api.stop(victim, timeout=30) if how == "evicted" else api.remove_container(victim, force=True)
        except APIError as error:
            # Podman tidies up after a stop, by when the job may have started the lead again to fetch its checkpoint.
            if "refusing to clean up" not in str(error):
                raise


@pytest.fixture
def holding_crds(tmp_path_factory):
    """Call it with a job's options. A test of TrainJobs elsewhere changes their CRD."""
    with ExitStack() as stack:
        lock = FileLock(tmp_path_factory.getbasetemp().parent / "crds.lock")
        yield lambda options: "trainjob" in options and stack.enter_context(lock)


def case(backend, *values, tier="plain"):
    return pytest.param(backend, *values, marks=[getattr(pytest.mark, backend), *marks_for("", tier)])


@pytest.mark.parametrize(
    ("backend", "options", "nodes", "node", "how", "step"),
    [
        case("local", "", 1, 0, "evicted", 15),
        case("local", "", 2, 0, "killed", 10),
        case("local", "", 2, 1, "killed", 15),
        case("folders", "", 2, 0, "killed", 10),
        case("folders", "", 2, 1, "evicted", 15, tier="ci"),
        case("folders", WARM, 1, 0, "evicted", 15, tier="ci"),
        case("docker", "", 2, 0, "killed", 10),
        case("docker", "", 2, 1, "evicted", 15, tier="thorough"),
        case("docker", WARM, 2, 1, "evicted", 15, tier="thorough"),
        case("docker", WARM, 1, 0, "killed", 10, tier="thorough"),
        case("podman", "", 2, 0, "evicted", 15, tier="thorough"),
        case("kubernetes", "", 2, 0, "evicted", 15),
        case("kubernetes", "", 2, 1, "evicted", 15, tier="thorough"),
        case("kubernetes", WARM, 2, 0, "evicted", 15, tier="thorough"),
        case("kubernetes", "--kind pytorchjob", 2, 1, "evicted", 15, tier="thorough"),
        case("kubernetes", "--kind pytorchjob", 2, 0, "evicted", 15, tier="thorough"),
        case("kubernetes", "--kind tfjob", 1, 0, "evicted", 15, tier="thorough"),
        case("kubernetes", "--kind tfjob --storage training-data", 2, 0, "evicted", 15, tier="thorough"),
        case("kubernetes", "--kind trainjob", 2, 0, "evicted", 15),
        case("kubernetes", "--kind trainjob", 2, 1, "evicted", 15, tier="thorough"),
    ],
    indirect=["backend"],
)
def test_model_resumes_from_its_checkpoint(kernel, backend, home, holding_crds, options, nodes, node, how, step):
    holding_crds(options)
    kernel.run(MODEL)
    kernel.start(f"%%train --name long --retries 1 --nodes {nodes} {options}{TRAINING}")
    kernel.until(lambda cell: cell.stdout.count("waiting") == nodes)
    if "--storage" not in options:
        eventually((home / "jobs/long/checkpoints/last.json").exists)
    label = f"jupyter-trainer/id={pools()[0].record.id}" if options == WARM else selector(home, "long")
    take_away(backend, label, home, node, how)
    cell = kernel.finish()
    assert not cell.error
    assert kernel.value("[resumed, model.slope == whole.slope]") == [[1, step], True]
    assert (cell.stdout.count("from 0 0"), cell.stdout.count(f"from 1 {step}")) == (nodes, nodes)
    assert cell.stdout.count("warned") >= (step == 15)
    assert cell.said("note").count(f"Node {node} was lost, so the job starts again: retry 1 of 1.") == 1
    assert "Only node 0's files" not in cell.said()
    eventually(lambda: backend == "local" or not leftovers(backend, label))


@pytest.mark.backends("kubernetes")
@pytest.mark.thorough
def test_machine_that_only_looks_leaves_the_last_checkpoint_for_the_jobs_own(new_kernel, home, tmp_path):
    own, onlooker = new_kernel(), new_kernel(JUPYTER_TRAINER_HOME=str(tmp_path / "elsewhere"))
    own.run(MODEL)
    own.start(f"%%train --name watched --retries 1 --kind tfjob{TRAINING}")
    eventually((home / "jobs/watched/checkpoints/last.json").exists)

    def seen():
        return next(job for job in onlooker.command("list") if job["name"] == "watched")

    eventually(lambda: seen()["status"] == "Running")
    (process := psutil.Process(own.manager.provisioner.pid)).suspend()
    try:
        take_away("kubernetes", selector(home, "watched"), home, 0, "evicted")
        eventually(lambda: seen()["status"] != "Running")
    finally:
        process.resume()
    assert not own.finish().error
    assert own.value("resumed") == [1, 15]


@on_test_bed
@pytest.mark.backends("kubernetes")
def test_job_on_storage_retries_and_ends_without_a_notebook(new_kernel, home):
    kernel = new_kernel()
    kernel.run(MODEL)
    kernel.start(f"%%train --name long --retries 2 --storage training-data{TRAINING}")
    kernel.until(lambda cell: "waiting" in cell.stdout)
    kernel.kill()
    take_away("kubernetes", selector(home, "long"), home, 0, "evicted")
    eventually(lambda: objects("jobs", selector(home, "long"))[0]["status"].get("succeeded"), 90)
    kernel = new_kernel()
    assert kernel.run("%train attach").stdout == "from 0 0\nwaiting\nwarned\nfrom 1 15\n"
    assert kernel.value("[resumed, model.steps]") == [[1, 15], 30]


@pytest.mark.backends("local", "folders")
@pytest.mark.plain_on("local")
def test_retries_run_out_and_are_not_spent_on_an_exception(kernel, backend, home):
    cell = kernel.start(
        "%%train --name long --retries 1\nfrom jupyter_trainer import this_job\nimport time\n"
        "print(this_job.attempt); time.sleep(600)"
    )
    for so_far in ("0\n", "0\n1\n"):
        kernel.until(lambda cell, so_far=so_far: cell.stdout == so_far)
        take_away(backend, selector(home, "long"), home, 0, "killed")
    assert "It has used up its --retries 1." in kernel.finish().error[1]
    cell = kernel.attempt(
        "%%train --retries 3 --nodes 2\nimport os\nif os.environ['RANK'] == '1': print('once'); 1 / 0"
    )
    assert (cell.error[0], cell.stdout) == ("ZeroDivisionError", "[rank 1] once\n")


@pytest.mark.slow
def test_stop_during_the_grace_period_ends_the_job(kernel, home):
    kernel.run(
        "%%train --name long --retries 5 --background\nimport signal, time\n"
        "signal.signal(signal.SIGTERM, lambda *_: print('warned')); print('in'); time.sleep(600)"
    )
    (job,) = stored_jobs()
    eventually(job.logs)
    kill_agent(home, 0, signal.SIGTERM)
    eventually(lambda: job.logs() == ["in", "warned"])
    job.stop()
    assert (job.status, job.state().attempt) == ("Stopped", 0)


def mirror(source, copy):
    ours, theirs = socket.socketpair()
    with Channel(ours) as sending, Channel(theirs) as receiving:
        sender = threading.Thread(target=checkpoints.send, args=(sending, source))
        sender.start()
        checkpoints.receive(receiving, copy)
        sender.join()
    return {path.relative_to(copy).as_posix(): path.read_text() for path in copy.rglob("*") if path.is_file()}


def test_mirror_never_takes_a_checkpoint_that_is_being_written(tmp_path):
    source, copy = tmp_path / "source", tmp_path / "copy"
    (source / "step-1").mkdir(parents=True)
    (source / "step-1/weights").write_text("first")
    (source / "latest").write_text("1")
    assert mirror(source, copy) == {"step-1/weights": "first", "latest": "1"}
    with subprocess.Popen(["sh", "-c", "exec cat > latest"], cwd=source, stdin=subprocess.PIPE) as writer:
        eventually(lambda: not (source / "latest").read_text())
        assert mirror(source, copy)["latest"] == "1"
        writer.stdin.write(b"2")
    (source / "step-1").rename(source / "step-2")
    assert mirror(source, copy) == {"step-2/weights": "first", "latest": "2"}
    assert not (copy / "step-1").exists()


def test_mirror_has_links_and_any_name(tmp_path):
    source, copy = tmp_path / "source", tmp_path / "copy"
    for name in ("source/step\u00a01/weights", "source/step 2/weights", "elsewhere/best.pt"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(name)
    (source / "last.pt").symlink_to(source / "step\u00a01/weights")
    (source / "latest").symlink_to("step\u00a01")
    (source / "best.pt").symlink_to(tmp_path / "elsewhere/best.pt")
    (source / "shared").symlink_to(tmp_path / "elsewhere")
    found = mirror(source, copy)
    assert found["last.pt"] == (copy / "latest/weights").read_text() == "source/step\u00a01/weights"
    assert found["best.pt"] == found["shared/best.pt"] == "elsewhere/best.pt"
    assert (copy / "last.pt").resolve() == copy / "step\u00a01/weights"
    for name in ("last.pt", "latest"):
        (source / name).unlink()
    (source / "latest").symlink_to("step 2")
    assert "last.pt" not in mirror(source, copy)
    assert (copy / "latest/weights").read_text() == "source/step 2/weights"


@pytest.mark.parametrize(
    "left", [State(Status.RUNNING, started=1.0), State(attempt=1, is_restarting=True)], ids=["killed", "evicted"]
)
def test_lead_that_goes_on_from_a_lost_ones_folder_never_asks_to_be_let_go(tmp_path, left):
    save((layout := Layout(tmp_path)).status, left)
    with closing(Lead(layout, Plan("long", retries=1), Notifier(layout, None))) as lead:
        assert lead.take_over(may_retry=True)
        assert (lead.published[1]["attempt"], lead.published[1]["is_restarting"]) == (1, False)
