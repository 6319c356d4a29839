"""One connection to a host for all of a process's jobs: the user's own `ssh`, with our helper at its other end.

All goes through that one command's standard streams. Sites forbid forwarding, allow few commands on a connection, and
print in start-up files, which breaks scp. On a login node the helper is the kernel's child, and all else is the same.
"""

import math
import os
import shlex
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import Any

from ...errors import PermanentError, TrainerError
from ...runtime.hosts.pipes import READY, Pipes
from ...runtime.protocol.connection import ChannelStream, Connection, SharedChannel
from ...runtime.protocol.wire import Channel, Message, Stream
from .. import asking, bundle
from ..base import SILENCE_S
from . import login, ssh_errors
from .host import Host
from .login import skip_to

_HEARD = b"<jupyter-trainer: listening>\n"
_IDLE_S, _LOOK_S = 600, 0.05
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1, 60
"""The pauses between logins in the background. A site may lock out a user whose logins keep failing."""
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


class Link:
    """A connection to our helper on one host. The helper is run by the first of the commands `pythons` that works."""

    def __init__(self, host: Host, pythons: list[str], *, is_awaited: bool = True) -> None:
        self.host = host
        with tempfile.TemporaryFile("a+b", buffering=0) as complaints:
            shell = login.open_shell(host, self._script(pythons), complaints, is_awaited=is_awaited)
            self._process = shell.process
            self.asked_at = time.monotonic() if shell.has_asked else -math.inf
            watchdog = threading.Timer(login.LOGIN_S, self._process.kill)
            watchdog.start()
            printed: list[bytes] = []
            try:
                self._load_helper(printed)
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
        self.connection.idle_s = math.inf if shell.has_asked else _IDLE_S  # Another would ask again.
        threading.Thread(target=self._close_when_over, name=f"host {host.title}", daemon=True).start()

    def _script(self, pythons: list[str]) -> str:
        check = shlex.join(["-I", "-S", "-c", _IS_NEW_ENOUGH])
        load = shlex.join(["-I", "-S", "-c", _LOADER, self.host.folder])
        tries = [f"{python} {check} </dev/null >/dev/null 2>&1 && exec {python} {load}" for python in pythons[:-1]]
        return f"{{ {'; '.join([*tries, f'exec {pythons[-1]} {load}'])}; }}\n"

    def _load_helper(self, printed: list[bytes]) -> None:
        source, sink = self._process.stdout, self._process.stdin
        assert source
        assert sink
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


class _Slot:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.link: Link | None = None
        self.failure: TrainerError | None = None
        self.pause_s, self.failed_at = 0.0, 0.0


_slots: dict[tuple[Host, int], _Slot] = {}


def open_link(host: Host) -> Link | None:
    slot = _slots.get((host, os.getpid()))
    return slot.link if slot and slot.link and not slot.link.connection.is_over.is_set() else None


def link_to(host: Host, pythons: list[str], *, is_awaited: bool = False) -> Link:
    """Return this process's link to the host, or make one. Unless `is_awaited`, a recent failure is raised again."""
    slot = _slots.setdefault((host, os.getpid()), _Slot())
    with ExitStack() as turn:
        while not slot.lock.acquire(timeout=_LOOK_S):
            asking.serve()  # The thread that has the lock may be waiting for this one to ask.
        turn.callback(slot.lock.release)
        if link := open_link(host):
            return link
        is_awaited = is_awaited or asking.is_main_thread()
        if slot.failure and not is_awaited and time.monotonic() - slot.failed_at < slot.pause_s:
            is_mendable = isinstance(slot.failure, ssh_errors.LoginNeededError) and asking.is_possible()
            if not is_mendable:
                raise slot.failure.with_traceback(None)
        try:
            slot.link, slot.failure, slot.pause_s = Link(host, pythons, is_awaited=is_awaited), None, 0
        except TrainerError as error:
            longest_s = _LONGEST_PAUSE_S if error.is_permanent else _LONGEST_PAUSE_S / 6
            slot.failure, slot.failed_at = error, time.monotonic()
            slot.pause_s = min(max(2 * slot.pause_s, _FIRST_PAUSE_S), longest_s)
            raise
        return slot.link
