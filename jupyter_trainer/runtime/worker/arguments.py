"""The argument that a worker is started with."""

import os
import socket
from dataclasses import dataclass
from pathlib import Path

from ..folder.layout import write_atomically
from ..protocol import network

NODE = "@NODE@"
"""Stands in `folder` for the node's number, where instances share one command and one disk."""


@dataclass
class WorkerArgs:
    """What a backend tells one worker, as JSON in its only argument."""

    folder: str
    node: int
    lead_host: str
    lead_port: int
    """With 0, the lead takes any free port and writes it to `port_file`."""
    environments: str
    boot: str | None = None
    """For a remote worker, the folder of the files that came with its instance."""
    storage: str | None = None
    """A folder that outlives the instance, which the lead uses in place of `folder`."""
    revisit: bool = False
    """Whether the worker is only to hand over what is in `storage`."""
    is_restarted: bool = False
    """Whether the backend starts a worker again if it exits with an error."""
    listener: int | None = None
    """For the lead, the descriptor of a socket that already listens."""
    lead_listens: bool = False
    """Whether the lead listened before this worker started, so that a refusal means it has ended."""
    lock: int | None = None
    """The descriptor of a lock that tells others that the worker lives."""
    cache: str | None = None
    """The folder of the data store. It must be on the file system of the worker's folder."""
    node_variable: str | None = None
    """An environment variable whose number is added to `node`, where all instances have one command."""
    port_file: str | None = None
    home: str | None = None
    """A folder that has all of ours on the host, so that nothing in it is taken for a file that the job has written."""
    is_batch: bool = False
    """Whether it is a task of a batch job. The notebook then calls from another machine, all nodes have one disk, and
    for another attempt the worker leaves, as the whole job is queued again."""
    lasting_environments: str | None = None
    """The start of a path on a volume that outlives the instance. If it can, that takes the place of `environments`."""
    left: str | None = None
    """The folder of the files that `--leave` keeps."""

    def settle(self) -> None:
        """Fix what depends on the environment and the working folder, before either changes."""
        if self.node_variable:
            self.node += int(os.environ.get(self.node_variable, 0))
            self.node_variable = None
        self.folder = self.folder.replace(NODE, str(self.node))
        for name in ("folder", "environments", "boot", "cache", "port_file"):
            if path := getattr(self, name):
                setattr(self, name, os.path.abspath(path))

    def listen(self, *, is_shared: bool) -> socket.socket:
        """Open the lead's port, and publish it. `is_shared` if others than the notebook are to call."""
        if self.listener is not None:
            listener = socket.socket(fileno=self.listener)
            listener.set_inheritable(False)
            return listener
        listener = network.listen(self.lead_port, is_shared=self.is_batch or (is_shared and self.has_other_machines))
        if self.port_file:
            write_atomically(Path(self.port_file), b"%d" % listener.getsockname()[1])
        return listener

    def port_of_lead(self) -> int:
        """Raises `OSError` if it has not been published yet."""
        return self.lead_port or int(Path(self.port_file or "").read_text())

    @property
    def has_other_machines(self) -> bool:
        return self.lead_host != network.LOOPBACK

    @property
    def descriptors(self) -> list[int]:
        return [each for each in (self.listener, self.lock) if each is not None]
