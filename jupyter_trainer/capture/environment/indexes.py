"""Runs uv with the indexes that this machine's uv or pip is set up for. Their logins never leave this machine."""

import os
import re
import subprocess
import sys
from collections.abc import Callable, Sequence
from configparser import Error as ConfigError
from configparser import RawConfigParser
from functools import lru_cache
from pathlib import Path
from urllib.parse import urlsplit

from ...errors import TrainerError
from ...runtime import system
from ...runtime.folder.plan import Plan

_PUBLIC = ("pypi.org", "download.pytorch.org")
_LOGIN = re.compile(r"(https?://)([^/\s]+@)([^\s#]*)")
_PIPS_NAMES = {
    "index-url": "UV_INDEX_URL",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "find-links": "UV_FIND_LINKS",
    "trusted-host": "UV_INSECURE_HOST",
    "cert": "SSL_CERT_FILE",
    "client-cert": "SSL_CLIENT_CERT",
    "proxy": "ALL_PROXY",
}
_LOOK_S = 0.2
_logins: dict[str, str] = {}
"""The URLs that `describe_in` has changed, as they were. They are kept only in memory."""


class UvError(TrainerError):
    @property
    def has_no_solution(self) -> bool:
        return "No solution found" in str(self)


def describe_in(plan: Plan) -> None:
    """Take the passwords out of a remote job's requirements, unless written as `${NAME}`, and note private indexes."""

    def without_login(url: re.Match[str]) -> str:
        if "${" in url[2]:
            return url[0]
        _logins[url[1] + url[3]] = url[0]
        return url[1] + url[3]

    plan.requirements = _LOGIN.sub(without_login, plan.requirements)
    has_logins = with_logins(plan.requirements) != plan.requirements
    plan.has_private_indexes = has_logins or _has_private(Path.cwd(), tuple(sorted(_environment().items())))


def with_logins(requirements: str) -> str:
    return re.sub(r"https?://[^\s#]*", lambda url: _logins.get(url[0], url[0]), requirements)


@lru_cache(1)
def _has_private(folder: Path, environment: tuple[tuple[str, str], ...]) -> bool:
    """Tell whether a notebook in that folder gets packages from a server other than the public ones."""
    try:
        said = uv(["pip", "compile", "-", "--offline", "--no-header", "--emit-index-url", "--emit-find-links"], folder)
    except UvError:  # Its settings are broken, which it says again if it is needed.
        return False
    return any(urlsplit(url).hostname not in _PUBLIC for url in re.findall(r"https?://\S+", said))


def _pips_settings() -> dict[str, str]:
    """Read them as pip does, which need not be installed, and takes a third of a second to ask."""
    from platformdirs import PlatformDirs

    places = PlatformDirs("pip", False, roaming=True, multipath=True)
    folders = ["/etc", *places.site_config_dir.split(os.pathsep), "~/.pip", "~/.config/pip", places.user_config_dir]
    files = [os.path.expanduser(os.path.join(folder, system.PIP_CONFIG)) for folder in (*folders, sys.prefix)]
    given, parser = os.environ.get("PIP_CONFIG_FILE", ""), RawConfigParser()
    try:
        parser.read([] if given == os.devnull else [*files, given])
    except (ConfigError, UnicodeError):  # pip itself refuses to run.
        return {}
    found = [item for section in ("global", "install") if section in parser for item in parser.items(section)]
    found += [(key[4:], value) for key, value in os.environ.items() if key.startswith("PIP_") and value]
    return {key.lower().replace("_", "-"): value for key, value in found}


def _environment() -> dict[str, str]:
    """Give uv what only pip has been told. They are variables, as other users can read a command line."""
    pips = _pips_settings()
    added = {"UV_SYSTEM_CERTS": "1", "UV_HTTP_RETRIES": "1", "UV_NO_WRAP": "1"}
    added |= {
        ours: ("," if name == "find-links" else " ").join(pips[name].split())
        for name, ours in _PIPS_NAMES.items()
        if pips.get(name)
    }
    if "extra-index-url" in pips:  # pip takes the best of all its indexes, and uv only the first that has the name.
        added["UV_INDEX_STRATEGY"] = "unsafe-best-match"
    if pips.get("keyring-provider", "disabled") != "disabled":
        added["UV_KEYRING_PROVIDER"] = "subprocess"
    if pips.get("no-index", "").lower() in ("1", "true", "yes", "on"):
        added["UV_OFFLINE"] = "1"
    # The first would overrule our choice of a build, and the others name this machine's own environment.
    return {
        name: value
        for name, value in (added | dict(os.environ)).items()
        if name not in ("UV_TORCH_BACKEND", "UV_PYTHON", "UV_SYSTEM_PYTHON", "UV_COMPILE_BYTECODE")
    }


def uv(arguments: Sequence[str], folder: Path, text: str = "", check_wanted: Callable[[], None] = lambda: None) -> str:
    """Run uv in that folder with `text` as its input, and return its output. `check_wanted` may end it, by raising."""
    from uv import find_uv_bin

    python = ["--python", sys.executable] if arguments[0] == "pip" else []
    command, pipe = [find_uv_bin(), *arguments, *python, "--color", "never"], subprocess.PIPE
    with subprocess.Popen(
        command,
        stdin=pipe,
        stdout=pipe,
        stderr=pipe,
        cwd=folder if folder.is_dir() else None,
        env=_environment(),
        encoding="utf-8",
        errors="replace",
    ) as process:
        try:
            output, said = _outputs(process, text, check_wanted)
        finally:
            process.kill()
    if process.returncode:
        lines = said[max(said.find("error: "), 0) :].removeprefix("error: ").strip().splitlines()
        lines = [line for line in lines if line and not re.match(r"hint: .*`--", line)]  # Those flags are ours.
        raise UvError(_LOGIN.sub(r"\1\3", "\n".join(line[:600] for line in lines[:12])))
    return output


def _outputs(process: subprocess.Popen[str], text: str | None, check_wanted: Callable[[], None]) -> tuple[str, str]:
    while True:
        try:
            return process.communicate(text, _LOOK_S)
        except subprocess.TimeoutExpired:
            text = None  # It has been handed over.
            check_wanted()
