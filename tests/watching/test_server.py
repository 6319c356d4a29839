"""The server extension's routes, with no browser."""

import json
import re

import pytest

from jupyter_trainer.server.handlers import ROUTES
from tests.support.backends import leftovers, selector
from tests.support.kernel import eventually
from tests.support.server import fetch

pytestmark = pytest.mark.slow
READER = """
from jupyter_server.auth import Authorizer
class Reader(Authorizer):
    def is_authorized(self, handler, user, action, resource):
        return (action, resource) == ("read", "jupyter_trainer") and "X-Stranger" not in handler.request.headers
c.ServerApp.authorizer_class = Reader
"""
CALLS = [
    (method.upper(), re.sub(r"\(.*\)", "kept", path))
    for path, handler in ROUTES.items()
    for method in ("get", "post", "delete")
    if method in vars(handler)
]


def test_every_route_needs_a_login_and_the_authorizers_leave(cli, new_server, folder):
    cli("submit", "--name", "kept", "sleep 600")
    (folder / "reader.py").write_text(READER)
    server = new_server(f"--config={folder / 'reader.py'}")
    login = {"Authorization": f"token {server.token}"}
    for method, path in CALLS:
        url = f"{server.url}jupyter-trainer/{path}"
        assert fetch(url, method)[0] == 403, path
        assert fetch(url, method, login | {"X-Stranger": "1"})[0] == 403, path
        # A comparison only reads, and gets as far as missing its body.
        wanted = 200 if method == "GET" else 400 if path in ("comparison", "values", "difference") else 403
        assert fetch(url, method, login)[0] == wanted, path
    assert server.call("jobs/kept")["status"] == "Running"


def test_routes_take_only_the_exact_names_of_jobs(cli, new_server, home):
    server = new_server()
    assert server.call("jobs") == {"jobs": [], "warm": [], "sessions": []}
    cli("submit", "--name", "run", "seq 1200")
    cli("submit", "--name", "run", "sleep 600")
    eventually(lambda: [job["status"] for job in server.call("jobs")["jobs"]] == ["Running", "Complete"])
    assert server.call("jobs/run/log?search=119&until=1191")["lines"] == [
        [n, 0, str(n)] for n in (119, 1119, 1190, 1191)
    ]
    for path in ("jobs/run/log?until=-1", "jobs/run/log?instance=../run-2"):
        assert server.call(path, status=400)["message"]
    for name in ("..", "../jobs/run", str(home / "jobs/run"), "run-1"):
        assert "There is no job" in server.call(f"tensorboard?job={name}", "POST", 404)["message"]
    assert "another has its name" in server.call("jobs/run?id=earlier", "DELETE", 404)["message"]
    server.call("jobs/run", "DELETE")
    server.call("jobs/run-2/stop", "POST")
    assert [(job["name"], job["status"]) for job in server.call("jobs")["jobs"]] == [("run-2", "Stopped")]


def test_comparison_drops_a_deleted_job_and_tells_it_from_the_next_of_its_name(cli, new_server):
    server = new_server()

    def compared(jobs):
        login = {"Authorization": f"token {server.token}"}
        _, body = fetch(f"{server.url}jupyter-trainer/comparison", "POST", login, json.dumps(jobs).encode())
        return [run["id"] for run in json.loads(body)["runs"]]

    cli("submit", "--name", "run", "true")
    (first,) = server.call("jobs")["jobs"]
    assert compared([first]) == compared([first]) == [first["id"]]
    server.call("jobs/run", "DELETE")
    cli("submit", "--name", "run", "true")
    (second,) = server.call("jobs")["jobs"]
    assert compared([first, second]) == [second["id"]]
    assert server.call("jobs/run")["id"] == second["id"]
    assert server.call("discovery", "POST") == {}


def test_table_has_the_values_of_all_but_damaged_and_deleted_jobs(cli, new_server, home):
    server = new_server()
    for name in ("whole", "damaged", "gone"):
        cli("submit", "--name", name, "true")
    eventually(lambda: [job["status"] for job in server.call("jobs")["jobs"]] == ["Complete"] * 3)
    jobs = server.call("jobs")["jobs"]
    (home / "jobs/damaged/sketch.json").write_text("{")
    server.call("jobs/gone", "DELETE")
    cli("submit", "--name", "gone", "echo another")
    assert [run["name"] for run in server.call("values", "POST", sent=jobs)["runs"]] == ["whole"]
    assert "another has its name" in server.call("difference", "POST", 404, jobs[::2])["message"]
    assert "needs two jobs" in server.call("difference", "POST", 400, jobs)["message"]


@pytest.mark.backends("docker", "kubernetes")
@pytest.mark.thorough
def test_server_collects_the_results_of_a_dead_kernel_and_frees_its_instances(new_kernel, new_server, backend, home):
    new_server()
    kernel = new_kernel()
    kernel.start("%%train --name orphan\nimport time; print('up'); time.sleep(3); answer = 42")
    kernel.until(lambda cell: cell.stdout)
    kernel.kill()
    # Nothing here may look at the job, as that would fetch it.
    eventually(lambda: "Complete" in (home / "jobs/orphan/status.json").read_text())
    eventually(lambda: not leftovers(backend, selector(home, "orphan")))
    kernel = new_kernel()
    kernel.run("%train pull orphan")
    assert kernel.value("answer") == 42
