"""Receives the prompts of one `ssh` command, which runs `askpass` for each.

That program calls a loopback port, as Python on Windows has no Unix sockets. It shows a random token from the
environment of `ssh`, which other users cannot read. An answer goes only down the connection that has asked for it.
"""

import hmac
import json
import os
import secrets
import shlex
import socket
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from ...jobs import home
from ...runtime import system
from ...runtime.protocol import network
from . import askpass

_SCRIPT_NAME = "jupyter-trainer-askpass"
_CALLER_S, _LONGEST_BYTES = 10, 1 << 16


@dataclass(frozen=True)
class Prompt:
    """`ssh` waits until it is answered or closed."""

    text: str
    caller: socket.socket

    @property
    def is_about_host_key(self) -> bool:
        return "continue connecting (yes/no" in self.text

    @property
    def is_for_passphrase(self) -> bool:
        """A host's own prompts cannot pass for this one, as `ssh` puts the user's and the host's name before them."""
        return self.text.startswith("Enter passphrase for key")

    def answer(self, text: str) -> None:
        with suppress(OSError):  # `ssh` has ended, and says why.
            self.caller.sendall(f"{text}\n".encode(errors="replace"))


@contextmanager
def received(take: Callable[[Prompt], None]) -> Iterator[dict[str, str] | None]:
    """Yield the variables with which `ssh` has its prompts given to `take`, or None if there is no program for that."""
    with ExitStack() as stack:
        if not (program := _installed_program() if system.IS_WINDOWS else _write_program(stack)):
            yield None
            return
        token, listener = secrets.token_hex(32), network.listen(0, is_shared=False)
        stack.callback(network.stop_serving, listener)

        def admit(caller: socket.socket) -> None:
            with suppress(OSError), caller.makefile("rb") as lines:  # It is a stranger, or has gone.
                caller.settimeout(_CALLER_S)
                if hmac.compare_digest(lines.read(len(token)), token.encode()):
                    text = json.loads(lines.readline(_LONGEST_BYTES) or '""')
                    return take(Prompt(text, stack.enter_context(caller)))
            return caller.close()

        def accept() -> None:
            with suppress(OSError):  # The login is over.
                while True:
                    threading.Thread(target=admit, args=(listener.accept()[0],), daemon=True).start()

        threading.Thread(target=accept, name="ssh prompts", daemon=True).start()
        address = f"{listener.getsockname()[1]} {token}"
        yield {"SSH_ASKPASS": program, "SSH_ASKPASS_REQUIRE": "force", askpass.ADDRESS: address}


def _installed_program() -> str | None:
    """Find our console script. `ssh` passes it only the prompt, and a batch file would run parts of that."""
    folders = [sysconfig.get_path("scripts"), sysconfig.get_path("scripts", "nt_user"), *os.get_exec_path()]
    # Not `shutil.which`, which on Windows looks in the notebook's folder first.
    programs = (os.path.join(folder, f"{_SCRIPT_NAME}.exe") for folder in folders if os.path.isabs(folder))
    return next(filter(os.path.isfile, programs), None)


def _write_program(stack: ExitStack) -> str | None:
    """Write a script that runs `askpass` with this Python, however the package was installed."""
    command = shlex.join([sys.executable, "-I", "-S", askpass.__file__])
    for parent in (None, home.home()):
        with suppress(OSError):  # That disk is full, or the folder is missing.
            folder = stack.enter_context(TemporaryDirectory(prefix="askpass-", dir=parent))
            (script := Path(folder, _SCRIPT_NAME)).write_bytes(os.fsencode(f'#!/bin/sh\nexec {command} "$@"\n'))
            script.chmod(0o700)
            if os.access(script, os.X_OK):  # Not on a disk that is mounted with noexec.
                return str(script)
    return None
