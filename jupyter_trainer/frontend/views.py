"""This gathers what a card or a tab shows of a job, as JSON."""

import math
import threading
from collections import deque
from contextlib import suppress
from functools import cached_property, lru_cache

from ..backends import backend_of
from ..client.job import Job
from ..client.ports import tensorboards
from ..errors import TrainerError
from ..jobs import json_types
from ..jobs.curves import MAX_LINES, Charts
from ..jobs.log_window import LINES, LogWindow
from ..jobs.scalars import ScalarReader
from ..runtime.folder.journal import JournalReader
from ..runtime.folder.state import State
from ..runtime.protocol.wire import Message
from . import tables

_EVENTS, _WINDOWS = 50, 6


def summary(job: Job, state: State) -> json_types.Summary:
    """Summarize a job for the browser, where a prompt is in sight and needs no advice on how to reach it."""
    facts = tables.summary(job, state)
    if state.question and not (state.status.is_final or state.is_stuck):
        facts["reason"] = "Waiting for input" if state.question["number"] is not None else _pdb_help(state)
    return facts


def _pdb_help(state: State) -> str:
    where = f" in {state.held['where']}" if state.held and state.held["why"] == "breakpoint" else ""
    return f"Paused{where}. At the prompt, p x prints x, n runs a line, c continues and q quits."


class JobView:
    """Reads each of the job's records once, however often it is asked. May be shared between threads."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self._lock, self._log_lock = threading.Lock(), threading.Lock()
        self._journal, self._scalars = JournalReader(job.folder.journal), ScalarReader(job.folder.logdir)
        self._metrics, self._loads = Charts(), Charts()
        self._automatic: set[str] = set()
        """The metrics that a library has reported, and may have written to TensorBoard as well."""
        self._usage: dict[int, json_types.Usage] = {}
        self._events: deque[json_types.Event] = deque(maxlen=_EVENTS)
        self._window = lru_cache(_WINDOWS)(lambda *key: (JournalReader(job.folder.journal), LogWindow(*key)))
        self._has_ranks = len(job.ranks("all")) > 1

    def facts(self) -> json_types.Job:
        job, spec = self.job, self.job.folder.spec
        # First, so that a final status never comes with less than the whole journal.
        state = job.state()
        instances = job.instances
        with self._lock:
            hints = self._catch_up()
            if left_out := len(self._metrics.left_out):
                hints.append(f"{left_out} more are in TensorBoard.")
            if self._metrics.lines_left_out:
                hints.append(f"A chart has at most {MAX_LINES} lines. TensorBoard has the other ranks and runs.")
            return {
                **summary(job, state),
                "question": _question_of(state),
                "is_remote": self._is_remote,
                "image": spec.image,
                "bytes_sent": job.folder.record.bytes_sent,
                "instances": [
                    {
                        "name": each.name,
                        "role": each.role,
                        "status": each.status,
                        "node": each.node,
                        "usage": self._usage.get(node),
                    }
                    for node, each in enumerate(instances)
                ],
                "charts": self._metrics.facts(),
                "chart_hints": hints,
                "loads": self._loads.facts(),
                "events": self._all_events(state),
            }

    def _all_events(self, state: State) -> list[json_types.Event]:
        """Add what only this side knows: when the job was sent, why it waits, and an end that its worker never saw."""
        record, events = self.job.folder.record, list(self._events)
        if state.ended and not any(each["kind"] == state.status for each in events):
            events.append({"time": state.ended, "kind": state.status, "text": state.reason})
        elif state.reason and not (state.started or state.ended):
            events.append(
                {"time": events[-1]["time"] if events else record.created, "kind": "Waiting", "text": state.reason}
            )
        return [{"time": record.created, "kind": "Sent", "text": f"To the {self.job.backend} backend"}, *events]

    @cached_property
    def _is_remote(self) -> bool:
        with suppress(TrainerError):  # Its backend is not installed here, so its files cannot be asked for.
            return backend_of(self.job.folder).is_remote
        return False

    def charts(self) -> list[json_types.Chart]:
        with self._lock:
            self._catch_up()
            return self._metrics.facts()

    def _catch_up(self) -> list[str]:
        """Read what is new. Returns hints about what cannot be charted."""
        for record in self._journal.read():
            self._take(record)
        return self._take_scalars()

    def log(
        self, instance: str = "all", search: str = "", until: int | None = None, size: int = LINES
    ) -> json_types.LogPage:
        key = (self.job.ranks(instance), search, math.inf if until is None else until, size)
        with self._log_lock:
            journal, window = self._window(*key)
            for record in journal.read():
                window.add(record)
            return window.page()

    def _take(self, record: Message) -> None:
        kind = record["kind"]
        if kind == "metrics":
            line = f"rank {record['rank']}" if self._has_ranks else ""
            if record.get("is_automatic"):
                self._automatic.update(record["values"])
            for name, value in record["values"].items():
                self._metrics.add(name, line, record["step"], value)
        elif kind == "usage":
            self._usage[record["node"]] = {
                "cpu": record.get("cpu"),
                "memory": record.get("memory"),
                "gpus": record["gpus"],
            }
            self._take_usage(record)
        elif kind in ("event", "note"):
            self._events.append({"time": record["time"], "kind": record.get("status", "Note"), "text": record["text"]})

    def _take_usage(self, record: Message) -> None:
        spec = self.job.folder.spec
        node = spec.instance_name(record["node"]) if spec.size > 1 else ""
        seconds = round(record["time"] - self.job.folder.record.created)
        self._loads.add("CPU (cores)", node, seconds, record.get("cpu"))
        self._loads.add("Memory (GiB)", node, seconds, _gibibytes(record.get("memory")))
        for index, gpu in enumerate(record["gpus"]):
            line = f"{node} GPU {index}".strip()
            self._loads.add("GPU load (%)", line, seconds, gpu["load"])
            self._loads.add("GPU memory (GiB)", line, seconds, _gibibytes(gpu["memory"]))

    def _take_scalars(self) -> list[str]:
        try:
            with suppress(OSError):  # The next look goes on from there.
                for run, tag, step, value in self._scalars.read():
                    if tag not in self._automatic:
                        self._metrics.add(tag, run or "TensorBoard", step, value)
        except ImportError:
            return [f"Its event files cannot be charted. {tensorboards.INSTALL}."]
        return []


def _question_of(state: State) -> json_types.Question | None:
    if not (asked := state.question) or state.status.is_final:
        return None
    return {"ticket": asked["ticket"], "text": asked["text"], "is_password": asked["is_password"]}


def _gibibytes(size: int | None) -> float | None:
    return None if size is None else round(size / (1 << 30), 3)
