"""Talks to the API server, with the configuration and credentials of the kubernetes package.

Requests and replies are plain JSON: the package's generated methods differ between its releases.
"""

import json
import os
import random
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from email.utils import parsedate_to_datetime
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from ...errors import TrainerError, root_cause
from .transport import LOG_IN_AGAIN, Transport

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_GROUPS = {
    "jobs": "/apis/batch/v1",
    **dict.fromkeys(("tfjobs", "pytorchjobs"), "/apis/kubeflow.org/v1"),
    **dict.fromkeys(("trainjobs", "trainingruntimes"), "/apis/trainer.kubeflow.org/v1alpha1"),
}
PAGE_SIZE = 500
_BUSY_S = 60
"""The longest time for which a write is retried on a busy cluster."""
_jitter = random.Random()  # The global generator is the user's.
_VERBS = {"GET": "get", "POST": "create", "DELETE": "delete"}


@dataclass(frozen=True)
class Target:
    """A namespace of a cluster. Without a kubeconfig, it is the cluster that this pod runs in."""

    kubeconfig: str | None
    context: str | None
    namespace: str
    server: str = ""


class ApiError(TrainerError):
    reason = ""
    """The server's word for the cause, such as "AlreadyExists"."""

    def __init__(self, text: str, status: int, detail: str) -> None:
        super().__init__(text)
        self.status, self.detail = status, detail
        self.is_permanent = status == 403


def default_kubeconfig() -> str | None:
    paths = (os.environ.get("KUBECONFIG") or "~/.kube/config").split(os.pathsep)
    existing = [os.path.abspath(os.path.expanduser(path)) for path in paths if os.path.isfile(os.path.expanduser(path))]
    return os.pathsep.join(existing) or None


def in_cluster() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ and (SERVICE_ACCOUNT / "token").exists()


def choose(kubeconfig: str | None, context: str | None, namespace: str | None) -> Target:
    """Resolve the default kubeconfig, context and namespace, so that a job stays in reach when they change."""
    if kubeconfig and not os.path.isfile(os.path.expanduser(kubeconfig)):
        raise TrainerError(f"--kubeconfig {kubeconfig}: there is no such file.")
    file = os.path.abspath(os.path.expanduser(kubeconfig)) if kubeconfig else default_kubeconfig()
    if file is None:
        if context or not in_cluster():
            raise TrainerError(
                "No cluster is configured: there is no kubeconfig in KUBECONFIG or at ~/.kube/config. "
                "Name one with --kubeconfig, or use --backend local."
            )
        return Target(None, None, namespace or (SERVICE_ACCOUNT / "namespace").read_text().strip())
    try:
        merged = _parsed(file, tuple(Path(path).read_bytes() for path in file.split(os.pathsep)))
        contexts = {each["name"]: each["context"].value for each in merged["contexts"]}
        name = context or merged["current-context"]
    except Exception as error:  # The package has no one error class for a bad file.
        raise TrainerError(f"The kubeconfig {file} cannot be read: {error}. Check it with kubectl.") from None
    if name not in contexts:
        raise TrainerError(
            f'The kubeconfig {file} has no context "{name}". Give --context one of: {", ".join(contexts)}.'
        )
    return Target(file, name, namespace or contexts[name].get("namespace") or "default")


@lru_cache(maxsize=4)
def _parsed(file: str, contents: tuple[bytes, ...]) -> Any:
    """Parse a kubeconfig. That takes a tenth of a warm job's time, so it is cached by the files' `contents`."""
    from kubernetes.config import kube_config

    return kube_config.KubeConfigMerger(file).config


class Api:
    """A client for one namespace of a cluster. It may be shared between threads."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._clock_offset_s = 0.0
        self.log_in()

    def now(self) -> float:
        """The time by the cluster's clock, which its objects' times go by. It is known once a request was answered."""
        return time.time() + self._clock_offset_s

    def log_in(self) -> None:
        """Read the credentials anew."""
        target = self.target
        transport = Transport(target.kubeconfig, target.context, SERVICE_ACCOUNT)
        if target.server not in ("", transport.server):
            raise TrainerError(
                f"The job is on {target.server}, but its context now points at {transport.server}. Point it back."
            )
        self.transport, self.target = transport, replace(target, server=transport.server)

    def path(self, resource: str) -> str:
        """Give the URL path of `resource`, which is a whole path, or such as "pods" or "pods/NAME/log"."""
        if resource.startswith("/"):
            return resource
        return f"{_GROUPS.get(resource.partition('/')[0], '/api/v1')}/namespaces/{self.target.namespace}/{resource}"

    def call(self, method: str, resource: str, body: Any = None, *, wait_s: float = 15, **query: Any) -> Any:
        return _content(self._exchange(method, resource, body, wait_s, query))

    def dry_run(self, resource: str, body: Any) -> str:
        """Have the cluster check that it would create the object. Returns its warnings."""
        response = self._exchange("POST", resource, body, 15, {"dryRun": "All"})
        return str(response.headers.get("Warning", "")).replace('\\"', '"')

    def _exchange(self, method: str, resource: str, body: Any, wait_s: float, query: dict[str, Any]) -> Any:
        """Send a request, and return its successful response. A refusal that may pass is retried."""
        has_logged_in, deadline = False, time.monotonic() + (wait_s if method == "GET" else _BUSY_S)
        while True:
            response = self._request(method, resource, body, wait_s, query)
            if date := response.headers.get("Date"):
                self._clock_offset_s = parsedate_to_datetime(date).timestamp() - time.time()
            if response.status < 300:
                return response
            error = self._refusal_in(response, method, resource)
            pause_s = _pause_before_retry(response, method, error)
            if error.status == 401 and not has_logged_in:
                self.log_in()
                has_logged_in = True
            elif pause_s is not None and time.monotonic() + pause_s < deadline:
                time.sleep(pause_s)
            else:
                raise error

    def _refusal_in(self, response: Any, method: str, resource: str) -> ApiError:
        content = _content(response)
        told = content if isinstance(content, dict) else {"message": str(content).strip()[:300]}
        detail = told.get("message", "")
        kind, _, rest = (resource.rpartition("/")[2] if resource.startswith("/") else resource).partition("/")
        verb = "list" if method == "GET" and not rest else _VERBS[method]
        # A request without credentials is not rejected, but is nobody's.
        status = 401 if 'User "system:anonymous"' in detail else response.status
        error = self.refusal(status, detail, verb, "/".join([kind, *rest.split("/")[1:]]))
        error.reason = told.get("reason", "")
        return error

    def items(self, resource: str, **query: Any) -> Iterator[Any]:
        """Fetch the items of a list, page by page."""
        while True:
            page = self.call("GET", resource, limit=PAGE_SIZE, **query)
            yield from page["items"]
            if not (token := page["metadata"].get("continue")):
                return
            query["continue"] = token

    def find(self, resource: str) -> Any:
        """Fetch an object. Returns None if it does not exist."""
        try:
            return self.call("GET", resource)
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    def may(self, verb: str, kind: str) -> bool:
        """Ask whether the account may use that verb on that kind of object in the namespace."""
        resource, _, subresource = kind.partition("/")
        asked = {"namespace": self.target.namespace, "verb": verb, "resource": resource, "subresource": subresource}
        review = {
            "spec": {
                "resourceAttributes": asked | {"group": _GROUPS[resource].split("/")[2] if resource in _GROUPS else ""}
            }
        }
        answer = self.call("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", review)
        return bool(answer["status"]["allowed"])

    def refusal(self, status: int, detail: str, verb: str, kind: str) -> ApiError:
        where = f'{verb} {kind} in the namespace "{self.target.namespace}"'
        if status == 401:
            text = f"The cluster at {self.target.server} rejects your credentials. {LOG_IN_AGAIN}"
        elif status == 403 and " cannot " in detail:
            text = f"Your account may not {where}. Choose another --namespace, or ask for the Role in the manual."
        elif status == 429:
            text = f"The cluster is too busy to {where}: {detail.rstrip('.')}. Try again later."
        else:
            text = f"The cluster refuses to {where}: {detail.rstrip('.')}."
        return ApiError(text, status, detail)

    def _request(self, method: str, resource: str, body: Any, wait_s: float, query: dict[str, Any]) -> Any:
        import urllib3

        tries_left = 2 if method == "GET" else 1
        while True:
            try:
                return self.transport.pool.request(
                    method,
                    f"{self.target.server}{self.path(resource)}?{urlencode(query)}",
                    body=None if body is None else json.dumps(body),
                    headers={**self.transport.headers, "Content-Type": "application/json", "Accept-Encoding": "gzip"},
                    timeout=urllib3.Timeout(connect=min(wait_s, 5), read=wait_s),
                    retries=False,
                )
            except urllib3.exceptions.HTTPError as error:
                # What has broken one idle connection, such as a laptop's sleep, has broken the others too.
                self.transport.pool.clear()
                tries_left -= 1
                if not tries_left or isinstance(error, urllib3.exceptions.ConnectTimeoutError):
                    raise self._unreachable(error) from None

    def _unreachable(self, error: Exception) -> TrainerError:
        advice = "Check HTTPS_PROXY and NO_PROXY" if self.transport.proxy else "Check the network or VPN"
        return TrainerError(
            f"The cluster at {self.target.server} cannot be reached: {root_cause(error)}. {advice}, and --context."
        )


def _content(response: Any) -> Any:
    text = response.data.decode(errors="replace")
    return json.loads(text) if "json" in response.headers.get("Content-Type", "") else text


def _pause_before_retry(response: Any, method: str, error: ApiError) -> float | None:
    """Choose the seconds to wait before a retry. Returns None if the same request would get the same answer."""
    asked = response.headers.get("Retry-After", "")
    if error.status == 429 or (error.status == 503 and asked):
        return int(asked) if asked.isdigit() else 1
    # Two creations at once conflict over the quota that counts them.
    return _jitter.uniform(0.05, 0.5) if method == "POST" and error.reason == "Conflict" else None


_connected: dict[Target, Api] = {}
_connecting = threading.Lock()


def connect(target: Target) -> Api:
    """Return this process's one `Api` for that target."""
    with _connecting:
        if target not in _connected:
            _connected[target] = Api(target)
        return _connected[target]
