"""A tunnel to a debugpy, with its launch configuration."""

import base64
import io
import shlex
import socket
import zipfile
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ...errors import TrainerError
from ...runtime.protocol.network import LOOPBACK
from ..ports.tunnels import Tunnel
from . import launch_json


@dataclass(eq=False, repr=False, kw_only=True)
class DebugSession(Tunnel):
    """A tunnel to a debugpy. Any client of the Debug Adapter Protocol can attach to its port, one at a time."""

    usual_port = 5678
    mappings: list[tuple[Path, str]]
    """Each pair is a path here and the same path in the debuggee."""
    source_path: Path | None = None
    workspace: Path
    command: list[str]
    """The command that opens the same debugger from another machine, if there is one."""

    @property
    def elsewhere(self) -> str:
        """The command line that lets an editor on another machine attach."""
        if self.command:
            return shlex.join(self.command)
        return f"ssh -N -L {self.port}:{LOOPBACK}:{self.port} {shlex.quote(socket.gethostname())}"

    @property
    def url(self) -> str:
        return f"tcp://{LOOPBACK}:{self.port}"

    @property
    def launch_config(self) -> dict[str, Any]:
        """The configuration for VS Code. Without its path mappings, a breakpoint would look set and never be hit."""
        return {
            "name": launch_json.ENTRY,
            "type": "debugpy",
            "request": "attach",
            "connect": {"host": LOOPBACK, "port": self.port},
            "pathMappings": [{"localRoot": str(here), "remoteRoot": there} for here, there in self.mappings],
            "justMyCode": True,
        }

    def add_to_vscode(self, folder: str | Path | None = None) -> Path:
        """Put the configuration in a folder's `.vscode/launch.json`, by default the notebook's workspace's."""
        return launch_json.add(Path(folder) if folder else launch_json.workspace(self.workspace), self.launch_config)

    def facts(self) -> dict[str, Any]:
        source = self.source_path and str(self.source_path)
        return {
            "where": repr(self),
            "port": self.port,
            "launch_config": self.launch_config,
            "source_path": source,
            "elsewhere": self.elsewhere,
        }

    def _repr_html_(self) -> None:
        """Show no link, as a browser cannot use a debugger's port."""


def debugpy_for(is_remote: bool) -> dict[str, str]:
    """Give a rank this Python's debugpy: as a path for a local job, and as an archive for a remote one."""
    spec = find_spec("debugpy")
    if not spec or not spec.origin:
        raise TrainerError("debugpy is not installed here. Run `pip install debugpy`.")
    folder = Path(spec.origin).parent
    return {"archive": _archive(folder)} if is_remote else {"path": str(folder)}


@cache
def _archive(folder: Path) -> str:
    """Pack debugpy without its compiled accelerators, so that it runs on any platform and release of Python."""
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
        for path in folder.rglob("*.py"):
            if "winappdbg" not in path.parts:
                archive.write(path, path.relative_to(folder))
    return base64.b64encode(data.getvalue()).decode()
