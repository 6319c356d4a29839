"""Finds a container engine where its own command line would."""

import json
import os
import tempfile
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...errors import TrainerError, root_cause
from ...runtime import system
from ..base import SILENCE_S
from . import ssh

_PROBE_S, _REQUEST_S = 10, 300


@dataclass(frozen=True)
class Address:
    url: str
    origin: str
    """Where the address was found, such as "DOCKER_HOST", for messages."""
    context: str | None = None
    """The Docker context that has its TLS settings."""
    identity: str | None = None
    program: str = "docker"
    """The program that is run over SSH to reach the engine."""


@dataclass(frozen=True)
class Engine:
    address: Address
    api: Any
    quick_api: Any
    """A client with a short timeout, for requests that a healthy engine answers at once."""
    is_podman: bool
    version: str

    @property
    def title(self) -> str:
        return f"{'Podman' if self.is_podman else 'Docker'} {self.version} at {self.address.url}"

    @property
    def is_here(self) -> bool:
        return self.address.url.startswith(("unix:", "npipe:"))

    def drop_idle_connections(self) -> None:
        self.api.close()
        self.quick_api.close()


def find(backend: str, host: str | None) -> Engine:
    """Connect to the first engine that answers. `backend` is "docker", "podman", or "container" for either."""
    if host:
        url = f"unix://{host}" if host.startswith("/") else host
        is_podman = backend == "podman" or "podman" in url
        addresses = [Address(url, "--container-host", program="podman" if is_podman else "docker")]
    else:
        addresses = [*(_docker() if backend != "podman" else ()), *(_podman() if backend != "docker" else ())]
    tried = []
    for address in addresses:
        try:
            return connect(address)
        except TrainerError as error:
            tried.append(f"\n  {error}")
    start = "`systemctl --user start podman.socket`" if backend == "podman" else "the engine"
    raise TrainerError(
        f"No container engine answers. Start {start}, or name it with --container-host. Tried:{''.join(tried)}"
    )


def proxies(address: Address) -> dict[str, str]:
    """The environment variables for the proxies that Docker's `config.json` gives the containers of that engine."""
    from docker.utils.config import load_general_config

    by_engine = load_general_config().get("proxies", {})
    chosen = by_engine.get(address.url, by_engine.get("default", {}))
    found = {f"{kind}_proxy": chosen.get(f"{kind}Proxy") for kind in ("http", "https", "ftp", "all", "no")}
    return {spelt: value for name, value in found.items() if value for spelt in (name, name.upper())}


_connected: dict[Address, Engine] = {}


def connect(address: Address) -> Engine:
    import docker

    if address in _connected:
        return _connected[address]
    tunnel = None
    try:
        if address.url.startswith("ssh://") and not system.IS_WINDOWS:
            tunnel = ssh.tunnel(address.url, address.program, address.identity)
        options = {"base_url": tunnel.url if tunnel else address.url, "tls": _tls(address), "use_ssh_client": True}
        api = docker.APIClient(version="auto", timeout=_PROBE_S, **options)
        facts = api.version()
        quick_api = docker.APIClient(version=api.api_version, timeout=SILENCE_S, **options)
    except (docker.errors.DockerException, OSError, ValueError) as error:
        raise TrainerError(
            f"{address.url} ({address.origin}): {(tunnel and tunnel.complaint()) or root_cause(error)}"
        ) from None
    api.timeout = _REQUEST_S
    is_podman = any("podman" in part["Name"].lower() for part in facts.get("Components", ()))
    return _connected.setdefault(address, Engine(address, api, quick_api, is_podman, facts["Version"]))


def _tls(address: Address) -> Any:
    import docker

    if not address.url.startswith(("tcp:", "https:")):
        return False
    if address.context:
        return docker.ContextAPI.get_context(address.context).TLSConfig or False
    return docker.utils.kwargs_from_env().get("tls", False) if address.program == "docker" else False


def _docker() -> Iterator[Address]:
    import docker

    if url := os.environ.get("DOCKER_HOST"):
        yield Address(url, "DOCKER_HOST")
        return
    name = os.environ.get("DOCKER_CONTEXT") or docker.context.config.get_current_context_name()
    if name != "default":
        context = docker.ContextAPI.get_context(name)
        if context is None:
            raise TrainerError(f'The Docker context "{name}" does not exist. Choose one with `docker context use`.')
        yield Address(context.Host, f"Docker context {name}", name)
        return
    if system.IS_WINDOWS:
        yield Address("npipe:////./pipe/docker_engine", "the usual pipe")
        return
    desktops = (".docker/run", ".docker/desktop", ".colima/default", ".orbstack/run", ".rd")
    for folder in (Path("/var/run"), _runtime_dir(), *(Path.home() / each for each in desktops)):
        yield Address(f"unix://{folder}/docker.sock", "a usual socket")


def _podman() -> Iterator[Address]:
    if url := os.environ.get("CONTAINER_HOST"):
        yield Address(url, "CONTAINER_HOST", identity=os.environ.get("CONTAINER_SSHKEY"), program="podman")
        return
    if system.IS_WINDOWS:
        yield Address("npipe:////./pipe/podman-machine-default", "the usual pipe")
        return
    if connection := _podman_connection():
        yield connection
    machine = Path.home() / ".local/share/containers/podman/machine"
    sockets = [_runtime_dir() / "podman/podman.sock", Path("/run/podman/podman.sock"), machine / "podman.sock"]
    for path in [*sockets, Path(tempfile.gettempdir(), "podman/podman-machine-default-api.sock")]:
        if not path.exists() or path.stat().st_uid in (0, os.getuid()):
            yield Address(f"unix://{path}", "a usual socket", program="podman")


def _podman_connection() -> Address | None:
    """Read the default of `podman system connection`, which Podman 5 keeps in JSON and older ones in TOML."""
    folder = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "containers")
    default, known = None, {}
    with suppress(OSError, ValueError, KeyError):  # There is no such file, or it names no connection.
        engine = tomllib.loads((folder / "containers.conf").read_text())["engine"]
        default, known = engine.get("active_service"), engine["service_destinations"]
    with suppress(OSError, ValueError, KeyError):  # Nor need this one.
        table = json.loads((folder / "podman-connections.json").read_bytes())["Connection"]
        default, known = table.get("Default", default), known | table["Connections"]
    name = os.environ.get("CONTAINER_CONNECTION") or default
    entry = {key.lower(): value for key, value in known.get(name, {}).items()}
    if "uri" not in entry:
        return None
    return Address(entry["uri"], f"Podman connection {name}", identity=entry.get("identity"), program="podman")


def _runtime_dir() -> Path:
    return Path(os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.getuid()}")
