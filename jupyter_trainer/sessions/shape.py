"""The options of a session's cell. Most are the session's shape, which its first cell has fixed."""

import json
from dataclasses import replace
from typing import Any

from .. import console
from ..errors import OptionError
from ..jobs.sessions import SessionFolder
from ..options import config
from ..options.spec import JobSpec, all_options, names_in

IDLE_S = 1800
LASTING = frozenset({"keep_above", "keep_warm", "include", "exclude", "no_send", "leave", "root"})
"""These hold for a session's later cells, until one gives another value."""
_REFUSED = {
    "retries": "a new attempt would lack what the session keeps",
    "sweep": "each trial needs processes of its own",
    "keep_instances": "the session's instances stay until it ends",
    "ps": "a parameter server never comes back from its cell",
    "chief": "the other instances are ended when a chief's cell is",
}
_PER_CELL = names_in("Variables", "Watching", "Running") - {"hold"} | LASTING
_PER_CELL |= {"name", "profile", "packages", "requirements", "sync_mode", "sync_source", "sync_ref"}


def title_for(given: dict[str, Any], files: config.Files) -> str | None:
    """Name the session that a cell with those options is to run in. A sweep leaves a default one alone."""
    options = files.options(given)
    title: str | None = options.get("session")
    return None if title == "none" or (options.get("sweep") and "session" not in given) else title


def shape_of(spec: JobSpec) -> dict[str, Any]:
    return {name: value for name, value in spec.chosen().items() if name not in _PER_CELL}


def resolve(given: dict[str, Any], files: config.Files, session: SessionFolder | None) -> JobSpec:
    """Settle a cell's options. After an ended `session`, the next has its shape but for what the line gives."""
    for name in given.keys() & _REFUSED.keys():
        if given[name]:
            raise OptionError(
                f"{all_options()[name].flag} cannot be used in a session, as {_REFUSED[name]}. "
                "Drop it, or run this cell with --session none."
            )
    options = {name: value for name, value in files.options(given).items() if name not in _REFUSED}
    if session:
        usual = files.options({})
        asked = {name: value for name, value in options.items() if name in given or usual.get(name) != value}
        if not session.about.ending:
            _refuse_another_shape(asked, session)
        elif asked.get("backend", session.spec.backend) != session.spec.backend:
            return resolve(given, files, None)
        own = {name: value for name, value in options.items() if name in _PER_CELL}
        lasting = {name: tuple(v) if isinstance(v, list) else v for name, v in session.about.options.items()}
        options = own | shape_of(session.spec) | lasting | asked
    spec = JobSpec.of(options)
    return replace(spec, keep_warm=IDLE_S) if spec.keep_warm is None else spec


def _refuse_another_shape(asked: dict[str, Any], session: SessionFolder) -> None:
    shape = shape_of(session.spec)
    for name in asked.keys() - _PER_CELL:
        option = all_options()[name]
        has = shape.get(name, option.default)
        if asked[name] != has and not (isinstance(has, dict) and asked[name].items() <= has.items()):
            how = f"another {option.flag}" if name == "env" else f"{option.flag} {_spelt(has)}"
            started = f"with {how.strip()}" if name in shape or has else f"without {option.flag}"
            raise OptionError(
                f"Session {session.title} was started {started}, and keeps its shape. "
                f"Drop {option.flag}, name another session, or "
                f"{console.command(f'end {session.title}')} first."
            )


def _spelt(value: Any) -> str:
    return "" if value is True else json.dumps(value).strip('"')
