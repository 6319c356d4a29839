"""Finds the engines and the cluster to test on, by the ordinary variables."""

import json
import os
import shlex
import subprocess
from contextlib import suppress
from functools import cache
from pathlib import Path

from filelock import FileLock

from jupyter_trainer import TrainerError
from jupyter_trainer.backends import backend_class
from jupyter_trainer.backends.container import engines, package_volume
from jupyter_trainer.options.spec import JobSpec, checked_options
from tests.support import plugins

REMOTE = ("docker", "podman", "kubernetes")
HOSTS = ("ssh", "slurm")
SSH_CONFIG = os.environ.get("TEST_SSH_CONFIG")
BOXES, LOGIN = os.environ.get("TEST_SSH_HOSTS", "").split(), os.environ.get("TEST_SLURM_HOST")
HOST_PYTHON = os.environ.get("TEST_HOST_PYTHON")
"""One on those hosts that has the kernel's libraries."""
ADMIN = os.environ.get("KUBECONFIG")
KUBECONFIG = os.environ.get("TESTBED_NOTEBOOK_KUBECONFIG") or ADMIN
IMAGE = os.environ.get("TEST_IMAGE")
IS_REQUIRED = bool(os.environ.get("REQUIRE_BACKENDS"))


@cache
def why_absent(name):
    if name == "kubernetes" and not KUBECONFIG:
        return "KUBECONFIG is not set, and the tests never take a cluster that they are not given"
    if name in HOSTS and not host_of(name):
        return f"{'TEST_SSH_HOSTS' if name == 'ssh' else 'TEST_SLURM_HOST'} is not set"
    try:
        findings = backend_class(name)(JobSpec.of(checked_options(backend=name, **where(name)))).check()
    except TrainerError as error:
        return f"{name}: {' '.join(str(error).split())}"
    return "; ".join(each.text for each in findings if each.remedy)


def host_of(backend):
    return next(iter(BOXES), None) if backend == "ssh" else LOGIN


def where(backend):
    """The options that lead to the backend's place."""
    if backend in HOSTS:
        return {"host": host_of(backend)} | ({"ssh_config": SSH_CONFIG} if SSH_CONFIG else {})
    return {"kubeconfig": KUBECONFIG} if backend == "kubernetes" else {}


def ssh(host, script, *, check=True):
    """What a shell script prints on that host."""
    command = ["ssh", *(["-F", SSH_CONFIG] if SSH_CONFIG else []), "-oBatchMode=yes", host, "bash"]
    done = subprocess.run(command, input=script, capture_output=True, text=True, check=False)
    assert not (check and done.returncode), done
    return done.stdout


def configure(**options):
    path = Path(os.environ["JUPYTER_CONFIG_DIR"], "jupyter_trainer.toml")
    path.parent.mkdir(exist_ok=True)
    with path.open("a") as file:
        file.writelines(f"{key} = {json.dumps(value)}\n" for key, value in options.items())


def engine(name):
    return engines.find(name, None).api


def package_volumes(name):
    """The one of the present home, if that engine has it."""
    return [each["Name"] for each in engine(name).volumes()["Volumes"] or () if each["Name"] == package_volume.name()]


def remove_package_volumes(home):
    for name in ("docker", "podman") if (home / "places/packages-used").exists() else ():
        with suppress(TrainerError, OSError):  # There is no such engine, or a container still has it.
            for volume in package_volumes(name):
                engine(name).remove_volume(volume)


def cdi_lock(tmp_path_factory):
    """Held by the tests that give Podman GPUs, or count on its having none."""
    return FileLock(tmp_path_factory.getbasetemp().parent / "cdi.lock")


def kubectl(*words, config=KUBECONFIG, manifest=None):
    command = ["kubectl", "--kubeconfig", config, *words]
    done = subprocess.run(command, input=manifest and json.dumps(manifest), capture_output=True, text=True, check=False)
    assert not done.returncode, done.stderr
    return done.stdout


def selector(home, job):
    return "jupyter-trainer/id=" + json.loads((home / "jobs" / job / "job.json").read_text())["id"]


def objects(kinds, label, *flags, **options):
    return json.loads(kubectl("get", kinds, "--selector", label, "--output", "json", *flags, **options))["items"]


def account_of_pods(job_id):
    """Their states and the ends of their logs, as far as those can be had."""
    command = ["kubectl", "--kubeconfig", KUBECONFIG, "--request-timeout=5s", f"--selector=jupyter-trainer/id={job_id}"]
    asked = (["get", "pods", "--output=wide"], ["logs", "--prefix", "--tail=20"])
    return "".join(subprocess.getoutput(shlex.join([*command, *words])) + "\n" for words in asked)


def folders_place(label):
    """Where the example backend has the nodes' folders of that job."""
    return Path(os.environ["JUPYTER_TRAINER_HOME"]).with_name("scratch") / f"folders-{label.partition('=')[2]}"


def leftovers(backend, label):
    if backend == "folders":
        place = folders_place(label)
        return [*plugins.processes_under(place), *place.parent.glob(place.name)]
    if backend in HOSTS:
        job_id = label.partition("=")[2]
        script = f"ls -d .jupyter-trainer/jobs/{job_id}; grep -ls 'job[s]/{job_id}' /proc/*/{{environ,cmdline}}"
        script += f"; squeue -h -o %k | grep {job_id}" if backend == "slurm" else ""
        return [
            line for host in (BOXES if backend == "ssh" else [LOGIN]) for line in ssh(host, script, check=False).split()
        ]
    if backend == "kubernetes":
        return objects("jobs,pods,secrets,services", label)
    api = engine(backend)
    return api.containers(all=True, filters={"label": label}) + api.networks(filters={"label": label})
