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
from ..jobs.code import Code, sources_of
from ..jobs.curves import Curve
from ..jobs.folder import JobFolder
from ..jobs.json_types import Change, CodeChange, Difference
from ..jobs.scalars import ScalarReader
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
        inputs = summaries.inputs_of(job.folder)
        self.params, self.code = inputs.params if inputs else {}, Code.of(job.folder, inputs)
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
    """Return a row for each run that still exists, with only those inputs that differ between them.

    A row's `code_differences` name the parts in which its code is not that of the first run whose code is recorded.
    """
    rows: list[dict[str, Any]] = []
    codes: list[Code] = []
    for run in runs:
        with suppress(JobNotFoundError):  # It has been deleted.
            state, folder = run.job.state(), run.job.folder
            numbers = {"metrics": run.metrics(), "results": summaries.results_of(folder)}
            about = {"id": folder.record.id, "status": state.status, "reason": state.reason, "work": folder.record.work}
            rows.append({"name": run.job.name, **about, "params": run.params, **numbers})
            codes.append(run.code)
    if codes:
        first = max(codes, key=lambda code: (code.is_whole, bool(code.hashes)))
        for row, code in zip(rows, codes, strict=True):
            row.update(code=code.fingerprint, code_differences=first.differences(code))
    names = {name: None for row in rows for name in row["params"]}
    differing = [name for name in names if len({repr(row["params"].get(name, _ABSENT)) for row in rows}) > 1]
    for row in rows:
        row["params"] = {name: row["params"][name] for name in differing if name in row["params"]}
        row.update({part: summaries.for_json(row[part]) for part in ("params", "metrics", "results")})
    return rows


def difference(one: JobFolder, other: JobFolder) -> Difference:
    """Return what has changed from one job to the other."""
    before, after = summaries.inputs_of(one), summaries.inputs_of(other)
    old, new = sources_of(one, before), sources_of(other, after)
    differing = Code.of(one, before).differences(Code.of(other, after))
    return {
        "options": _changes(_options(one), _options(other)),
        "inputs": _changes(before.params, after.params) if before and after else [],
        "code": [_code_change(part, old.get(part, ""), new.get(part, "")) for part in differing],
        "unrecorded": [folder.name for folder, inputs in ((one, before), (other, after)) if not inputs],
    }


def diff(one: JobFolder, other: JobFolder) -> str:
    """Describe what differs in two jobs' options, small inputs, cells and helpers."""
    found = difference(one, other)
    sections = [
        "\n".join([f"{title}:", *(f"  {each['name']}: {each['before']} -> {each['after']}" for each in changes)])
        for title, changes in (("Options", found["options"]), ("Inputs", found["inputs"]))
        if changes
    ]
    sections += [
        "\n".join([f"--- {one.name}: {each['part']}", f"+++ {other.name}: {each['part']}", *each["lines"]])
        for each in found["code"]
    ]
    if unknown := found["unrecorded"]:
        sections.append(f"The inputs and helpers of {' and '.join(unknown)} were not recorded, so they may differ too.")
    same = f"Jobs {one.name} and {other.name} have the same cell, helpers, small inputs and options."
    return "\n\n".join(sections) or f"{same} Arrays, models and files are not compared."


def _code_change(part: str, before: str, after: str) -> CodeChange:
    lines = difflib.unified_diff(before.rstrip().splitlines(), after.rstrip().splitlines(), lineterm="")
    return {"part": part, "lines": list(lines)[2:]}  # The first two would name the files.


def _changes(before: dict[str, Any], after: dict[str, Any]) -> list[Change]:
    pairs = {
        name: [repr(side[name]) if name in side else _ABSENT for side in (before, after)] for name in before | after
    }
    return [{"name": name, "before": old, "after": new} for name, (old, new) in pairs.items() if old != new]


def _options(folder: JobFolder) -> dict[str, Any]:
    given = {name: value for name, value in folder.record.options.items() if name not in _NOT_COMPARED}
    flat = {f"--env {name}": value for name, value in given.pop("env", {}).items()}
    flat |= {all_options()[name].flag if name in all_options() else name: value for name, value in given.items()}
    return summaries.without_secrets(flat)
