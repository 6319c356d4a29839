"""The environment variables that a job's instances are started with, which every attempt must have again.

They may be secrets, so only the submitting process keeps their values. Any other process can tell from keyed hashes
whether it has the same ones.
"""

import hmac
import os
import socket
import sys
from dataclasses import dataclass

from ..errors import OptionError, TrainerError
from ..jobs.folder import JobFolder
from ..runtime.folder.layout import load_if_there, save
from .base import Backend

_KERNEL_ONLY = ("JPY_", "KERNEL_", "PYDEVD_", "IPYKERNEL_", "MPLBACKEND")
_NEVER_SECRET = {
    *("PATH", "PWD", "OLDPWD", "SHLVL", "_", "TERM", "PAGER", "GIT_PAGER", "CLICOLOR", "CLICOLOR_FORCE", "FORCE_COLOR"),
    *("KMP_DUPLICATE_LIB_OK", "KMP_INIT_AT_FORK", "TORCHINDUCTOR_CACHE_DIR"),
}
"""Shells, kernels and imports set these by themselves. They are stored, so that they keep no process from a retry."""
_FILE = "environment.json"
_remembered: dict[str, dict[str, str]] = {}


class NotHereError(TrainerError):
    """This process cannot start the job's instances as they were. Another may."""


@dataclass
class _Stored:
    place: str
    plain: dict[str, str]
    digests: dict[str, str]
    """A keyed hash of each other variable's value."""


def capture(backend: Backend) -> dict[str, str]:
    """Read the environment variables that `start` is given."""
    for name in backend.spec.secret_env:
        if name not in os.environ:
            raise OptionError(f"--secret-env {name}: there is no such environment variable here. Set it first.")
    names = list(backend.spec.secret_env)
    if backend.layout.inherits_environment:
        names += [name for name in os.environ if not name.startswith(_KERNEL_ONLY)]
    return {name: os.environ[name] for name in names}


def remember(folder: JobFolder, backend: Backend, variables: dict[str, str]) -> None:
    _remembered[folder.record.id] = variables
    spec = backend.spec
    if spec.retries or spec.sweep or (spec.keep_warm and backend.is_remote and not spec.session):
        plain = {name: variables[name] for name in variables.keys() & _NEVER_SECRET - set(backend.spec.secret_env)}
        digests = {name: _digest(folder, name, value) for name, value in variables.items() if name not in plain}
        save(folder.path / _FILE, _Stored(_place(backend), plain, digests))


def forget(folder: JobFolder) -> None:
    _remembered.pop(folder.record.id, None)


def recall(folder: JobFolder) -> dict[str, str]:
    """Return the variables that the job was started with. Raises `NotHereError` unless this process has them."""
    if folder.record.id in _remembered:
        return _remembered[folder.record.id]
    stored = load_if_there(folder.path / _FILE, _Stored)
    names = list(stored.digests if stored else folder.spec.secret_env)
    for name in names:
        if name not in os.environ:
            raise NotHereError(f"This process lacks the job's environment variable {name}.")
        if stored and _digest(folder, name, os.environ[name]) != stored.digests[name]:
            raise NotHereError(f"This process has another value for the job's environment variable {name}.")
    return (stored.plain if stored else {}) | {name: os.environ[name] for name in names}


def check_place(folder: JobFolder, backend: Backend) -> None:
    """Raises `NotHereError` unless `start` would put the job where it was."""
    stored = load_if_there(folder.path / _FILE, _Stored)
    if not stored and backend.layout.inherits_environment:
        raise NotHereError("The release that started the job has not noted its environment.")
    try:
        place = _place(backend)
    except TrainerError as error:
        raise NotHereError(str(error)) from None
    if stored and stored.place != place:
        raise NotHereError(f"This process would start it on {place}, and not on {stored.place}.")


def _place(backend: Backend) -> str:
    if backend.layout.inherits_environment:
        return f"{socket.gethostname()} in {os.path.realpath(sys.prefix)}"
    return backend.place()


def _digest(folder: JobFolder, name: str, value: str) -> str:
    return hmac.new(folder.secret.read_bytes(), os.fsencode(f"{name}={value}"), "sha256").hexdigest()
