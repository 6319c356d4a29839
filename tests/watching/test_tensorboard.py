"""Event files come to the job's folder, and a real TensorBoard serves them from there."""

import json
import signal
import subprocess

import pytest

from tests.support.backends import leftovers, selector
from tests.support.events import WRITE, scalar
from tests.support.kernel import eventually
from tests.support.server import fetch, served
from tests.watching.test_cards import last_values


def values(url, run, tag):
    status, body = fetch(f"{url}data/plugin/scalars/scalars?run={run}&tag={tag}")
    return [point[1:] for point in json.loads(body)] if status == 200 else None


@pytest.mark.backends("local", "docker", "kubernetes")
@pytest.mark.slow
@pytest.mark.ci_on("docker")
def test_scalars_of_all_nodes_are_served_during_the_run_and_after_it(kernel, backend, home):
    kernel.run(f"first, last = {scalar('loss', 1, 0.5)}, {scalar('loss', 2, 0.25)}")
    # The second record is written in two parts, the last of them just before the end.
    cell = kernel.start(
        f"%%train --nodes 2 --name curve --tensorboard{WRITE}write(first + last[:9])\n"
        "try: time.sleep(600)\nexcept KeyboardInterrupt: write(last[9:])"
    )
    url = kernel.until(lambda cell: "is at" in cell.said("tensorboard")).said("tensorboard").split()[-1]
    kernel.eventually(lambda: last_values(kernel.facts(cell)["job"]) == {"loss": {"r0": "0.5", "r1": "0.5"}})
    eventually(lambda: values(url, "curve/logs/r1", "loss") == [[1, 0.5]])
    kernel.interrupt()
    assert not kernel.finish().error
    assert "tfevents" not in cell.said()
    eventually(lambda: backend == "local" or not leftovers(backend, selector(home, "curve")))
    eventually(lambda: all(values(url, f"curve/logs/r{rank}", "loss") == [[1, 0.5], [2, 0.25]] for rank in (0, 1)))
    kernel.run("%train delete curve")
    eventually(lambda: not served(url))


@pytest.mark.backends("local", "docker")
def test_logdir_keeps_each_jobs_own_events(kernel, folder, home):
    (folder / "runs").mkdir()
    (folder / "runs/events.out.tfevents.0.earlier").write_bytes(scalar("loss", 0, 9))
    kernel.run(f"data = {scalar('loss', 1, 0.5)}")
    kernel.run(f"%%train --name own --logdir runs --include runs{WRITE}os.chdir('/'); write(data)")
    kept = home / "jobs/own/logs"
    assert [str(path.relative_to(kept)) for path in kept.rglob("*.*")] == ["r0/events.out.tfevents.1.host"]
    assert (folder / "runs/r0/events.out.tfevents.1.host").read_bytes() == scalar("loss", 1, 0.5)
    assert "is not a folder" in kernel.refusal("%%train --logdir gs://bucket/logs\n1")


def test_writer_is_charted_wherever_it_writes(kernel, folder):
    body = (
        "\nfrom tensorboard.summary import Writer\n_w = Writer('runs/a'); _w.add_scalar('loss', value, 1); _w.close()"
    )
    for value in (0.5, 0.25):
        kernel.run(f"value = {value}")
        cell = kernel.run(f"%%train --no-return{body}")
        assert last_values(kernel.facts(cell)["job"]) == {"loss": {"runs/a": str(value)}}
    assert len(list(folder.glob("runs/a/*tfevents*"))) == 2
    cell = kernel.attempt("%%train\nthis_job.logdir")
    assert "Add `from jupyter_trainer import this_job`" in cell.traceback + cell.said("note")


@pytest.mark.slow
def test_jobs_are_compared_from_a_shell_until_it_is_interrupted(kernel):
    cell = kernel.run(
        "%%train --name a --no-return\nfrom jupyter_trainer import this_job\nfrom tensorboard.summary import Writer\n"
        "writer = Writer(str(this_job.logdir)); writer.add_scalar('loss', 0.75, 3); writer.close()"
    )
    assert last_values(kernel.facts(cell)["job"]) == {"loss": {"TensorBoard": "0.75"}}
    kernel.run("%%train --name a\nfrom jupyter_trainer import this_job\nthis_job.report(4, loss=0.5, word='text')")
    with subprocess.Popen(
        ["jupyter", "trainer", "tensorboard", "a", "a-2"], stdout=subprocess.PIPE, text=True
    ) as shell:
        try:
            url = shell.stdout.readline().removeprefix("TensorBoard of a, a-2 is at ").strip()
            eventually(lambda: values(url, "a/logs", "loss") == [[3, 0.75]])
            eventually(lambda: values(url, "a-2/reported", "loss") == [[4, 0.5]])
        finally:
            shell.send_signal(signal.SIGINT)
    assert not served(url)


@pytest.mark.slow
def test_tensorboard_ends_with_its_kernel_and_its_absence_is_explained(new_kernel):
    kernel = new_kernel()
    kernel.run("%%train --as job\n1")
    url = kernel.value("job.tensorboard().url")
    assert served(url)
    assert url in kernel.run("%train tensorboard").said()
    kernel.run("import sys; sys.modules['tensorboard'] = None")
    assert 'pip install "tensorboard' in kernel.refusal("%%train --tensorboard\n1")
    kernel.kill()
    eventually(lambda: not served(url))
