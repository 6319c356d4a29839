"""Arena's way of working: `submit` with code from git or rsync, and `data list`."""

import base64
import json
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.backends import objects, selector

MAIN = """import json, os
print(json.loads(os.environ["TF_CONFIG"])["task"]["type"], os.getcwd(), os.path.ismount("/mnt"), "VERSION")
print([name for name in os.environ if "PASSWORD" in name], sorted(os.listdir("code/mnist")))
"""


class Private(SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.headers["Authorization"] == "Basic " + base64.b64encode(b"ada:hunter2").decode():
            return super().do_GET()
        self.send_response(401)
        self.send_header("WWW-Authenticate", 'Basic realm="git"')
        return self.end_headers()

    def log_message(self, *details):
        pass


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """The URL of a private one, whose branch `main` is a commit ahead of its default branch; and both commits."""
    root = tmp_path / "served/mnist"
    root.mkdir(parents=True)
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def git(*words):
        command = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.org", *words]
        return subprocess.run(command, cwd=root, check=True, capture_output=True, text=True).stdout.strip()

    git("init")
    (tmp_path / "private-key").write_text("secret")
    (root / "link").symlink_to(tmp_path / "private-key")
    commits = []
    for branch in ("old", "main"):
        git("checkout", "-b", branch)
        (root / "main.py").write_text(MAIN.replace("VERSION", branch))
        git("add", ".")
        git("commit", "-m", branch)
        commits.append(git("rev-parse", "HEAD"))
    git("checkout", "old")
    git("clone", "--bare", ".", "../mnist.git")
    git("-C", "../mnist.git", "update-server-info")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Private, directory=root.parent)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/mnist.git", *commits
        server.shutdown()


@pytest.mark.backends("kubernetes")
@pytest.mark.usefixtures("usual_runtime_class")
def test_arenas_line_runs_a_private_repository_as_a_tfjob(cli, repository, home):
    url, _, commit = repository
    line = (
        "submit tf --name=mnist --working-dir=/root --ps=1 --workers=2 --gpus=1 --no-gpu-check --keep-instances "
        f"--image=python:3.11-slim --sync-mode=git --sync-source={url} --env=GIT_SYNC_BRANCH=main "
        "--data=training-data:/mnt --tensorboard --logdir=/mnt/logs"
    ).split()
    assert "needs GIT_SYNC_USERNAME and GIT_SYNC_PASSWORD" in cli(*line, "true", code=1)
    cli(*line, "--env=GIT_SYNC_USERNAME=ada", "--env=GIT_SYNC_PASSWORD=hunter2", "python code/mnist/main.py")
    assert cli("logs", "mnist", "-f", "-i", "mnist-worker-1") == "worker /root True main\n[] ['main.py']\n"
    assert json.loads(cli("get", "--json"))["status"] == "Complete"
    assert json.loads((home / "jobs/mnist/job.json").read_text())["options"]["sync_ref"] == commit
    made = objects("tfjobs,pods,secrets", selector(home, "mnist"))
    stored = [path.read_bytes() for path in home.rglob("*") if path.is_file()]
    sent = [base64.b64decode(value) for each in made for value in each.get("data", {}).values()]
    assert not [data for data in [json.dumps(made).encode(), *stored, *sent] if b"hunter2" in data]
    assert "training-data" in [claim["name"] for claim in json.loads(cli("data", "list", "--json"))]


@pytest.mark.backends("docker")
@pytest.mark.thorough
def test_code_comes_from_a_commit_or_a_folder(cli, repository, tmp_path):
    url, old, _ = repository
    source = tmp_path / "served/mnist"
    for mode, more, path in (
        ("git", [f"--sync-source={source}", f"--sync-ref={old[:8]}"], "code/mnist"),
        ("rsync", [f"--sync-source={source}"], "code/mnist"),
        ("rsync", [f"--sync-source={source}/"], "code"),
    ):
        cli("submit", f"--sync-mode={mode}", *more, f"ls -A {path}; grep -c old {path}/main.py")
        assert cli("logs", "-f") == "main.py\n1\n"
    with_login = url.replace("//", "//ada:hunter2@")
    assert "hunter2" not in cli("submit", "--sync-mode=git", f"--sync-source={with_login}", "true", code=2)
    assert "go together" in cli("submit", "--sync-mode=git", "true", code=2)
