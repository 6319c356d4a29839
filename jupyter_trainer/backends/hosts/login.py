"""Starts a shell on a host with the user's own `ssh`, and asks the user for what that needs.

A first login goes without questions, so nothing changes for those who have a key or a shared connection. If the host
refuses, and a person is there, it is made again with questions. The job home then notes that the host asks, so that no
process tries it in the background: a site may lock out a user whose logins keep failing.
"""

import getpass
import hashlib
import os
import re
import subprocess
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import IO

import psutil

from ... import console, interrupts
from ...errors import PermanentError
from ...jobs import home
from ...runtime import system
from ...runtime.processes import unseen_by_debugger
from .. import asking
from . import prompts, ssh_errors
from .host import Host
from .ssh_errors import LoginNeededError

LOGIN_S = 60
_APPROVAL_S = 300
"""How long a host may take after an answer, as it may be waiting for a tap on the user's phone."""
_LOOK_S = 0.1
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 2, 3600
"""The pauses between logins that are refused, while nobody can be asked."""
_OPTIONS = ("ControlMaster=no", "ClearAllForwardings=yes", "RemoteCommand=none")
_LOGGED_IN = "<jupyter-trainer: logged in>"


@dataclass(frozen=True)
class Shell:
    process: subprocess.Popen[bytes]
    has_asked: bool
    """Whether the user had to answer something for it."""


@dataclass(frozen=True)
class _Refusal:
    error: LoginNeededError
    at: float
    pause_s: float


_refusals: dict[Host, _Refusal] = {}


def open_shell(host: Host, script: str, complaints: IO[bytes], *, is_awaited: bool) -> Shell:
    """Log in, and have `sh` begin the script. `complaints` gets its standard error, and must be open to append."""
    attempt = partial(_Attempt, host, script, complaints)
    can_ask, asks, refusal = asking.is_possible(), _mark(host).exists(), _refusals.get(host)
    if not can_ask:
        is_too_soon = refusal and time.monotonic() - refusal.at < refusal.pause_s
        if (is_too_soon or (asks and not is_awaited)) and not _has_shared_connection(host):
            raise refusal.error.with_traceback(None) if refusal else ssh_errors.nobody_to_ask(host)
    if not (can_ask and asks):
        try:
            return attempt(may_ask=False).run()
        except LoginNeededError as error:
            pause_s = min(4 * refusal.pause_s, _LONGEST_PAUSE_S) if refusal else _FIRST_PAUSE_S
            _refusals[host] = _Refusal(error, time.monotonic(), pause_s)
            if not can_ask:
                raise
    if not _has_askpass():
        raise ssh_errors.cannot_ask(host, "that needs OpenSSH 8.4 or later on this machine")
    return asking.run(attempt(may_ask=True).run)


def needs_person(host: Host) -> bool:
    """Tell whether logins in the background are known not to work."""
    return host in _refusals or _mark(host).exists()


def _mark(host: Host) -> Path:
    """Give the empty file that exists if the host itself asked something at the last login."""
    return home.home() / "logins" / hashlib.sha256(ascii([host.name, host.config]).encode()).hexdigest()[:16]


def _run_here(command: list[str]) -> subprocess.CompletedProcess[bytes]:
    """Run an `ssh` command that connects to no host."""
    with _start(command, subprocess.STDOUT, {}) as process:
        said = process.communicate()[0]
    return subprocess.CompletedProcess(command, process.returncode, said)


def _has_shared_connection(host: Host) -> bool:
    return not _run_here(host.ssh("-O", "check")).returncode


def _has_proxy(host: Host) -> bool:
    return bool(re.search(rb"^proxy(jump|command) ", _run_here(host.ssh("-G")).stdout, re.MULTILINE))


def _has_askpass() -> bool:
    """An `ssh` that does not know SSH_ASKPASS_REQUIRE would try empty passwords."""
    release = re.search(rb"OpenSSH\D*(\d+)\.(\d+)", _run_here(["ssh", "-V"]).stdout)
    return bool(release and (int(release[1]), int(release[2])) >= (8, 4))


class _Attempt:
    """One run of `ssh`, up to the first word from the shell."""

    def __init__(self, host: Host, script: str, complaints: IO[bytes], *, may_ask: bool) -> None:
        self._host, self._script, self._complaints, self._may_ask = host, script, complaints, may_ask
        self._events = SimpleQueue[prompts.Prompt | bool]()
        """Prompts, and at last whether the shell has started."""
        self._printed: list[bytes] = []
        self._answered: list[prompts.Prompt] = []
        self._shown_bytes = 0

    def run(self) -> Shell:
        host = self._host
        self._complaints.seek(0)
        self._complaints.truncate()
        # A ProxyJump host's `ssh` is not told of BatchMode, so there may be prompts in either mode.
        with prompts.received(self._events.put) as variables:
            if self._may_ask and not variables:
                raise ssh_errors.cannot_ask(host, "jupyter-trainer-askpass is not installed, or cannot be run")
            through = host.ssh("-T", *(f"-o{option}" for option in self._options())) if host.name else []
            # The user's login shell may be any, so it gets one word, and `sh` reads the rest from its input.
            process = _start([*through, "sh"], self._complaints, variables or {})
            try:
                threading.Thread(target=self._greet, args=(process,), name="ssh login", daemon=True).start()
                self._answer_until_in()
            except BaseException:
                _end(process)
                raise
        self._note_success()
        return Shell(process, bool(self._answered))

    def _options(self) -> tuple[str, ...]:
        # The time for which a jump host's prompt waits counts towards the timeout of the host behind it.
        timeout_s = 86400 if self._may_ask and _has_proxy(self._host) else 15
        return f"BatchMode={'no' if self._may_ask else 'yes'}", f"ConnectTimeout={timeout_s}", *_OPTIONS

    def _greet(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdin
        assert process.stdout
        with suppress(OSError, ValueError):  # It has ended already, and what it has printed may say why.
            process.stdin.write(f"echo '{_LOGGED_IN}'; {self._script}".encode())
            process.stdin.flush()
        try:
            skip_to(f"{_LOGGED_IN}\n".encode(), process.stdout, self._printed)
        except OSError:
            self._events.put(False)
        else:
            self._events.put(True)

    def _answer_until_in(self) -> None:
        deadline = time.monotonic() + LOGIN_S
        while time.monotonic() < deadline:
            try:
                event = self._events.get(timeout=_LOOK_S)
            except Empty:
                self._show_news()
                continue
            if event is True:
                return
            if event is False:
                break
            self._answer(event)
            deadline = time.monotonic() + (_APPROVAL_S if self._answered else LOGIN_S)
        self._complaints.seek(0)
        said, printed = (data.decode(errors="replace") for data in (self._complaints.read(), b"".join(self._printed)))
        if self._answered:
            raise ssh_errors.explain_after_answers(self._host, said)
        error = ssh_errors.explain(self._host, said, printed)
        # If `ssh` could ask and has not, its config allows only keys.
        raise ssh_errors.no_key(self._host) if self._may_ask and isinstance(error, LoginNeededError) else error

    def _answer(self, prompt: prompts.Prompt) -> None:
        if prompt.is_about_host_key:
            raise ssh_errors.unknown_key(self._host)
        if not self._may_ask:
            if not prompt.is_for_passphrase:
                raise ssh_errors.nobody_to_ask(self._host)
            return prompt.answer("")  # `ssh` goes on to the next key.
        self._show_news()
        try:
            with interrupts.held():
                prompt.answer(interrupts.allowed(partial(getpass.getpass, prompt.text)))
        except EOFError:
            raise PermanentError(f"The login to {self._host.name} got no answer. Run it again to log in.") from None
        return self._answered.append(prompt)

    def _show_news(self) -> None:
        """Show a person what `ssh` has said: a banner, a second factor's instructions, or that an answer was wrong."""
        if self._may_ask:
            self._complaints.seek(self._shown_bytes)
            lines, end, _ = self._complaints.read().rpartition(b"\n")
            self._shown_bytes += len(lines + end)
            if text := lines.decode(errors="replace").replace("\r", "").strip():
                console.note(text)

    def _note_success(self) -> None:
        _refusals.pop(self._host, None)
        with suppress(OSError):  # On a full disk, the pauses after refusals must do.
            # After only a passphrase, an agent may have the key from now on.
            if all(prompt.is_for_passphrase for prompt in self._answered):
                _mark(self._host).unlink(missing_ok=True)
            else:
                home.private_folder("logins")
                _mark(self._host).touch()


def _start(command: list[str], complaints: IO[bytes] | int, variables: dict[str, str]) -> subprocess.Popen[bytes]:
    """Start `ssh` in a session of its own, so that it gets no interrupt of the kernel's, and has no terminal."""
    try:
        with unseen_by_debugger():
            return subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=complaints,
                env=os.environ | {"SSH_ASKPASS_REQUIRE": "never"} | variables,
                **system.OWN_GROUP,
            )
    except FileNotFoundError:
        raise PermanentError(f"This machine has no {command[0]}. Install OpenSSH's client.") from None


def _end(process: subprocess.Popen[bytes]) -> None:
    """Kill each `ssh` before its children, as one whose askpass has ended tries an empty password."""
    children = []
    with suppress(psutil.Error):  # It has ended.
        children = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    for child in children:
        with suppress(psutil.Error):  # Likewise.
            child.kill()
    process.wait()
    with suppress(OSError):  # It had unsent bytes.
        assert process.stdin
        process.stdin.close()


def skip_to(marker: bytes, source: IO[bytes], printed: list[bytes]) -> None:
    """Read up to the marker. The lines before it, as from the user's start-up files, are added to `printed`."""
    while not (line := source.readline()).endswith(marker):
        if not line:
            raise ConnectionError
        printed.append(line)
