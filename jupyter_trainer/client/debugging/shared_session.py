"""Lets the kernel and Jupyter's server, which are two processes, share one tunnel to a rank's debugger."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock

from ...runtime.folder.layout import write_atomically
from ..job import Job
from . import launch_json


def facts_of(job: Job, rank: int | None = None) -> dict[str, Any]:
    """Describe the debug session that any process has open for that rank. If there is none, open one."""
    state = job.state()
    if rank is None:
        rank = state.held["rank"] if state.held else job.folder.spec.debug_rank
    path = job.folder.path / f"debugger-{rank}.json"
    with FileLock(path.with_suffix(".lock")):
        with suppress(FileNotFoundError, psutil.Error):  # Nobody has one.
            offer = json.loads(path.read_bytes())
            owner = psutil.Process(offer["pid"])
            is_alive = owner.create_time() == offer["started"] and owner.status() != psutil.STATUS_ZOMBIE
            if is_alive and owner != psutil.Process() and str(rank) in state.debuggers and not state.status.is_final:
                return dict(offer["facts"])
        facts, me = job.debug(rank).facts(), psutil.Process()
        write_atomically(path, json.dumps({"pid": me.pid, "started": me.create_time(), "facts": facts}).encode())
        return facts


def add_to_vscode(job: Job) -> Path:
    record = job.folder.record
    workspace = launch_json.workspace(Path.cwd() if record.is_adopted else Path(record.folder))
    return launch_json.add(workspace, facts_of(job)["launch_config"])
