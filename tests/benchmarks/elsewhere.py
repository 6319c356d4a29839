"""The workloads of Docker and Kubernetes."""

import os
import socket
import subprocess
import time
from contextlib import contextmanager

import pytest
import slow_link
from bench import cell_s, seconds
from on_this_machine import ANSWERED, LOAD
from tenfold import ARRAY, tenfold

from jupyter_trainer.backends.kubernetes import api
from jupyter_trainer.backends.remote import DEFAULT_IMAGE

SIZE, ROUND_TRIP_S = 200_000_000, 0.05
ECHO = """
import socket
server = socket.create_server(("127.0.0.1", 9000))
while True:
    with server.accept()[0] as caller, caller.makefile("rb") as stream:
        caller.sendall(stream.read({}))
"""


def docker(bench):
    command = ["docker", "run", "--rm", DEFAULT_IMAGE, "python3", "-c", "print(42)"]
    with bench.kernel(LOAD) as kernel:
        bench.in_turn(
            bench.row("Docker, warm", "`docker run`", 0.5),
            lambda: cell_s(kernel, "%%train -b docker --keep-warm 5m\nanswer = 42", ANSWERED),
            lambda: seconds(subprocess.check_output, command),
        )


def _pod(code):
    container = {"name": "main", "image": DEFAULT_IMAGE, "command": ["python3", "-c", code]}
    return {"restartPolicy": "Never", "terminationGracePeriodSeconds": 0, "containers": [container]}


def _wait(condition):
    while not condition():
        time.sleep(0.05)


def _bare_job_s(cluster):
    """Until the Job has succeeded and its line has been read."""
    began, name = time.perf_counter(), f"bare-{os.urandom(3).hex()}"
    cluster.call("POST", "jobs", {"metadata": {"name": name}, "spec": {"template": {"spec": _pod("print(42)")}}})
    _wait(lambda: cluster.call("GET", f"jobs/{name}")["status"].get("succeeded"))
    (pod,) = cluster.items("pods", labelSelector=f"job-name={name}")
    assert cluster.call("GET", f"pods/{pod['metadata']['name']}/log") == "42\n"
    took = time.perf_counter() - began
    cluster.call("DELETE", f"jobs/{name}", {"propagationPolicy": "Background"})
    return took


def kubernetes(bench):
    cluster = api.connect(api.choose(None, None, None))
    with bench.kernel(LOAD) as kernel:
        for name, option, target in (("cold", "", 1.5), ("warm", "--keep-warm 5m", 0.2)):
            bench.in_turn(
                bench.row(f"Kubernetes, {name}", "a bare Job", target),
                lambda option=option: cell_s(kernel, f"%%train -b kubernetes {option}\nanswer = 42", ANSWERED),
                lambda: _bare_job_s(cluster),
            )


@contextmanager
def _echoing_port(cluster, size):
    name = f"echo-{os.urandom(3).hex()}"
    cluster.call("POST", "pods", {"metadata": {"name": name}, "spec": _pod(ECHO.format(size))})
    try:
        _wait(lambda: cluster.call("GET", f"pods/{name}")["status"]["phase"] == "Running")
        with subprocess.Popen(["kubectl", "port-forward", name, ":9000"], stdout=subprocess.PIPE, text=True) as kubectl:
            try:
                yield int(kubectl.stdout.readline().split()[2].rpartition(":")[2])
            finally:
                kubectl.terminate()
    finally:
        cluster.call("DELETE", f"pods/{name}")


def transfer(bench):
    _there_and_back(bench, "200 MB to a warm pod, and back")


def tenfold_transfer(bench):
    _tenfold_there_and_back(bench, "data for a pod", rounds=9)


def far_cluster(bench):
    copy = bench.folder.with_name("kubeconfig")
    with slow_link.delayed(os.environ["KUBECONFIG"], copy, ROUND_TRIP_S), pytest.MonkeyPatch.context() as patch:
        patch.setenv("KUBECONFIG", str(copy))
        _there_and_back(bench, "The same, with 50 ms more for each round trip")
        row = bench.row("A warm trivial cell over that link", "a round trip", 2.5)
        with bench.kernel(LOAD) as kernel:
            cell = "%%train -b kubernetes --keep-warm 5m\nanswer = 42"
            bench.in_turn(
                row, lambda: time.sleep(1) or cell_s(kernel, cell, ANSWERED), lambda: ROUND_TRIP_S, 3 * bench.rounds
            )
            kernel.run("%train clean --all")


def narrow_link(bench):
    copy = bench.folder.with_name("kubeconfig")
    with slow_link.delayed(os.environ["KUBECONFIG"], copy, ROUND_TRIP_S, 12.5e6), pytest.MonkeyPatch.context() as patch:
        patch.setenv("KUBECONFIG", str(copy))
        token_ids = "zipf(1.2, {}) % 50_000"
        _there_and_back(bench, "80 MB of token ids and back, at 100 Mbit/s and 50 ms", token_ids, 80_000_000, None)


def _there_and_back(bench, work, numbers="random({})", size=SIZE, target=1.25):
    """New bytes each time, so that nothing is known on either side."""

    def ours():
        kernel.run(f"import numpy as np; x = np.random.default_rng().{numbers.format(size // 8)}")
        return cell_s(kernel, "%%train -b kubernetes --keep-warm 5m\ny = x + 1", "(y == x + 1).all()")

    def echo(data):
        with socket.create_connection(("127.0.0.1", port)) as connection, connection.makefile("rb") as stream:
            connection.sendall(data)
            assert len(stream.read(size)) == size

    cluster = api.connect(api.choose(None, None, None))
    with bench.kernel(LOAD) as kernel, _echoing_port(cluster, size) as port:
        row = bench.row(work, "`kubectl port-forward`", target)
        bench.in_turn(row, ours, lambda: seconds(echo, os.urandom(size)))


def _tenfold_there_and_back(bench, work, rounds):
    load = f"{LOAD}\n%train config -b kubernetes --keep-warm 5m"
    with bench.kernel(load) as kernel:
        cell, check = "%%train\ny = x + 1", "(y == x + 1).all()"
        tenfold(bench, kernel, work, ARRAY, SIZE // 8, cell, check, load=load, imports="numpy", rounds=rounds)
