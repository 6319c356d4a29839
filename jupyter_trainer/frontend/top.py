"""`top`: GPUs by node and by job."""

from collections.abc import Sequence
from contextlib import suppress
from html import escape
from time import time
from typing import Any

from humanize import naturalsize

from .. import console
from ..client import gpu_counts
from ..client.job import Job
from ..errors import TrainerError
from ..options.spec import JobSpec
from .tables import span, table

_UNKNOWN = "unknown"


def show_nodes(spec: JobSpec, facts: dict[str, Any]) -> None:
    """Show the nodes as a widget, which asks for new counts for as long as it is in view."""
    if not console.has_front_end():
        return console.answer(nodes_text(facts))
    from .widgets import Widget

    widget, text = Widget("gpus", facts, {"count": lambda: gpu_counts.shared(spec)}), nodes_text(facts)
    widget.show()
    html = f'<pre class="{widget.stand_in}">{escape(text)}</pre>'
    return console.display({"text/plain": text, "text/html": html}, "answer")


def _count(number: int | None) -> str:
    return _UNKNOWN if number is None else str(number)


def nodes_text(facts: dict[str, Any]) -> str:
    nodes = facts["nodes"]
    rows = [
        [
            *(node[key] or None for key in ("name", "address", "role", "status")),
            _model(node),
            *(_count(node[f"gpus_{key}"]) for key in ("total", "allocated", "free")),
        ]
        for node in nodes
    ]
    devices = [_device_row(device) for node in nodes for device in node["devices"]]
    parts = [
        rows and table(["NAME", "ADDRESS", "ROLE", "STATUS", "GPU MODEL", "TOTAL", "ALLOCATED", "FREE"], rows),
        devices and table(["GPU", "MODEL", "MEMORY", "LOAD", "USED BY"], devices),
        "\n".join([f"{facts['place']}: {_total(facts)}", *facts["notes"], *_namespace(facts)]),
    ]
    return "\n\n".join(part for part in parts if part)


def _model(node: dict[str, Any]) -> str | None:
    """Name a node's GPUs, with the names to ask for them by unless `--gpus` alone does."""
    pools = [pool for pool in node["pools"] if pool["total"]]
    if [pool["resource"] for pool in pools] in ([], ["nvidia.com/gpu"]):
        return node["gpu_model"] or None
    kinds = ", ".join(f"{pool['resource']}: {_count(pool['free'])} of {pool['total']} free" for pool in pools)
    return f"{node['gpu_model']} ({kinds})".strip()


def _device_row(device: dict[str, Any]) -> list[Any]:
    used, total, load = device["memory_used"], device["memory_total"], device["load"]
    memory = _UNKNOWN if used is None else f"{naturalsize(used, binary=True)} of {naturalsize(total, binary=True)}"
    users = ", ".join(device["users"]) or None
    return [device["index"], device["model"], memory, _UNKNOWN if load is None else f"{load}%", users]


def _total(facts: dict[str, Any]) -> str:
    total, allocated = facts["gpus_total"], facts["gpus_allocated"]
    if not total:
        return f"GPUs {_UNKNOWN}" if total is None else "no GPU"
    if allocated is None:
        return f"{total} GPUs, free {_UNKNOWN}"
    return f"{allocated}/{total} GPUs allocated ({allocated / total:.1%}), {facts['gpus_free']} free"


def _namespace(facts: dict[str, Any]) -> list[str]:
    lines = [
        f"Quota for {quota['resource']}: {quota['allocated']} of {quota['total']} used, {quota['free']} left."
        for quota in facts["quotas"]
    ]
    return lines + ([] if facts["own_use"] is None else [f"GPUs held in this namespace: {facts['own_use']}."])


def jobs_facts(jobs: Sequence[Job], warm: list[dict[str, Any]]) -> dict[str, Any]:
    """Describe the jobs that have not ended, and the idle `warm` instances."""
    rows = [_job_row(job) for job in jobs if not job.status.is_final]
    held = [row["gpus_allocated"] for row in rows]
    requested = sum(row["gpus_requested"] for row in rows)
    allocated = None if None in held else sum(held)
    return {"jobs": rows, "gpus_requested": requested, "gpus_allocated": allocated, "warm": warm}


def _job_row(job: Job) -> dict[str, Any]:
    allocated, hosts = None, [each.node for each in job.instances]
    with suppress(TrainerError, OSError):  # They are shown as unknown.
        observation = job.inspect()
        allocated, hosts = observation.gpus, [*observation.hosts.values()] or hosts
    return {
        "name": job.name,
        "status": job.status,
        "backend": job.backend,
        "age_s": round(time() - job.folder.record.created),
        "gpus_requested": job.folder.spec.total_gpus,
        "gpus_allocated": allocated,
        "nodes": sorted(set(filter(None, hosts))),
    }


def jobs_text(facts: dict[str, Any]) -> str:
    if not facts["warm"]:
        return _running_text(facts)
    keys = ("name", "backend", "nodes", "gpus", "has")
    rows = [[*(each[key] for key in keys), span(each["ends_in_s"])] for each in facts["warm"]]
    listing = table(["WARM", "BACKEND", "NODES", "GPUS", "HAS", "ENDS IN"], rows)
    return f"{_running_text(facts)}\n\n{listing}\n\n{console.command('clean')} ends the warm instances now."


def _running_text(facts: dict[str, Any]) -> str:
    if not facts["jobs"]:
        return "No job is running."
    rows = [
        [
            *(job[key] for key in ("name", "status", "backend")),
            span(job["age_s"]),
            job["gpus_requested"],
            _count(job["gpus_allocated"]),
            ", ".join(job["nodes"]) or None,
        ]
        for job in facts["jobs"]
    ]
    listing = table(["NAME", "STATUS", "BACKEND", "AGE", "REQUESTED", "ALLOCATED", "NODES"], rows)
    return f"{listing}\n\nGPUs allocated/requested: {_count(facts['gpus_allocated'])}/{facts['gpus_requested']}"
