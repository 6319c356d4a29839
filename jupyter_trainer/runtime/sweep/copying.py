"""Copies a remote trial's folder from its dealer to a lane, and back. Only what the other side lacks crosses."""

from ..folder.cache import Cache
from ..folder.layout import Layout, write_atomically
from ..protocol import checkpoints, event_files, sync, transfer
from ..protocol.wire import Channel


def send(channel: Channel, trial: Layout) -> None:
    transfer.send(channel, trial.path)
    event_files.send(channel, trial.logdir)
    sync.send(channel, trial.path, {path.name: [path.stat().st_size] for path in [trial.journal] if path.exists()})
    state = trial.status.read_bytes() if trial.status.exists() else b""
    channel.send({"has_checkpoints": trial.checkpoints.exists()}, state)
    if trial.checkpoints.exists():
        checkpoints.send(channel, trial.checkpoints)


def receive(channel: Channel, trial: Layout, cache: Cache) -> None:
    """Take a copy. Its state is written last, so a copy that is cut off never looks as if it had ended."""
    trial.path.mkdir(parents=True, exist_ok=True)
    transfer.receive(channel, trial.path, cache)
    event_files.receive(channel, trial.logdir, sync.unreported)
    files = channel.receive()[0]["files"]
    list(sync.receive(channel, files, {trial.journal.name: trial.journal} if files else {}))
    about, state = channel.receive()
    if about["has_checkpoints"]:
        checkpoints.receive(channel, trial.checkpoints)
    if state:
        write_atomically(trial.status, state)
    trial.delivered.touch()
