"""The main function of a template. It imports libraries and forks ranks, as `templates.py` asks."""

import ctypes
import gc
import os
import socket
import sys
import traceback
from contextlib import suppress
from typing import NoReturn

from .. import libraries
from ..context import this_job
from ..imports import forget_listings
from ..protocol.wire import Channel, Message
from ..rank import displays, link
from ..rank import main as rank
from . import preloading

_MOST_COPIED_BYTES = 32 << 20
_MADV_POPULATE_WRITE = 23


def main() -> NoReturn:
    line = socket.socket(fileno=int(sys.argv.pop()))
    worker, preloader, own_folder = Channel(line), preloading.Preloader(), os.getcwd()
    # Some libraries must be adjusted before another imports names from them.
    displays.install()
    with suppress(OSError):  # The worker has ended.
        while True:
            request = worker.receive()[0]
            if "preload" in request:
                worker.send(_load(preloader, request["preload"]))
            elif "sys_path" in request:
                os.chdir(request["folder"])
                worker.send({"shadow": str(preloading.find_shadow(request["sys_path"]) or "")})
                os.chdir(own_folder)  # The job's may be removed with it, and later imports ask where they are.
            else:
                worker.send({"pid": _fork(line, socket.recv_fds(line, 1, 1)[1][0], request["has_time"])})
    os._exit(0)


def _load(preloader: preloading.Preloader, names: list[str]) -> Message:
    if preloader.is_stale():
        return {"is_stale": True}
    if preloader.has_all(names):
        return {"is_fit": True}
    # A collection would only walk what is being imported, and in a fork would copy every page that it looks at.
    gc.disable()
    is_fit = preloader.load(names) or not names
    libraries.imported()  # Our own files about them.
    gc.freeze()
    gc.enable()
    return {"is_fit": is_fit, "has_grown": True}


def _fork(line: socket.socket, ranks_line: int, has_time: bool) -> int:
    """Fork twice, so that the worker adopts the rank and can wait for it. Returns the rank's id."""
    reader, writer = os.pipe()
    if not (middle := os.fork()):
        try:
            if pid := os.fork():
                os.setpgid(pid, pid)  # Before the worker knows of it, so that a signal to its group finds it.
                os.write(writer, b"%d" % pid)
                os._exit(0)
            for descriptor in (reader, writer, line.detach()):
                os.close(descriptor)
            _become_rank(socket.socket(fileno=ranks_line), has_time)
        except SystemExit as leaving:  # Only a child that the cell has forked gets this far.
            os._exit(leaving.code if isinstance(leaving.code, int) else int(leaving.code is not None))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    os.close(writer)
    os.close(ranks_line)
    os.waitpid(middle, 0)
    with open(reader, "rb") as answer:
        return int(answer.read())


def _copy_shared_pages() -> None:
    """Copy a small template's memory now, while nobody waits. Page by page, that takes a third of a short job."""
    with open("/proc/self/maps", "rb") as maps:
        spans = [[int(edge, 16) for edge in line.split()[0].split(b"-")] for line in maps if b" rw-p " in line]
    if sum(end - start for start, end in spans) <= _MOST_COPIED_BYTES:
        advise = ctypes.CDLL(None).madvise
        for start, end in spans:  # Linux before 5.14 refuses, which does no harm.
            advise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MADV_POPULATE_WRITE)


def _become_rank(line: socket.socket, has_time: bool) -> NoReturn:
    preloading.reseed()
    if has_time:
        _copy_shared_pages()
    _, pipes, _, _ = socket.recv_fds(line, 1, 2)
    if not pipes:
        os._exit(0)
    for number, pipe in enumerate(pipes, 1):
        os.dup2(pipe, number)
        os.close(pipe)
    with Channel(line) as channel:
        order = channel.receive()[0]
    for name in os.environ.keys() - order["env"].keys():
        del os.environ[name]
    os.environ.update(order["env"].items() - os.environ.items())
    os.chdir(order["folder"])
    forget_listings()
    link.read_environment()
    this_job.read_environment()
    rank.main()
