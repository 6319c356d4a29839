"""Brings a debugger to the job of a waiting cell: JupyterLab's own if it is on, and else pdb and an editor's."""

import json
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from html import escape
from typing import Any

from ... import console
from ...client.debugging import shared_session
from ...client.job import Job
from ...errors import TrainerError
from ...options.spec import JobSpec
from ...runtime.folder.state import State
from ...runtime.status import Status
from .bridge import Bridge

_cell_paths: dict[str, str] = {}


def instructions(facts: dict[str, Any], target: str) -> str:
    """Say how to attach VS Code or another client. `target` names the job or the pod on a command line."""
    source = f" Set the cell's breakpoints in {facts['source_path']}." if facts["source_path"] else ""
    return (
        f"{facts['where']}. Attach with this launch configuration; `jupyter trainer debug {target} --vscode` "
        f"adds it to .vscode/launch.json.{source}\n{json.dumps(facts['launch_config'], indent=2)}\n"
        f"If your editor is on another machine, run this there first: {facts['elsewhere']}"
    )


def with_gutter_breakpoints(spec: JobSpec, shell: Any) -> JobSpec:
    """Add `--debug` if JupyterLab's debugger has breakpoints, since the plain cell would stop at them."""
    bridge = Bridge.of(shell)
    is_wanted = bridge and bridge.has_breakpoints and not (spec.background or spec.sweep)
    return replace(spec, debug=True) if is_wanted else spec


def remember_cell(job: Job, shell: Any) -> None:
    """Keep the file name that the kernel and JupyterLab have agreed on for the cell that has called us."""
    frame: Any = sys._getframe()
    while frame and frame.f_globals is not shell.user_global_ns:
        frame = frame.f_back
    if frame:
        _cell_paths[job.folder.record.id] = frame.f_code.co_filename


class Offer:
    """Offers a debugger for one job, from a thread. Call `look` with each new state, and `close` at the end."""

    def __init__(self, job: Job) -> None:
        self._job, self._cell_path = job, _cell_paths.get(job.folder.record.id)
        self._bridge = Bridge.of(console.shell()) if job.folder.record.work != "command" else None
        self._text = console.LiveText("debug")
        self._worker: threading.Thread | None = None
        self._offered_rank: int | None = None
        self._bridged_rank: int | None = None
        self._has_failed, self._can_ask = False, console.can_ask()

    def look(self, state: State) -> None:
        if state.status is not Status.RUNNING or state.is_fetching or (self._worker and self._worker.is_alive()):
            return
        bridge, held = self._bridge, state.held["rank"] if state.held else None
        if bridge and bridge.is_on and not self._has_failed:
            if bridge.is_attached:
                is_wanted = held not in (None, self._bridged_rank) and not bridge.is_paused
            else:
                is_wanted = held is not None or bridge.has_breakpoints
            if is_wanted:
                rank = self._job.folder.spec.debug_rank if held is None else held
                self._worker = console.start_thread(self._attach, rank)
        elif held not in (None, self._offered_rank):
            self._offered_rank = held
            self._worker = console.start_thread(self._describe, held)

    def close(self) -> None:
        if self._worker:
            self._worker.join(5)
        if self._bridge:
            self._bridge.detach()
        self._text.show("")

    def _attach(self, rank: int) -> None:
        assert self._bridge
        why = (self._job.state().held or {}).get("why")
        try:
            self._bridge.attach(self._job.debug(rank), self._cell_path)
        except (TrainerError, OSError) as error:
            self._has_failed = True
            self._warn(error)
        else:
            self._bridged_rank, self._offered_rank = rank, None
            self._text.show("")
            if why == "start" and not self._bridge.has_breakpoints:
                console.note("JupyterLab's debugger is attached. It has no breakpoint, so the job runs on.")

    def _describe(self, rank: int) -> None:
        try:
            facts = shared_session.facts_of(self._job, rank)
        except (TrainerError, OSError) as error:
            self._warn(error)
        else:
            text = self._about_lab() + instructions(facts, self._job.name)
            summary = f"To attach VS Code or another debugger, use port {facts['port']}"
            body = f'<pre style="white-space: pre-wrap">{escape(text)}</pre>'
            self._text.show(text, f"<details><summary>{summary}</summary>{body}</details>", lasting=True)
        # Only now, as debugpy would take the thread's tracing from pdb when it starts.
        if self._can_ask:
            with suppress(OSError, TrainerError):  # The job has ended.
                self._job.offer_pdb(rank)

    def _about_lab(self) -> str:
        if not console.in_kernel() or self._has_failed:
            return ""
        if not self._bridge:
            return "JupyterLab's debugger cannot drive jobs from this kernel, whose internals are not as expected.\n"
        return "To use JupyterLab's debugger, switch it on before you run the cell.\n"

    def _warn(self, error: Exception) -> None:
        state = self._job.state()
        if not state.status.is_final and not state.is_fetching:
            console.warn(str(error))
