"""One connection to a host for all of a process's jobs: the user's own `ssh`, with our helper at its other end.

All goes through that one command's standard streams. Sites forbid forwarding, allow few commands on a connection, and
print in start-up files, which breaks scp. On a login node the helper is the kernel's child, and all else is the same.
"""

import os
import shlex
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import IO, Any

from ...errors import PermanentError, TrainerError
from ...runtime.hosts.pipes import READY, Pipes
from ...runtime.processes import unseen_by_debugger
from ...runtime.protocol.connection import ChannelStream, Connection, SharedChannel
from ...runtime.protocol.wire import Channel, Message, Stream
from .. import bundle
from ..base import SILENCE_S
from . import ssh_errors

_HEARD = b"<jupyter-trainer: listening>\n"
_LOGIN_S, _IDLE_S = 60, 600
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1, 60
"""The pauses between logins in the background. A site may lock out a user whose logins keep failing."""
_OPTIONS = ("BatchMode=yes", "ConnectTimeout=15", "ControlMaster=no", "ClearAllForwardings=yes", "RemoteCommand=none")
_IS_NEW_ENOUGH = "import sys; sys.exit(sys.version_info < (3, 10))"
# Nothing is written to the host's disk, so `doctor` leaves no trace and `clean` can remove all that is there.
_LOADER = f"""
import importlib.util, io, sys, zipfile
if sys.version_info < (3, 10):
    sys.exit("%s is Python %d.%d" % (sys.executable, *sys.version_info[:2]))
sys.stdout.buffer.write({_HEARD!r}); sys.stdout.flush()
runtime = sys.stdin.buffer.read(int(sys.stdin.buffer.readline()))
archive = zipfile.ZipFile(io.BytesIO(runtime))
class Loader:
    def find_spec(self, name, path=None, target=None):
        for file in (name.replace(".", "/") + ending for ending in ("/__init__.py", ".py")):
            if file in archive.NameToInfo:
                return importlib.util.spec_from_loader(name, self, origin=file, is_package="__init__" in file)
    def create_module(self, spec): pass
    def exec_module(self, module):
        module.__file__ = "/" + module.__spec__.origin
        exec(compile(archive.read(module.__spec__.origin), module.__file__, "exec"), vars(module))
sys.meta_path.insert(0, Loader())
importlib.import_module("jupyter_trainer.runtime.hosts.helper").main(runtime, sys.argv[1])
"""


@dataclass(frozen=True)
class Host:
    name: str | None
    """The host's name as the user's `ssh` knows it, or None for this machine."""
    config: str | None = None
    folder: str = "~"
    """The folder there in which ours is."""

    @property
    def title(self) -> str:
        return self.name or "this machine"

    def ssh(self, *options: str) -> list[str]:
        return ["ssh", *(["-F", self.config] if self.config else []), *options, "--", self.name or ""]

    def start_shell(self, complaints: IO[bytes]) -> subprocess.Popen[bytes]:
        """The user's login shell may be any, so it gets one word, and `sh` reads the rest from its input."""
        through = self.ssh("-T", *(f"-o{option}" for option in _OPTIONS)) if self.name else []
        return _start([*through, "sh"], complaints)


class Link:
    """A connection to our helper on one host. The helper is run by the first of the commands `pythons` that works."""

    def __init__(self, host: Host, pythons: list[str]) -> None:
        self.host = host
        with tempfile.TemporaryFile() as complaints:
            self._process = host.start_shell(complaints)
            watchdog = threading.Timer(_LOGIN_S, self._process.kill)
            watchdog.start()
            printed: list[bytes] = []
            try:
                self._load_helper(pythons, printed)
            except BaseException as error:
                self._process.kill()
                self._close_pipes()
                complaints.seek(0)
                if isinstance(error, OSError):
                    said, shown = (data.decode(errors="replace") for data in (complaints.read(), b"".join(printed)))
                    raise ssh_errors.explain(host, said, shown) from None
                raise
            finally:
                watchdog.cancel()
        assert self._process.stdin
        assert self._process.stdout
        self._pipes = Pipes(self._process.stdout, self._process.stdin)
        self.connection = Connection(self._pipes)
        self.connection.idle_s = _IDLE_S
        threading.Thread(target=self._close_when_over, name=f"host {host.title}", daemon=True).start()

    def _load_helper(self, pythons: list[str], printed: list[bytes]) -> None:
        source, sink = self._process.stdout, self._process.stdin
        assert source
        assert sink
        check = shlex.join(["-I", "-S", "-c", _IS_NEW_ENOUGH])
        load = shlex.join(["-I", "-S", "-c", _LOADER, self.host.folder])
        tries = [f"{python} {check} </dev/null >/dev/null 2>&1 && exec {python} {load}" for python in pythons[:-1]]
        with suppress(OSError):  # It has ended already, and what it has printed may say why.
            sink.write(f"{{ {'; '.join([*tries, f'exec {pythons[-1]} {load}'])}; }}\n".encode())
            sink.flush()
        skip_to(_HEARD, source, printed)
        sink.write(b"%d\n" % len(bundle.zipped(for_a_host=True)) + bundle.zipped(for_a_host=True))
        sink.flush()
        skip_to(READY, source, printed)

    def _close_when_over(self) -> None:
        while not self.connection.is_over.wait(1):
            if self._pipes.silent_s > SILENCE_S:
                break
        self._process.kill()
        self._close_pipes()

    def _close_pipes(self) -> None:
        self._process.wait()
        with suppress(OSError):  # It had unsent bytes.
            assert self._process.stdin
            self._process.stdin.close()

    def close(self) -> None:
        self._process.kill()
        self.connection.is_over.wait()

    def begin(self, request: str, **arguments: Any) -> SharedChannel:
        """Send a request, and return its channel, which the caller must close."""
        channel = self.connection.open()
        channel.send({"do": request, **arguments})
        return channel

    def reply(self, channel: Channel) -> Message:
        reply = channel.receive()[0]
        if "error" in reply:
            where = f"On {self.host.name}: " if self.host.name else ""
            raise (PermanentError if reply.get("is_permanent") else TrainerError)(where + reply["error"])
        return reply

    def ask(self, request: str, **arguments: Any) -> Any:
        with self.begin(request, **arguments) as channel:
            return self.reply(channel)["value"]

    def connect(self, request: str, job_id: str) -> Stream:
        """Open a stream to a job's first worker."""
        channel = self.begin(request, job_id=job_id)
        try:
            self.reply(channel)
        except BaseException:
            channel.close()
            raise
        channel.timeout_s = SILENCE_S
        return ChannelStream(channel)

    @cached_property
    def facts(self) -> dict[str, Any]:
        """Our `base` folder there, the helper's `python`, the host's `name`, and the `free` bytes."""
        return dict(self.ask("describe"))


def _start(command: list[str], complaints: IO[bytes]) -> subprocess.Popen[bytes]:
    """Start `ssh` in a session of its own, so that it gets no interrupt of the kernel's, and has no terminal."""
    try:
        with unseen_by_debugger():
            return subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=complaints,
                env=os.environ | {"SSH_ASKPASS_REQUIRE": "never"},
                start_new_session=True,
            )
    except FileNotFoundError:
        raise PermanentError(f"This machine has no {command[0]}. Install OpenSSH's client.") from None


def skip_to(marker: bytes, source: IO[bytes], printed: list[bytes]) -> None:
    """Read up to the marker. The lines before it, as from the user's start-up files, are added to `printed`."""
    while not (line := source.readline()).endswith(marker):
        if not line:
            raise ConnectionError
        printed.append(line)


class _Slot:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.link: Link | None = None
        self.failure: TrainerError | None = None
        self.pause_s, self.failed_at = 0.0, 0.0


_slots: dict[tuple[Host, int], _Slot] = {}


def link_to(host: Host, pythons: list[str], *, is_awaited: bool = False) -> Link:
    """Return this process's link to the host, or make one. Unless `is_awaited`, a recent failure is raised again."""
    slot = _slots.setdefault((host, os.getpid()), _Slot())
    with slot.lock:
        if slot.link and not slot.link.connection.is_over.is_set():
            return slot.link
        is_awaited = is_awaited or threading.current_thread() is threading.main_thread()
        if slot.failure and not is_awaited and time.monotonic() - slot.failed_at < slot.pause_s:
            raise slot.failure.with_traceback(None)
        try:
            slot.link, slot.failure, slot.pause_s = Link(host, pythons), None, 0
        except TrainerError as error:
            longest_s = _LONGEST_PAUSE_S if error.is_permanent else _LONGEST_PAUSE_S / 6
            slot.failure, slot.failed_at = error, time.monotonic()
            slot.pause_s = min(max(2 * slot.pause_s, _FIRST_PAUSE_S), longest_s)
            raise
        return slot.link
