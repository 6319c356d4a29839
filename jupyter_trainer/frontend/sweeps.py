"""Shows a sweep as a comparison of its trials, and waits for it."""

from .. import console, interrupts
from ..errors import TrainerError
from ..runtime.status import Status
from ..sweeps.sweep import Sweep, mode_for
from .comparisons import Board


def show(sweep: Sweep) -> None:
    """Show the sweep's table, and keep it live from a thread."""
    Board(sweep.name, sweep.jobs, "sweep").show()


def follow(sweep: Sweep) -> None:
    """Show the sweep to its end. An interrupt stops all trials, and only a sweep with no complete trial fails."""
    board = Board(sweep.name, sweep.jobs, "sweep")
    try:
        interrupts.allowed(board.keep_live)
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
