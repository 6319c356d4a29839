"""Has a rank of a job start debugpy, and opens a tunnel to it."""

import time
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath

from ...errors import OptionError, TrainerError
from ...runtime.folder.state import State
from ...runtime.protocol.wire import Message
from ...runtime.status import Status
from ..lead_calls import LeadCalls
from ..ports.tunnels import reuse_or_open
from .session import DebugSession, debugpy_for

_START_WAIT_S, _ASK_AGAIN_S = 90, 20


def open_session(lead: LeadCalls, rank: int | None, local_port: int) -> DebugSession:
    """Return this process's debug session for that rank, or open one. This waits for a job that has not started."""
    folder, spec = lead.folder, lead.folder.spec
    if folder.record.work == "command":
        raise TrainerError(
            f"Job {folder.name} is a shell command, which has no Python of ours to debug. "
            "Call debugpy.listen(5678) in its code, and use `forward` on that port."
        )
    if rank is not None and rank not in range(ranks := spec.world_size):
        raise OptionError(f"Job {folder.name} has no rank {rank}. Give one from 0 to {ranks - 1}.")
    while (state := _running(lead)).status is Status.CREATED:
        time.sleep(0.05)
    rank = rank if rank is not None else state.held["rank"] if state.held else spec.debug_rank
    facts = _listening(lead, rank)
    return reuse_or_open(
        ("debug", folder.record.id, rank), local_port, partial(_session, lead, rank, facts, local_port)
    )


def _running(lead: LeadCalls) -> State:
    state = lead.state()
    if state.status.is_final or state.is_fetching:
        raise TrainerError(f"Job {lead.folder.name} has ended. Run it again with --debug or --debug-on-error.")
    return state


def _listening(lead: LeadCalls, rank: int) -> Message:
    began, asked_at = time.monotonic(), -float(_ASK_AGAIN_S)
    while not (facts := _running(lead).debuggers.get(str(rank))):
        waited_s = time.monotonic() - began
        if waited_s > _START_WAIT_S:
            raise TrainerError(
                f"Rank {rank} of job {lead.folder.name} has not started its debugger. It may have ended, be stuck "
                "in compiled code, or be out of reach. Try again."
            )
        if waited_s - asked_at >= _ASK_AGAIN_S:
            with suppress(OSError):  # It is asked again.
                lead.order(rank, {"kind": "debug", **debugpy_for(lead.backend.is_remote)})
                asked_at = waited_s
        time.sleep(0.05)
    if "problem" in facts:
        raise TrainerError(
            f"The debugger cannot start in job {lead.folder.name}: {facts['problem']}. "
            "If the cell calls debugpy.listen itself, use `forward` on that port."
        )
    return facts


def _root_mapping(lead: LeadCalls, work: Path, in_job: str) -> list[tuple[Path, str]]:
    """Map the project's folder too, if a remote job's is above its working folder."""
    root = Path(lead.folder.spec.root or work)
    if not lead.backend.is_remote or root not in work.parents:
        return []
    return [(root, str(PurePosixPath(in_job).parents[work.parents.index(root)]))]


def _session(lead: LeadCalls, rank: int, facts: Message, local_port: int) -> DebugSession:
    folder, record = lead.folder, lead.folder.record
    if not folder.cell.exists():  # The job is another machine's.
        folder.cell.write_text(lead.cell(), encoding="utf-8", newline="\n")
    notebooks = Path.cwd() if record.is_adopted else Path(record.folder)
    work = notebooks if lead.backend.is_remote else Path(facts["work"])
    where = lead.backend.flags_elsewhere(folder)
    chosen = ["--rank", str(rank)] if folder.spec.world_size > 1 else []
    return DebugSession(
        f"The debugger of job {folder.name}, rank {rank}," if chosen else f"The debugger of job {folder.name}",
        lambda connection: lead.carry(rank // folder.spec.processes_per_node, facts["port"], connection),
        local_port,
        lead.is_over,
        mappings=[(folder.cell, facts["cell"]), (work, facts["work"]), *_root_mapping(lead, work, facts["work"])],
        source_path=folder.cell,
        workspace=notebooks,
        command=["jupyter", "trainer", "debug", folder.name, *chosen, *where] if where else [],
    )
