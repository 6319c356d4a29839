"""Compares runs side by side, and says what differs between two. It needs no kernel and loads no pickle."""

import difflib
import json
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from ..errors import JobNotFoundError
from ..jobs import summaries
from ..jobs.curves import Curve
from ..jobs.folder import JobFolder
from ..jobs.scalars import ScalarReader
from ..jobs.summaries import InputSummary
from ..options.spec import all_options
from ..runtime.folder.layout import from_fields, load, save
from .job import Job

_ABSENT = "(none)"
_NOT_COMPARED = {"name", "bind_as", "sweep", "background"}
_WORTH_STORING = 20_000
"""The number of newly read records and values after which a job's curves are stored."""


@dataclass
class _Reading:
    """How far a job's numbers have been read, and what they came to. A long one is kept in the job's folder."""

    job: str
    journal_offset: int = 0
    event_offsets: dict[str, int] = field(default_factory=dict)
    scalar_tags: list[tuple[str, str]] = field(default_factory=list)
    curves: dict[str, dict[str, Any]] = field(default_factory=dict)
    sources: dict[str, object] = field(default_factory=dict)
    """For each metric, the rank or the TensorBoard run that its curve follows."""
    last: dict[str, Any] = field(default_factory=dict)


class Run:
    """One job's numbers. It reads each record once, however often it is asked, and from whatever thread."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.params = (summaries.inputs_of(job.folder) or InputSummary()).params
        self._stored = job.folder.path / "curves.json"
        self._reading = reading = _Reading(job.folder.record.id)
        with suppress(OSError, ValueError, TypeError):  # There is none, or it is damaged, so all is read again.
            if (stored := load(self._stored, _Reading)).job == reading.job:
                self._reading = reading = stored
        self._scalars = ScalarReader(job.folder.logdir)
        self._scalars.offsets = reading.event_offsets
        self._scalars.scalar_tags = {(run, tag) for run, tag in reading.scalar_tags}
        self._curves = defaultdict(Curve, {name: from_fields(each, Curve) for name, each in reading.curves.items()})
        self._sources, self._last = reading.sources, reading.last
        self._unstored = 0
        self._lock = threading.Lock()

    def metrics(self) -> dict[str, Any]:
        """Give the last value of each metric."""
        with self._lock:
            for record in self._new_reports():
                for name, value in record["values"].items():
                    self._add(name, record["rank"], record["step"], value)
            with suppress(OSError, ImportError):  # The next look goes on from there; or the card says what is missing.
                for run, tag, step, value in self._scalars.read():
                    self._add(
                        tag if self._sources.get(tag, run) == run else f"{run or 'TensorBoard'}/{tag}", run, step, value
                    )
            if self._unstored > _WORTH_STORING:
                self._store()
            return dict(self._last)

    def _new_reports(self) -> Iterator[dict[str, Any]]:
        with suppress(FileNotFoundError), self.job.folder.journal.open("rb") as journal:  # It has yet to begin.
            journal.seek(self._reading.journal_offset)
            for line in takewhile(lambda line: line.endswith(b"\n"), journal):
                self._reading.journal_offset += len(line)
                self._unstored += 1
                if b'"metrics"' in line:
                    try:
                        record = json.loads(line.decode())
                    except ValueError:  # Its writer was killed in mid-record.
                        continue
                    if record["kind"] == "metrics":
                        yield record

    def _store(self) -> None:
        self._reading.curves = {name: vars(curve) for name, curve in self._curves.items()}
        self._reading.scalar_tags, self._unstored = sorted(self._scalars.scalar_tags), 0
        with suppress(OSError):  # The disk is full, or the job is gone. The next reader begins further back.
            save(self._stored, self._reading)

    def _add(self, name: str, source: object, step: Any, value: Any) -> None:
        self._unstored += 1
        if source == 0 and self._sources.get(name, 0) != 0:  # Rank 0 stands for the job.
            self._curves.pop(name, None)
            self._sources[name] = 0
        if self._sources.setdefault(name, source) == source:
            self._last[name] = value
            self._curves[name].add_if_numbers(step, value)

    def curves(self) -> dict[str, list[tuple[float, float]]]:
        """Return the points of each metric, as far as `metrics` has read them."""
        with self._lock:
            return {name: curve.points() for name, curve in self._curves.items() if curve.last}


def compare(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """Return a row for each run that still exists, with only those inputs that differ between them."""
    rows: list[dict[str, Any]] = []
    for run in runs:
        with suppress(JobNotFoundError):  # It has been deleted.
            state, folder = run.job.state(), run.job.folder
            numbers = {"metrics": run.metrics(), "results": summaries.results_of(folder)}
            about = {"id": folder.record.id, "status": state.status, "reason": state.reason, "work": folder.record.work}
            rows.append({"name": run.job.name, **about, "params": run.params, **numbers})
    names = {name: None for row in rows for name in row["params"]}
    differing = [name for name in names if len({repr(row["params"].get(name, _ABSENT)) for row in rows}) > 1]
    for row in rows:
        row["params"] = {name: row["params"][name] for name in differing if name in row["params"]}
        row.update({part: summaries.for_json(row[part]) for part in ("params", "metrics", "results")})
    return rows


def diff(one: JobFolder, other: JobFolder) -> str:
    """Describe what differs in two jobs' options, small inputs, cells and helpers."""
    inputs = [summaries.inputs_of(folder) for folder in (one, other)]
    sections = [*_changes("Options", _options(one), _options(other))]
    codes = [{"the cell": each.cell.read_text(encoding="utf-8")} if each.cell.exists() else {} for each in (one, other)]
    if inputs[0] and inputs[1]:
        sections += _changes("Inputs", inputs[0].params, inputs[1].params)
        codes = [codes[0] | inputs[0].helpers, codes[1] | inputs[1].helpers]
    for name in codes[0] | codes[1]:
        before, after = (code.get(name, "").splitlines() for code in codes)
        if lines := list(
            difflib.unified_diff(before, after, f"{one.name}: {name}", f"{other.name}: {name}", lineterm="")
        ):
            sections.append("\n".join(lines))
    if unknown := [folder.name for folder, summary in zip((one, other), inputs, strict=True) if not summary]:
        sections.append(f"The inputs and helpers of {' and '.join(unknown)} were not recorded, so they may differ too.")
    same = f"Jobs {one.name} and {other.name} have the same cell, helpers, small inputs and options."
    return "\n\n".join(sections) or f"{same} Arrays, models and files are not compared."


def _changes(title: str, before: dict[str, Any], after: dict[str, Any]) -> Iterator[str]:
    pairs = {
        name: [repr(side[name]) if name in side else _ABSENT for side in (before, after)] for name in before | after
    }
    if lines := [f"  {name}: {old} -> {new}" for name, (old, new) in pairs.items() if old != new]:
        yield "\n".join([f"{title}:", *lines])


def _options(folder: JobFolder) -> dict[str, Any]:
    given = {name: value for name, value in folder.record.options.items() if name not in _NOT_COMPARED}
    flat = {f"--env {name}": value for name, value in given.pop("env", {}).items()}
    flat |= {all_options()[name].flag if name in all_options() else name: value for name, value in given.items()}
    return summaries.without_secrets(flat)
