"""`forward`: a job's ports on this machine's loopback."""

import os
import socket
import threading

import pytest

from tests.support.kernel import eventually
from tests.support.server import free_port

# Each node listens late, sends back all that it was sent once that has ended, and adds its rank.
ECHO = """
import socket, time
from jupyter_trainer import this_job
time.sleep(1)
listener = socket.create_server(("127.0.0.1", port + this_job.rank))
while True:
    with listener.accept()[0] as connection:
        connection.sendall(connection.makefile("rb").read() + b"%d" % this_job.rank)
"""


def exchange(port, data):
    with socket.create_connection(("127.0.0.1", port), timeout=90) as connection:
        threading.Thread(target=lambda: (connection.sendall(data), connection.shutdown(socket.SHUT_WR))).start()
        return connection.makefile("rb").read()


def is_open(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


@pytest.mark.backends
@pytest.mark.ci_on("local", "kubernetes", "ssh")
def test_port_of_any_node_is_reached_early_and_again(kernel):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port, local = 20_000 + os.getpid() % 5000 * 2, free_port()
        kernel.run(f"port = {port}")
        kernel.run(f"%%train --nodes 2 --background --name echo --as job{ECHO}")
        assert "cannot be used: Address already in use" in kernel.refusal(f"%train forward {taken.getsockname()[1]}:1")
    said = kernel.run(f"%train forward echo {local}:{port}").said()
    assert said == f"Port {port} of job echo is at http://127.0.0.1:{local}/"
    assert kernel.run(f"%train forward {port}").said() == said
    other = kernel.value("(tunnel := job.forward(port + 1, instance='worker-1')).port")
    for data in (b"early", os.urandom(5_000_000), b""):
        assert exchange(local, data) == data + b"0"
        assert exchange(other, data) == data + b"1"
    kernel.run("tunnel.close()")
    assert not is_open(other)
    kernel.run("job.stop()")
    eventually(lambda: not is_open(local))
    assert "has no ports any more" in kernel.refusal("%train forward 80")


def test_wrong_ports_are_refused(kernel):
    kernel.run("%%train --background\nimport time; time.sleep(600)")
    assert "needs PORT or LOCAL:PORT" in kernel.refusal("%train forward host:80")
    assert "from 1 to 65535" in kernel.refusal("%train forward 70000")
    assert 'no instance "3"' in kernel.refusal("%train forward 80 -i 3")


@pytest.mark.slow
@pytest.mark.backends("kubernetes")
def test_tunnel_to_a_pod_is_not_reused_for_another_context(kernel, tenant):
    tenant.admin("run", "task", "--image", "python:3.11-slim", "--restart=Never", "--command", "--", "sleep", "600")
    line = f"%train forward --kubeconfig {tenant.path} --pod task 8000"
    assert kernel.run(line).said() == kernel.run(line).said()
    tenant.config["contexts"][0]["context"]["namespace"] = f"{tenant.name}-other"
    tenant.save()
    assert f'in the namespace "{tenant.name}-other"' in kernel.refusal(line)
