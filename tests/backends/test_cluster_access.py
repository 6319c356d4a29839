"""Reaching a cluster: logins that lapse, proxies, and a server that is busy."""

import json
import socket
import socketserver
import ssl
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from jupyter_trainer.backends.kubernetes import api
from tests.support.cluster import flat_config, on_test_bed

cluster = pytest.mark.backends("kubernetes")
PLUG_IN = """
import json, pathlib, sys
token = pathlib.Path(sys.argv[1])
if not token.exists(): sys.exit("Your session has expired. Run `cloud login`.")
status = {"token": token.read_text()}
print(json.dumps({"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": status}))
"""


@contextmanager
def serving(server):
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with server:
        yield f"http://127.0.0.1:{server.server_address[1]}"
        server.shutdown()


@cluster
@pytest.mark.thorough
def test_lapsed_login_is_quoted_and_logging_in_again_is_enough(new_kernel, tenant, tmp_path):
    def log_in(key):
        tenant.admin("create", "secret", "generic", key)
        bound = ("--bound-object-kind=Secret", f"--bound-object-name={key}")
        token.write_text(tenant.admin("create", "token", "user", *bound).strip())

    token, kernel = tmp_path / "token", new_kernel()
    program = {"command": sys.executable, "args": ["-c", PLUG_IN, str(token)], "interactiveMode": "Never"}
    tenant.config["users"][0]["user"] = {"exec": {"apiVersion": "client.authentication.k8s.io/v1", **program}}
    tenant.save()
    cell = f"%%train --kubeconfig {tenant.path}\nprint('ran')"
    assert "Your session has expired. Run `cloud login`" in kernel.refusal(cell)
    assert (kernel.cell.stderr, kernel.value("len(__import__('logging').root.handlers)")) == ("", 0)
    log_in("second")
    assert kernel.run(cell).stdout == "ran\n"

    token.unlink()
    tenant.admin("delete", "secret", "second")
    doctor = f"%train doctor -b kubernetes --kubeconfig {tenant.path}"
    kernel.eventually(lambda: "Your session has expired" in kernel.attempt(doctor).said())
    log_in("third")
    assert kernel.run(cell).stdout == "ran\n"


class CompanyProxy(socketserver.ThreadingTCPServer):
    """Lets CONNECT through to one address. A picky one refuses the WebSocket library's."""

    daemon_threads = True

    def __init__(self, target, *, is_picky=False):
        self.target, self.is_picky, self.callers = target, is_picky, []
        super().__init__(("127.0.0.1", 0), None)

    def finish_request(self, near, address):
        request = near.recv(65536).decode()
        is_stream = "websockets" in request
        self.callers.append("stream" if is_stream else "requests")
        if request.split()[1] != "{}:{}".format(*self.target) or (is_stream and self.is_picky):
            return near.sendall(b"HTTP/1.1 403 Forbidden\r\n\r\n")
        with socket.create_connection(self.target) as far:
            near.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            threading.Thread(target=self._copy, args=(far, near), daemon=True).start()
            return self._copy(near, far)

    def _copy(self, source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)


def api_server():
    parts = urlsplit(flat_config()["clusters"][0]["cluster"]["server"])
    return parts.hostname, parts.port or 443


@cluster
@on_test_bed
@pytest.mark.parametrize("no_proxy", ["elsewhere", "{}", "{}/24"])
def test_requests_and_the_stream_take_the_same_route(new_kernel, no_proxy):
    with serving(proxy := CompanyProxy(api_server())) as url:
        exempt = no_proxy.format(proxy.target[0])
        kernel = new_kernel(HTTPS_PROXY=url, https_proxy=url, NO_PROXY=exempt, no_proxy=exempt)
        assert kernel.run("%%train\nprint('ran')").stdout == "ran\n"
    assert set(proxy.callers) == ({"requests", "stream"} if no_proxy == "elsewhere" else set())


@cluster
@on_test_bed
@pytest.mark.thorough
def test_doctors_trial_names_a_stream_that_the_proxy_refuses(new_kernel, home):
    with serving(CompanyProxy(api_server(), is_picky=True)) as url:
        kernel = new_kernel(HTTPS_PROXY=url, https_proxy=url, NO_PROXY="", no_proxy="")
        said = " ".join(kernel.attempt("%train doctor -b kubernetes --run").said().split())
        assert "ok its instances start" in said
        assert "FAULT its stream does not open" in said
        assert "The proxy must let WebSockets through" in said
    assert not list(home.glob("jobs/doctor*"))


@pytest.mark.backends("local", "docker", "kubernetes")
def test_doctors_trial_runs_a_job_and_leaves_nothing(cli, backend, home):
    rows = json.loads(cli("doctor", "-b", backend, "--run", "--json"))
    assert (rows[-1]["finding"], all(row["ok"] for row in rows)) == ("its result comes back", True)
    assert not list(home.glob("jobs/doctor*"))


@cluster
def test_doctors_trial_names_the_step_that_fails(kernel):
    said = " ".join(kernel.attempt("%train doctor -b kubernetes --run --service-account missing").said().split())
    assert "FAULT its instances do not start" in said
    assert "Check --service-account" in said


def status(code, reason, **headers):
    return code, {"kind": "Status", "status": "Failure", "message": reason.lower(), "reason": reason}, headers


@pytest.fixture
def scripted(tmp_path):
    """An `Api` whose server gives the replies of a list, in turn."""
    replies = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            code, body, headers = replies.pop(0)
            self.send_response(code)
            for name, value in {"Content-Type": "application/json", **headers}.items():
                self.send_header(name.replace("_", "-"), value)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    with serving(ThreadingHTTPServer(("127.0.0.1", 0), Handler)) as url:
        config = {
            "clusters": [{"name": "c", "cluster": {"server": url}}],
            "users": [{"name": "u", "user": {"token": "t"}}],
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        }
        (tmp_path / "kubeconfig").write_text(json.dumps(config))
        yield api.Api(api.Target(str(tmp_path / "kubeconfig"), "c", "team")), replies


def test_creating_is_tried_again_only_when_that_can_help(scripted, monkeypatch):
    (server, replies), pauses = scripted, []
    monkeypatch.setattr(api.time, "sleep", pauses.append)
    replies += [status(429, "TooManyRequests", Retry_After="7"), status(409, "Conflict"), (201, {"made": True}, {})]
    assert (server.call("POST", "jobs", {}), pauses[0], len(pauses)) == ({"made": True}, 7, 2)
    for reply, words in (
        (status(409, "AlreadyExists"), "refuses to create jobs"),
        (status(429, "TooManyRequests", Retry_After="3600"), "too busy to create jobs"),
    ):
        replies.append(reply)
        with pytest.raises(api.ApiError, match=words):
            server.call("POST", "jobs", {})
    assert len(pauses) == 2


def test_requests_have_the_streams_tls_settings(tmp_path):
    config = {
        "clusters": [{"name": "c", "cluster": {"server": "https://127.0.0.1:1"}}],
        "contexts": [{"name": "c", "context": {"cluster": "c"}}],
    }
    (tmp_path / "kubeconfig").write_text(json.dumps(config))
    transport = api.Api(api.Target(str(tmp_path / "kubeconfig"), "c", "team")).transport
    assert transport.pool.connection_pool_kw["ssl_context"].verify_flags == transport.tls().verify_flags
    assert not transport.tls().verify_flags & ssl.VERIFY_X509_STRICT
