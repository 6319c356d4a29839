"""Runs side by side: a table with their curves laid over one another. A sweep is shown this way too."""

import json
import time
from collections.abc import Sequence
from html import escape
from typing import Any

from .. import console
from ..client.comparison import Run, compare
from ..client.job import Job
from ..jobs.curves import MAX_CHARTS
from ..runtime.folder.archives import listing
from ..runtime.status import Status
from .tables import brief, table

_REFRESH_S, _TEXT_ROWS = 0.5, 50
_MOST_POINTS, _FEWEST_POINTS = 60_000, 4
"""The most points in all charts together, and the fewest in one line."""
_PARTS = ("params", "metrics", "results")


def facts_of(runs: Sequence[Run]) -> dict[str, Any]:
    """Return what the view shows, in the form of `json_types.Comparison`."""
    rows = compare(runs)
    existing = {row["name"] for row in rows}
    curves = {run.job.name: run.curves() for run in runs if run.job.name in existing}
    names = list({name: None for each in curves.values() for name in each})
    charted = names[:MAX_CHARTS]
    most = max(_FEWEST_POINTS, _MOST_POINTS // max(1, len(charted) * len(rows)))
    charts = [
        {
            "name": name,
            "lines": [
                {"name": row["name"], "points": _thinned(points, most), "last": brief(row["metrics"].get(name, ""))}
                for row in rows
                if (points := curves[row["name"]].get(name)) is not None
            ],
        }
        for name in charted
    ]
    hints = [f"{len(names) - len(charted)} more metrics are only in the table."] if names != charted else []
    return {"runs": rows, "code_note": _code_note(rows), "columns": _columns(rows), "charts": charts, "hints": hints}


def _code_note(rows: list[dict[str, Any]]) -> str:
    """Say where the runs' code differs, or that it may. Otherwise an input would get the credit for an edit."""
    if parts := list({part: None for row in rows for part in row["code_differences"]}):
        return f"The code differs between these runs: {listing(parts)}."
    if len(rows) > 1 and (unknown := [row["name"] for row in rows if row["code"] is None]):
        return f"The code may differ between these runs, as not all of it was recorded for {listing(unknown)}."
    return ""


def _thinned(points: list[tuple[float, float]], most: int) -> list[tuple[float, float]]:
    return points if len(points) <= most else [*points[: -1 : -(-len(points) // most)], points[-1]]


def _columns(rows: list[dict[str, Any]]) -> list[tuple[str, str]]:
    """Choose the columns, each as a part and a name. A result that only repeats an input or a metric is left out."""
    columns = list({(part, name): None for part in _PARTS for row in rows for name in row[part]})

    def repeats(name: str) -> bool:
        given = [row for row in rows if name in row["results"]]
        return any(all(row[part].get(name) == row["results"][name] for row in given) for part in _PARTS[:2])

    return [(part, name) for part, name in columns if part != "results" or not repeats(name)]


def text_of(rows: list[dict[str, Any]], most: int | None = None) -> str:
    """Write a table of at `most` that many runs, and below it whether the code differs between any of them."""
    shown, note = rows[:most], _code_note(rows)
    if changed := next((row for row in rows if row["code_differences"]), None):
        first = max(rows, key=lambda row: (not row["code_differences"], bool(row["code"])))
        note += f" {console.command('diff ' + first['name'] + ' ' + changed['name'])} shows how."
    more = f"… and {len(rows) - len(shown)} more" if len(rows) > len(shown) else ""
    return "\n".join(filter(None, [_table_of(shown, has_code=changed is not None), more, note]))


def _table_of(rows: list[dict[str, Any]], *, has_code: bool) -> str:
    columns = _columns(rows)
    inputs, outputs = ([each for each in columns if (each[0] == "params") == wanted] for wanted in (True, False))
    has_reasons = any(row["status"] is Status.FAILED for row in rows)

    def cells(row: dict[str, Any]) -> list[str | None]:
        before, after = (
            [brief(row[part][name]) if name in row[part] else None for part, name in side] for side in (inputs, outputs)
        )
        reason = [row["reason"][:100] if row["status"] is Status.FAILED else ""] if has_reasons else []
        return [row["name"], *before, *([row["code"]] if has_code else []), row["status"], *after, *reason]

    headers = [
        "name",
        *(name for _, name in inputs),
        *(["code"] if has_code else []),
        "status",
        *(name for _, name in outputs),
    ]
    return table([*headers, "reason"] if has_reasons else headers, map(cells, rows))


class Board:
    """A widget, and below it the table as text, which is what a saved notebook keeps."""

    def __init__(self, title: str, jobs: Sequence[Job], kind: str) -> None:
        self._title, self._line = title, console.LiveText(kind)
        self._runs = [Run(job) for job in jobs if job.folder.exists]
        self._widget: Any = None

    def show(self) -> None:
        """Show the comparison, and keep it live from a thread."""
        if not self.refresh(lasting=True) and console.has_front_end():
            console.start_thread(self.keep_live)

    def keep_live(self) -> None:
        """Update the comparison until all runs have ended."""
        while True:
            began = time.monotonic()
            if self.refresh():
                return
            time.sleep(max(_REFRESH_S, 2 * (time.monotonic() - began)))

    def refresh(self, *, lasting: bool = False) -> bool:
        """Update the comparison once. Returns whether all runs have ended."""
        facts: dict[str, Any] = facts_of(self._runs) | {"title": self._title}
        rows = facts["runs"]
        has_ended = all(row["status"].is_final for row in rows)
        self._push(facts)
        text = text_of(rows, _TEXT_ROWS)
        jobs = escape(json.dumps([{"name": row["name"], "id": row["id"]} for row in rows]))
        inner = f'<jupyter-trainer-runs data-title="{escape(self._title)}" data-jobs="{jobs}"><pre>{escape(text)}</pre>'
        classes = f"mathjax_ignore tex2jax_ignore {self._widget.stand_in if self._widget else ''}"
        self._line.show(
            text, f'<div class="{classes}">{inner}</jupyter-trainer-runs></div>', lasting=lasting or has_ended
        )
        return has_ended

    def _push(self, facts: dict[str, Any]) -> None:
        if self._widget:
            self._widget.facts = facts
        elif console.has_front_end():
            from .widgets import Widget

            self._widget = Widget("runs", facts, {f"pull {run.job.name}": run.job.pull for run in self._runs})
            self._widget.show()
