"""A real Jupyter server, under a base URL as on a hub."""

import json
import os
import secrets
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path

from tests.support.kernel import eventually

BASE = "/user/ada/"
_FOR_TESTS = {
    "ServerApp.allow_root": True,
    "LabApp.expose_app_in_browser": True,
    "LabApp.news_url": None,
    "LabApp.check_for_updates_class": "jupyterlab.NeverCheckForUpdate",
    "LabApp.extension_manager": "readonly",
}
# A server takes seconds to bind its port, and any other test's connection may meanwhile be given one that the system
# chose. So each worker has ports of its own, below those that the system gives out.
_FIRST_PORT = 12_000 + 200 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_PORTS = iter(range(_FIRST_PORT, _FIRST_PORT + 200))


def fetch(url, method="GET", headers=None, body=b""):
    """The status and the body, straight from this machine's loopback."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    request = urllib.request.Request(url, body if method == "POST" else None, headers or {}, method=method)
    try:
        with opener.open(request, timeout=90) as response:
            return response.status, response.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()


def served(url):
    """The page, or None if there is none."""
    try:
        status, body = fetch(url)
    except (OSError, HTTPException):  # A server that is ending may break off its reply.
        return None
    return body.decode(errors="replace") if status == 200 else None


def free_port():
    for port in _PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("this worker has used all its ports")


def _await_page(url, process, log):
    def answers():
        assert process.poll() is None, "the server has ended"
        return served(url)

    try:
        eventually(answers, 120)
    except AssertionError as error:
        process.kill()
        process.wait()
        raise AssertionError(log.read_text()) from error


def _fetch_no_news():
    quiet = Path(os.environ["JUPYTER_CONFIG_DIR"], "labconfig/default_setting_overrides.json")
    quiet.parent.mkdir(parents=True, exist_ok=True)
    quiet.write_text(json.dumps({"@jupyterlab/apputils-extension:notification": {"fetchNews": "false"}}))


class Hub:
    """A real JupyterHub and its proxy, where anyone may log in."""

    def __init__(self, folder):
        self._root, self.log = f"http://127.0.0.1:{free_port()}/", folder.parent / "hub.log"
        hub = {"bind_url": self._root, "hub_bind_url": f"http://127.0.0.1:{free_port()}"}
        spawner = {"notebook_dir": str(folder), "default_url": "/lab", "http_timeout": 120}
        config = {
            "JupyterHub": hub | {"authenticator_class": "dummy", "spawner_class": "simple"},
            "Authenticator": {"allow_all": True},
            "ConfigurableHTTPProxy": {"api_url": f"http://127.0.0.1:{free_port()}"},
            "SimpleLocalProcessSpawner": {"home_dir_template": str(folder.parent / "{username}")},
            "Spawner": spawner | {"args": [f"--{k}={v}" for k, v in _FOR_TESTS.items()], "env_keep": list(os.environ)},
        }
        _fetch_no_news()
        (folder.parent / "hub.json").write_text(json.dumps(config))
        with self.log.open("w") as log:
            command = [sys.executable, "-m", "jupyterhub", "--config", "hub.json"]
            self._process = subprocess.Popen(command, cwd=folder.parent, stdout=log, stderr=log)
        _await_page(f"{self._root}hub/login", self._process, self.log)

    def open_in(self, page):
        page.goto(f"{self._root}hub/login")
        page.get_by_label("Username").fill("ada")
        page.get_by_label("Password").fill("any")
        page.get_by_role("button", name="Sign in").click()
        page.wait_for_url(f"**{BASE}lab**", timeout=120_000)

    def close(self):
        self._process.terminate()
        self._process.wait()


class Server:
    def __init__(self, folder, *options, env=None):
        self.token, port = secrets.token_hex(16), free_port()
        self.url, self.log = f"http://127.0.0.1:{port}{BASE}", folder.parent / "server.log"
        settings = {
            "ServerApp.port": port,
            "ServerApp.port_retries": 0,
            "ServerApp.base_url": BASE,
            "IdentityProvider.token": self.token,
            **_FOR_TESTS,
        }
        _fetch_no_news()
        command = [sys.executable, "-m", "jupyterlab", "--no-browser", *(f"--{k}={v}" for k, v in settings.items())]
        with self.log.open("w") as log:
            self._process = subprocess.Popen(
                [*command, *options], cwd=folder, env=os.environ | (env or {}), stdout=log, stderr=log
            )
        _await_page(f"{self.url}api", self._process, self.log)

    def open_in(self, page):
        page.goto(f"{self.url}lab?reset&token={self.token}")

    def call(self, path, method="GET", status=200, sent=None):
        login, data = {"Authorization": f"token {self.token}"}, b"" if sent is None else json.dumps(sent).encode()
        got, body = fetch(f"{self.url}jupyter-trainer/{path}", method, login, data)
        assert got == status, body
        return json.loads(body, parse_constant=lambda word: 1 / 0)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def close(self):
        self._process.terminate()
        self._process.wait()
