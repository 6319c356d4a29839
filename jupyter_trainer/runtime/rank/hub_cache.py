"""Has a model or a data set that a remote job cannot download from Hugging Face come from the notebook's cache."""

import os
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ..folder.plan import FROM_NOTEBOOK, hub_key
from ..imports import when_imported
from ..protocol import messages
from . import file_questions
from .wrapping import Around, Call, wrap

_CONNECT_S = 5
_BRIEFLY_S = 5
"""How long to wait for the notebook about a repository that is here, as libraries ask for files that need not exist."""
_CANNOT_DOWNLOAD = {
    *("LocalEntryNotFoundError", "OfflineModeIsEnabled", "RepositoryNotFoundError", "RevisionResolutionError"),
    *("ConnectionError", "DatasetNotFoundError"),
}


_of_notebook: dict[str, str] = {}
_brought: set[tuple[str, str, str]] = set()


def watch(commits: dict[str, str]) -> None:
    """`commits` are those of the repositories that the notebook has now."""
    _of_notebook.update(commits)
    _brought.clear()
    _wrap_libraries()
    when_imported("huggingface_hub.constants", _forget_outdated)


def _forget_outdated(constants: Any) -> None:
    """Have an earlier copy count as lacking, if the notebook has since got another commit."""
    for mark in Path(constants.HF_HUB_CACHE).glob(f"*/{FROM_NOTEBOOK}"):
        branch, commit = mark.with_name("refs") / "main", _of_notebook.get(hub_key(mark.parent.name))
        with suppress(OSError):  # Another rank was first.
            if commit and branch.read_text() != commit:
                branch.unlink()


@cache
def _wrap_libraries() -> None:
    for module, arounds in _WRAPPED.items():
        when_imported(module, partial(wrap, arounds=arounds))


def _constants() -> Any:
    return sys.modules["huggingface_hub.constants"]


def _before_any_request(call: Call) -> Any:
    _go_offline_if_cut_off()
    return call.run()


@cache
def _go_offline_if_cut_off() -> bool:
    """The libraries would try again for half a minute, for each file. Returns whether it has."""
    from urllib.request import getproxies

    hub = urlsplit(_constants().ENDPOINT)
    if not (_constants().HF_HUB_OFFLINE or getproxies().keys() & {hub.scheme, "all"}):
        try:
            socket.create_connection((hub.hostname, hub.port or socket.getservbyname(hub.scheme)), _CONNECT_S).close()
        except OSError:
            _constants().HF_HUB_OFFLINE = True
            return True
    return False


def _download(call: Call) -> Any:
    kind, repository = call.options.get("repo_type") or "model", str(call.argument(0, "repo_id"))
    name, into = f"{kind}s--{repository.replace('/', '--')}", call.options.get("cache_dir") or _constants().HF_HUB_CACHE
    return _or_from_notebook(call, "hub", name, into, partial(call.run, local_files_only=True))


def _load_dataset(call: Call) -> Any:
    name = str(call.argument(0, "path")).replace("/", "___")
    into = call.options.get("cache_dir") or sys.modules["datasets.config"].HF_DATASETS_CACHE
    return _or_from_notebook(call, "datasets", name, into, call.run)


def _or_from_notebook(call: Call, which: str, name: str, into: Any, again: Callable[[], Any]) -> Any:
    try:
        return call.run()
    except Exception as error:
        if _CANNOT_DOWNLOAD.isdisjoint(each.__name__ for each in type(error).__mro__):
            raise
        if hub_key(name) in _of_notebook:
            if not _bring(which, name, os.path.abspath(os.path.expanduser(into))):
                raise
        elif _constants().HF_HUB_OFFLINE and _go_offline_if_cut_off():
            # The hub may only have been out of reach for a moment.
            _constants().HF_HUB_OFFLINE, again = False, call.run
        else:
            raise
    return again()


def _bring(which: str, name: str, into: str) -> bool:
    if (key := (which, name, into)) not in _brought:
        patience_s = _BRIEFLY_S if os.path.exists(f"{into}/{name}/refs/main") else None
        if file_questions.exchange(messages.GetFromHub(which, name, patience_s, into))["has_come"]:
            _brought.add(key)
    return key in _brought


_WRAPPED: dict[str, dict[str, Around]] = {
    "huggingface_hub.utils._http": {"get_session": _before_any_request},
    "huggingface_hub.file_download": {"hf_hub_download": _download},
    "huggingface_hub._snapshot_download": {"snapshot_download": _download},
    "datasets.load": {"load_dataset": _load_dataset},
}
