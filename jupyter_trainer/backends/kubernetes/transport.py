"""The credentials, TLS settings and proxy for an API server. Requests and streams both use them."""

import logging
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from ...errors import TrainerError

LOG_IN_AGAIN = "Log in to it again; the kernel needs no restart."
_IDLE_CONNECTIONS = 16


class Transport:
    """A login to an API server, with a kubeconfig or else with the files of a pod's `service_account`."""

    def __init__(self, kubeconfig: str | None, context: str | None, service_account: Path) -> None:
        self._settings = settings = _log_in(kubeconfig, context, service_account)
        self.server: str = settings.host.rstrip("/")
        self.server_name: str | None = settings.tls_server_name
        self.headers = {each["key"]: each["value"] for each in settings.auth_settings().values() if each["value"]}
        self.proxy: str | None = settings.proxy or _proxy_of_the_environment(self.server)
        try:
            self.pool = self._pool()
        except (ImportError, OSError, ValueError) as error:
            raise TrainerError(
                f"The cluster's certificates or proxy cannot be used: {error}. Check them with kubectl."
            ) from None

    def tls(self) -> ssl.SSLContext:
        settings = self._settings
        context = ssl.create_default_context(cafile=settings.ssl_ca_cert)
        # Python 3.13's stricter default refuses many clusters' own authorities.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if not settings.verify_ssl:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        if settings.cert_file:
            context.load_cert_chain(settings.cert_file, settings.key_file)
        return context

    def _pool(self) -> Any:
        import urllib3

        options: dict[str, Any] = {"maxsize": _IDLE_CONNECTIONS}
        if self.server.startswith("https"):
            options |= {"ssl_context": self.tls(), "server_hostname": self.server_name}
        if not self.proxy:
            return urllib3.PoolManager(**options)
        if self.proxy.startswith("socks"):
            from urllib3.contrib.socks import SOCKSProxyManager

            return SOCKSProxyManager(self.proxy, **options)
        parts = urlsplit(self.proxy)
        login = f"{unquote(parts.username)}:{unquote(parts.password or '')}" if parts.username else None
        return urllib3.ProxyManager(self.proxy, proxy_headers=urllib3.make_headers(proxy_basic_auth=login), **options)


def _log_in(kubeconfig: str | None, context: str | None, service_account: Path) -> Any:
    from kubernetes import client, config
    from kubernetes.config.incluster_config import InClusterConfigLoader

    settings = client.Configuration()
    settings.proxy = None  # The package's releases differ in what they take from the environment.
    try:
        with _logged_errors() as errors:
            if kubeconfig:
                config.load_kube_config(kubeconfig, context, settings)
            else:
                files = (str(service_account / "token"), str(service_account / "ca.crt"))
                InClusterConfigLoader(*files).load_and_set(settings)
    except Exception as error:  # The package has no one error class for that.
        raise TrainerError(f"The cluster's credentials cannot be loaded: {error}. Check them with kubectl.") from None
    if errors:
        words = " ".join(errors[0].removeprefix("exec: ").split()).rstrip(".")
        raise TrainerError(f'The program that logs in to the cluster has failed: "{words}". {LOG_IN_AGAIN}')
    # The package would renew a token with no word of a failure. We log in anew when the server rejects it.
    settings.refresh_api_key_hook = None
    return settings


@contextmanager
def _logged_errors() -> Iterator[list[str]]:
    """Collect the errors of credential plug-ins. The kubernetes package only logs them, and goes on anonymously."""
    errors: list[str] = []

    def divert(record: logging.LogRecord) -> bool:
        if record.module == "kube_config":
            errors.append(record.getMessage())
        return record.module != "kube_config"

    # Without a handler, logging there would set up the user's root logger.
    root, handler = logging.getLogger(), logging.NullHandler()
    root.addHandler(handler)
    root.addFilter(divert)
    try:
        yield errors
    finally:
        root.removeFilter(divert)
        root.removeHandler(handler)


def _proxy_of_the_environment(server: str) -> str | None:
    """Choose a proxy as kubectl does: never for loopback, and `NO_PROXY` may have address ranges."""
    from requests.utils import get_environ_proxies, prepend_scheme_if_needed

    parts = urlsplit(server)
    if parts.hostname in ("localhost", "::1") or (parts.hostname or "").startswith("127."):
        return None
    proxy = get_environ_proxies(server).get(parts.scheme)
    return str(prepend_scheme_if_needed(proxy, "http")) if proxy else None
