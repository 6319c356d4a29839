"""Jobs as JSON and as text."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

import humanize

from ..client.job import Job
from ..jobs import summaries
from ..jobs.json_types import Summary
from ..runtime.folder.state import State
from ..sweeps import membership

_LISTED_METRICS = 3


def table(headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    from tabulate import tabulate

    return tabulate(list(rows), headers, tablefmt="plain", disable_numparse=True, missingval="-")


def files_text(rows: Iterable[dict[str, Any]]) -> str:
    cells = ((row["path"], humanize.naturalsize(row["bytes"]), "yes" if row["is_here"] else "no") for row in rows)
    return table(("PATH", "SIZE", "HERE"), cells)


def span(seconds: float) -> str:
    """Spell a duration as options take it."""
    if seconds < 60:
        return f"{seconds:.1f}s" if seconds < 10 else f"{seconds:.0f}s"
    minutes, hours, days = int(seconds // 60), int(seconds // 3600), int(seconds // 86400)
    return (
        f"{days}d{hours % 24}h" if days else f"{hours}h{minutes % 60}m" if hours else f"{minutes}m{seconds % 60:.0f}s"
    )


def brief(value: Any) -> str:
    """Shorten a value for a table's cell."""
    text = f"{value:.5g}" if isinstance(value, float) else str(value)
    return text if len(text) <= 40 else f"{text[:39]}…"


def _metrics_text(metrics: dict[str, Any], most: int | None = None) -> str:
    return ", ".join(f"{name} {brief(value)}" for name, value in list(metrics.items())[:most])


def _duration_s(job: Job, state: State) -> float:
    """Return the time since the job was sent; or since a trial has started, as the others decide how long it waits."""
    began = state.started if _sweep_of(job) else job.folder.record.created
    return max(0.0, (state.ended or time.time()) - began) if began else 0.0


def _sweep_of(job: Job) -> str:
    member = membership.of(job.folder)
    return member.name if member else ""


def elapsed(job: Job, state: State) -> str:
    return span(_duration_s(job, state))


def summary(job: Job, state: State | None = None) -> Summary:
    state, spec, record = state or job.state(), job.folder.spec, job.folder.record
    return {
        "name": job.name,
        "id": record.id,
        "status": state.status,
        "backend": job.backend,
        "reason": state.reason,
        "progress": state.progress,
        "is_held": bool(state.held),
        "attempt": state.attempt,
        "work": record.work,
        "notebook": record.notebook,
        "sweep": _sweep_of(job),
        "nodes": spec.size,
        "nproc": spec.processes_per_node,
        "gpus": spec.total_gpus,
        "created": job.creation_timestamp.isoformat(timespec="seconds"),
        "created_s": record.created,
        "duration_s": round(_duration_s(job, state), 3),
    }


def with_metrics(job: Job) -> dict[str, Any]:
    return {**summary(job), "metrics": summaries.for_json(summaries.last_metrics(job.folder))}


def details(job: Job) -> dict[str, Any]:
    return with_metrics(job) | {
        "bytes_sent": job.folder.record.bytes_sent,
        "phase": job.phase.value,
        "folder": str(job.folder.path),
        "diagnostics": str(job.folder.diagnostics) if job.folder.diagnostics.exists() else None,
        "instances": [asdict(instance) for instance in job.instances],
        "events": [
            {"time": event.event_time.isoformat(timespec="seconds"), "reason": event.reason, "message": event.message}
            for event in job.events()
        ],
    }


def list_text(jobs: list[Job]) -> str:
    def row(job: Job) -> list[Any]:
        facts, age = with_metrics(job), span(time.time() - job.folder.record.created)
        head = [facts[key] for key in ("name", "status", "backend", "nodes", "gpus")]
        return [*head, age, span(facts["duration_s"]), _metrics_text(facts["metrics"], _LISTED_METRICS)]

    return table(["NAME", "STATUS", "BACKEND", "NODES", "GPUS", "AGE", "DURATION", "METRICS"], map(row, jobs))


def details_text(facts: dict[str, Any]) -> str:
    shown = ("name", "status", "phase", "reason", "backend", "created", "folder", "diagnostics")
    lines = {key.capitalize(): facts[key] for key in shown}
    lines |= {"Duration": span(facts["duration_s"]), "Sent": humanize.naturalsize(facts["bytes_sent"])}
    lines |= {"Metrics": _metrics_text(facts["metrics"])}
    return "\n\n".join(
        [
            table([], [(f"{key}:", value) for key, value in lines.items() if value]),
            table(["INSTANCE", "ROLE", "STATUS", "NODE"], [list(each.values()) for each in facts["instances"]]),
            table(["TIME", "EVENT", "MESSAGE"], [list(each.values()) for each in facts["events"]]),
        ]
    )
