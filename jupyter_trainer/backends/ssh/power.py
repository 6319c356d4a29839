"""`--power-on` and `--power-off`, on the notebook's side."""

import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

from ... import console
from ...errors import PermanentError, TrainerError, last_line
from ...options import values
from ...options.spec import JobSpec, Option
from ...runtime import system
from ...runtime.processes import unseen_by_debugger
from .. import bundle
from ..hosts.host import Host
from ..hosts.link import Link
from ..hosts.ssh_errors import NoAnswerError

OPTIONS = (
    Option.of("--power-on SHELL", "run this here if a job needs the host and it does not answer"),
    Option.of("--power-off SHELL", "run this on the host once nobody has used it for a while"),
    Option.of("--power-off-after DURATION", "how long that while is", values.time_limit, 600),
)
_LOOK_S, _LONGEST_PAUSE_S = 0.1, 10
_turns: dict[tuple[Host, ...], threading.Lock] = {}
"""A sweep's trials launch at once, and the command is to run only once."""


class Power:
    """Gets one job's hosts ready. `is_called_off` is asked during each wait."""

    def __init__(
        self, spec: JobSpec, folder: Path, link: Callable[[Host], Link], is_called_off: Callable[[], bool]
    ) -> None:
        self._extra, self._folder, self._link, self._is_called_off = spec.extra, folder, link, is_called_off
        self._timeout_s, self._deadline = spec.start_timeout, time.monotonic() + spec.start_timeout
        self._shown, self._has_run = console.LiveText("status"), False

    def wake(self, hosts: list[Host]) -> None:
        """Return once each host answers, and will not go off by itself before `--power-off-after`."""
        turn = _turns.setdefault(tuple(hosts), threading.Lock())
        while not turn.acquire(blocking=False):
            self._pause(_LOOK_S / 10, "Another job is still starting the host.")
        try:
            for host in hosts:
                self._await(host)
        finally:
            turn.release()
            self._shown.show("")

    def _await(self, host: Host) -> None:
        pause_s = 0.5
        while True:
            try:
                if self._stays_on(self._link(host)):
                    return
                self._shown.show_status(f"{host.title} is just going off")
                why = "Its --power-off has run, but it is still on."
            except ConnectionError as error:  # The link was from before it went off.
                why = f"{error}."
            except NoAnswerError as error:
                if not self._extra.get("power_on"):
                    raise
                if not self._has_run:
                    self._run_command(host)
                self._shown.show_status(f"Waiting for {host.title} to start")
                why = str(error)
            self._pause(pause_s, why)
            pause_s = min(1.5 * pause_s, _LONGEST_PAUSE_S)

    def _stays_on(self, link: Link) -> bool:
        if not (command := self._extra.get("power_off")):
            link.ask("describe")  # Only an answer shows that the link still leads anywhere.
            return True
        after_s = self._extra.get("power_off_after", OPTIONS[-1].default)
        said = link.ask("arm power-off", command=command, after_s=after_s, key=bundle.key())
        if said["failure"]:
            console.warn(
                f"{link.host.title} has stayed on, as its --power-off failed: {said['failure'].rstrip('.')}. "
                "Give a command that works there without a terminal or a password."
            )
        return not said["is_going_off"]

    def _run_command(self, host: Host) -> None:
        self._has_run = True
        self._shown.show_status(f"{host.title} does not answer, so its --power-on runs")
        # Not a pipe, which what the command leaves running would keep open.
        with tempfile.TemporaryFile() as output:
            with unseen_by_debugger():
                process = subprocess.Popen(
                    self._extra["power_on"],
                    shell=True,
                    cwd=self._folder if self._folder.is_dir() else None,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    **system.OWN_GROUP,
                )
            try:
                while process.poll() is None:
                    self._pause(_LOOK_S, "Its --power-on has not ended.")
            finally:
                process.kill()
                process.wait()
            if process.returncode:
                output.seek(0)
                said = last_line(output.read().decode(errors="replace")) or f"exit code {process.returncode}"
                raise PermanentError(
                    f"{host.title} does not answer, and its --power-on has failed: {said.rstrip('.')}. "
                    "Check that command in a terminal."
                )

    def _pause(self, seconds: float, why: str) -> None:
        until = time.monotonic() + seconds
        while (left_s := until - time.monotonic()) > 0:
            if self._is_called_off():
                raise TrainerError("The wait for the host was interrupted.")
            if time.monotonic() > self._deadline:
                limit = f"the --start-timeout of {self._timeout_s:g} s"
                raise PermanentError(f"The host was not ready within {limit}. {why}")
            time.sleep(min(left_s, _LOOK_S))
