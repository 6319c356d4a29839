"""The commands about sessions."""

from typing import Any

from humanize import naturalsize

from ... import console
from ...errors import OptionError
from ...sessions import ending, fetching, upkeep
from ..tables import span, table
from .dispatch import Call, command

_MOST_SHOWN = 12
_ENDED = ("Saved", "Lost")


@command("sessions", "json")
def _sessions(call: Call) -> None:
    """Show the sessions, with their GPUs, idle time and kept values."""
    rows = upkeep.listing(call.chosen_backend())
    call.answer(rows, lambda: sessions_text(rows) or "No sessions. Put %%train --session NAME on a cell to start one.")


def sessions_text(rows: list[dict[str, Any]]) -> str:
    lines = [
        [
            *(row[key] for key in ("name", "backend", "status", "gpus")),
            span(row["idle_s"]) if row["status"] == "Idle" else None,
            None if row["ends_in_s"] is None else span(row["ends_in_s"]),
            _values_text(row["kept"]) or None,
        ]
        for row in rows
    ]
    text = table(["SESSION", "BACKEND", "STATUS", "GPUS", "IDLE", "ENDS IN", "KEPT"], lines) if rows else ""
    return "\n".join([text, *(row["reason"] for row in rows if row["reason"] and row["status"] not in _ENDED)])


def _values_text(values: list[dict[str, Any]]) -> str:
    """Name a session's values briefly. After a kernel's restart it lists all its variables, which may be hundreds."""
    shown = values if len(values) <= _MOST_SHOWN else sorted(values, key=lambda each: -each["bytes"])[:_MOST_SHOWN]
    return ", ".join(map(_kept_text, shown)) + (f" and {more} more" if (more := len(values) - len(shown)) else "")


def _kept_text(value: dict[str, Any]) -> str:
    """Name a value with its size. One that cannot be pickled may have no known size, and gets its type."""
    shared = f", {naturalsize(value['shared_bytes'])} of it in {value['shared_with']}" if value["shared_with"] else ""
    return f"{value['name']} ({naturalsize(value['bytes']) if value['bytes'] else value['type']}{shared})"


@command("fetch", "names", options=frozenset({"session"}))
def _fetch(call: Call) -> None:
    """Bring values that a session keeps into the notebook."""
    if not (shell := console.shell()):
        raise OptionError("Only a notebook can fetch variables. Run `%train fetch` in one.")
    names = call.names(call.arguments.names)
    if not fetching.fetch(names, shell.user_ns, call.options.get("session")):
        console.answer(f"The notebook has {', '.join(names)} already." if names else "No session keeps anything.")


@command("end", "session", "discard", options=frozenset())
def _end(call: Call) -> None:
    """End a session and free its instances. What it keeps is saved first."""
    console.answer(ending.end(call.expand(call.arguments.session), discard=call.arguments.discard))
