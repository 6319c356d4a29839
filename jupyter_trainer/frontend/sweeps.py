"""Shows a sweep as a comparison of its trials, and waits for it."""

import time
from contextlib import suppress
from typing import Any

from .. import console, interrupts
from ..client.comparison import Run, compare
from ..errors import TrainerError
from ..runtime.status import Status
from ..sweeps.sweep import Sweep, mode_for
from .comparisons import Board, text_of

_FIRST_REFRESH_S, _REFRESH_S = 0.1, 1
_REST = 10
"""How many times as long as a refresh has taken the next one waits, so that the trials have the machine."""


def show(sweep: Sweep) -> None:
    """Show the sweep's table, and keep it live from a thread."""
    Board(sweep.name, sweep.jobs, "sweep").show()


def follow(sweep: Sweep) -> None:
    """Show the sweep to its end. An interrupt stops all trials, and only a sweep with no complete trial fails."""
    board = Board(sweep.name, sweep.jobs, "sweep")
    try:
        interrupts.allowed(lambda: _show_to_end(sweep, board))
    except KeyboardInterrupt:
        if not console.is_shutting_down():
            interrupts.allowed(sweep.stop)
            board.refresh()
        raise
    states = {job.name: job.state() for job in sweep.jobs if job.folder.exists}
    failed = [(name, state.reason.rstrip(".")) for name, state in states.items() if state.status is Status.FAILED]
    for name, reason in failed[:3]:
        console.warn(f"Trial {name} failed: {reason}. {console.command(f'logs {name}')} has its output.")
    if not any(state.status is Status.COMPLETE for state in states.values()):
        raise TrainerError(f"No trial of sweep {sweep.name} is complete. Run the cell without --sweep to see why.")


def _show_to_end(sweep: Sweep, board: Board) -> None:
    """Refresh the table now and then, and at once when the last trial has ended."""
    pause_s = _FIRST_REFRESH_S
    while True:
        with suppress(TimeoutError):  # It is time to refresh.
            sweep.wait(pause_s)
        began = time.monotonic()
        if board.refresh():
            return
        pause_s = max(_REFRESH_S, _REST * (time.monotonic() - began))


def how_to_pull(sweep: Sweep, bound_as: str | None) -> str:
    """Write the hint on how to pull a trial, with an example that works for this sweep."""
    complete = [row for row in sweep.table() if row["status"] is Status.COMPLETE]
    if not bound_as:
        name = complete[0]["name"] if complete else "NAME"
        return f"No variable has changed. `%train pull {name}` brings those of one trial."
    scores = [name for row in complete for name, value in row.items() if isinstance(value, float) and mode_for(name)]
    name = next(iter(scores), "NAME")
    call = f'{bound_as}.best("{name}", mode="{mode_for(name) or "min"}").pull()'
    return f'No variable has changed. `{call}` brings those of the best trial; `mode` is "min" or "max".'


def details(sweep: Sweep) -> dict[str, Any]:
    """Give what `get` shows of a sweep. It is Complete only if all of its trials are."""
    trials = compare([Run(job) for job in sweep.jobs])
    statuses = {trial["status"] for trial in trials}
    is_under_way = Status.CREATED in statuses and len(statuses) > 1
    order = (Status.RUNNING, Status.CREATED, Status.FAILED, Status.STOPPED, Status.COMPLETE)
    status = Status.RUNNING if is_under_way else next((each for each in order if each in statuses), Status.STOPPED)
    about = {"name": sweep.name, "work": "sweep", "status": status, "backend": sweep.jobs[-1].backend}
    return about | {"counts": sweep.counts(), "trials": trials}


def details_text(facts: dict[str, Any]) -> str:
    return f"Sweep {facts['name']} on {facts['backend']}: {facts['counts']}.\n\n{text_of(facts['trials'])}"
