"""Code written for the Kubeflow SDK's client."""

import subprocess
import sys

import pytest
from filelock import FileLock

from jupyter_trainer import CustomTrainer, LocalProcessBackendConfig, Name, TrainerClient, TrainerError

SCRIPT = """
from jupyter_trainer import TrainerClient, CustomTrainer, LocalProcessBackendConfig

EPOCHS = 2

def train_model():
    for epoch in range(EPOCHS):
        print(f"epoch {epoch} $HOME \\\\n")

client = TrainerClient(backend_config=LocalProcessBackendConfig())
name = client.train(trainer=CustomTrainer(func=train_model))
for line in client.get_job_logs(name=name, follow=True):
    print(line)
print(client.wait_for_job_status(name=name, timeout=3600).status)
print([job.name == name for job in client.list_jobs()])
client.delete_job(name=name)
print(client.list_jobs())
"""
PRINTED = "epoch 0 $HOME \\n\nepoch 1 $HOME \\n\nComplete\n[True]\n[]\n"
OFFSET = 100


@pytest.fixture
def client():
    return TrainerClient(LocalProcessBackendConfig())


def test_sdk_example_in_a_notebook(kernel):
    assert kernel.run(SCRIPT).stdout == PRINTED


def test_sdk_example_as_a_script(folder):
    (folder / "script.py").write_text(SCRIPT)
    assert subprocess.check_output([sys.executable, "script.py"], text=True) == PRINTED


def test_function_takes_arguments_and_globals_and_returns(client):
    def add(a):
        import os

        print("node", os.environ["GROUP_RANK"])
        return {"sum": a + OFFSET, "env": os.environ["MODE"]}

    trainer = CustomTrainer(add, {"a": 1}, num_nodes=2, env={"MODE": "x"}, resources_per_node={"cpu": 1})
    job = client.get_job(client.train(trainer=trainer, options=[Name("adding")]))
    assert job.result() == {"sum": 101, "env": "x"}
    assert list(client.get_job_logs("adding", step="node-1")) == ["node 1"]
    assert [(step.name, step.status) for step in job.steps] == [("node-0", "Complete"), ("node-1", "Complete")]
    assert [event.reason for event in client.get_job_events("adding")][-2:] == ["Running", "Complete"]


def test_failure(client):
    name = client.train(trainer=CustomTrainer(lambda: 1 / 0))
    with pytest.raises(RuntimeError, match=r"Failed\. ZeroDivisionError"):
        client.wait_for_job_status(name)
    assert client.wait_for_job_status(name, {"Failed"}).status == "Failed"
    with pytest.raises(ZeroDivisionError):
        client.get_job(name).result()


def test_timeout_callbacks_and_stop(client):
    name = client.train(trainer=CustomTrainer(lambda: __import__("time").sleep(600)))
    seen = []
    client.wait_for_job_status(name, {"Running"}, callbacks=[lambda job: seen.append(job.status)])
    assert seen[-1] == "Running"
    with pytest.raises(TimeoutError):
        client.wait_for_job_status(name, timeout=0.1)
    job = client.get_job(name)
    job.stop()
    with pytest.raises(TrainerError, match="was stopped"):
        job.result()


def test_result_that_cannot_travel_is_an_error(client):
    name = client.train(trainer=CustomTrainer(lambda: (x for x in [])))
    with pytest.raises(TrainerError, match="result is a generator"):
        client.get_job(name).result()


def test_default_backend_is_the_configured_one(folder):
    (folder / "jupyter_trainer.toml").write_text('backend = "local"')
    client = TrainerClient()
    assert client.get_job(client.train(trainer=CustomTrainer(lambda: 5))).result() == 5


TEMPLATE = """
from jupyter_trainer import TrainerClient, CustomTrainer, TrainJobTemplate

def fit(rate: str):
    import os
    print("size", os.environ["WORLD_SIZE"], float(rate))

client = TrainerClient()
assert "torch-distributed" in [runtime.name for runtime in client.list_runtimes()]
trainer = CustomTrainer(func=fit, func_args={"rate": "0.01"}, num_nodes=2, image="python:3.11-slim")
job_id = client.train(**TrainJobTemplate(runtime=client.get_runtime("torch-distributed"), trainer=trainer))
client.wait_for_job_status(job_id)
print("\\n".join(client.get_job_logs(name=job_id)))
"""


@pytest.mark.backends("local", "kubernetes", on_hosts=False)
@pytest.mark.slow
@pytest.mark.ci_on("local")
def test_template_and_runtimes(kernel, backend, tmp_path_factory):
    kernel.run(f"%train config -b {backend}")
    with FileLock(tmp_path_factory.getbasetemp().parent / "crds.lock"):
        assert kernel.run(TEMPLATE).stdout == "size 2 0.01\n"
        assert "Did you mean torch-distributed?" in kernel.attempt("client.get_runtime('torch-distribute')").error[1]
