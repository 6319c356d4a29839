"""The helper's main function. It is loaded from memory, answers on its standard streams, and ends when they do."""

import os
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from ...errors import TrainerError, last_line
from ..folder import disk
from ..folder.layout import from_fields
from ..protocol import messages
from ..protocol.connection import ChannelStream, Connection
from ..protocol.wire import Channel
from ..worker.files import left_files
from . import activity, folders, gpus, power_off, slurm, workers
from .pipes import READY, Pipes

_SILENCE_S = 120


def main(runtime: bytes, host_dir: str) -> None:
    """Answer the notebook until it hangs up. `runtime` is the archive that this was loaded from."""
    folders.place_in(host_dir)
    source, sink = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    os.chdir("/")
    sink.write(READY)
    sink.flush()
    pipes = Pipes(source, sink)
    notebook = Connection(pipes, partial(_answer, runtime))
    while not notebook.is_over.wait(1) and pipes.silent_s < _SILENCE_S:
        pass
    os._exit(0)


def _answer(runtime: bytes, channel: Channel) -> None:
    with channel, suppress(OSError):  # The notebook has gone.
        request = channel.receive()[0]
        name = request.pop("do")
        try:
            if name in ("connect", "connect in queue"):
                return _relay(channel, _dial(request["job_id"], is_on_node=name != "connect"))
            if name == "stage":
                with activity.transferring():
                    return _stage(channel, runtime, **request)
            if name == "talk":
                with activity.transferring():
                    return _talk(channel, runtime, **request)
            if name == "left":
                wanted = from_fields(channel.receive()[0], messages.GetLeft)
                with activity.transferring():
                    power_off.note_begun()
                    return left_files.send(wanted, folders.BASE / folders.LEFT, channel)
            answer = partial(_NEED_RUNTIME[name], runtime) if name in _NEED_RUNTIME else _REQUESTS[name]
            reply = {"value": answer(**request)}
        except TrainerError as error:
            reply = {"error": str(error), "is_permanent": error.is_permanent}
        except OSError as error:
            full = f"The disk or quota of {folders.BASE} is full. Make room there, as with `clean`, or give --host-dir."
            reply = {"error": full, "is_permanent": True} if disk.is_full(error) else {"error": str(error)}
        except Exception:
            return channel.refuse(traceback.format_exc())
        return channel.send(reply)


def _stage(channel: Channel, runtime: bytes, boot: list[str], payload: Any, **job: Any) -> None:
    folders.create(runtime=runtime, boot={name: channel.receive()[1] for name in boot}, **job)
    channel.send({})
    if payload:
        folders.receive_payload(channel, **payload)
        channel.send({})


def _talk(channel: Channel, runtime: bytes, key: str, job: dict[str, str] | None, **run: Any) -> None:
    """Run a program of the runtime's, and relay its standard input both ways. An empty message and a reply follow."""
    if job:  # So that `tidy` leaves the caches alone meanwhile.
        folders.create(job["job_id"], job["mark"], key, runtime, [], {})
    else:
        with folders.changing():
            folders.unpack(runtime, key)
    ours, theirs = socket.socketpair()
    relaying = threading.Thread(target=_relay, args=(channel, ours), daemon=True)
    relaying.start()
    try:
        _run(**run, stdin=theirs.fileno())
    finally:
        theirs.shutdown(socket.SHUT_RDWR)
        theirs.close()
        relaying.join()
        channel.send({})
    channel.send({})


def _dial(job_id: str, *, is_on_node: bool) -> socket.socket:
    address = slurm.address_of(job_id) if is_on_node else ("127.0.0.1", workers.port_of(job_id))
    try:
        connection = socket.create_connection(address, timeout=10)
    except OSError:
        if is_on_node:  # It may have failed, which only Slurm can tell.
            slurm.note_doubt()
        raise
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def _relay(channel: Channel, connection: socket.socket) -> None:
    stream = ChannelStream(channel)

    def inwards() -> None:
        with suppress(OSError):  # Either side has closed.
            while data := stream.recv(1 << 20):
                connection.sendall(data)
        with suppress(OSError):  # It is closed already.
            connection.shutdown(socket.SHUT_RDWR)

    with connection, suppress(OSError):  # Either side has closed.
        channel.send({})
        threading.Thread(target=inwards, daemon=True).start()
        while data := connection.recv(1 << 20):
            stream.sendall(data)


def _spawn(**worker: Any) -> None:
    workers.spawn(**worker)
    power_off.note_begun()


def _describe() -> dict[str, Any]:
    facts = os.statvfs(folders.nearest())
    about = {"base": str(folders.BASE), "python": sys.executable, "name": socket.gethostname()}
    return about | {"free": facts.f_bavail * facts.f_frsize}


def _run(command: list[str], env: dict[str, str], folder: str = "/", stdin: int = subprocess.DEVNULL) -> str:
    """Returns what it has printed. Raises with its last words if it fails."""
    done = subprocess.run(
        command, env=os.environ | env, cwd=folder, stdin=stdin, capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        raise TrainerError(last_line(done.stderr or done.stdout))
    return done.stdout


_NEED_RUNTIME: dict[str, Callable[..., Any]] = {"unpack": folders.unpack, "arm power-off": power_off.arm}
_REQUESTS: dict[str, Callable[..., Any]] = {
    "describe": _describe,
    "run": _run,
    "listen": workers.listen,
    "reach": workers.reach,
    "spawn": _spawn,
    "look": workers.look,
    "room": workers.room,
    "end": workers.end,
    "remove": workers.remove,
    "gpus": gpus.listing,
    "check folder": folders.check,
    "marked": folders.marked,
    "tidy": folders.tidy,
    "slurm": slurm.run,
    "submit": slurm.submit,
    "look in queue": slurm.look,
    "remove from queue": slurm.remove,
}
