"""Copies a remote job into its folder: the payload out; the journal, the state and the results in.

Whichever process holds the folder's lock does this, in a thread. The end of a stream never means the
end of the job: only the lead's own word does, or the backend's that the lead is gone.
"""

import json
import threading
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from filelock import BaseFileLock, Timeout

from .. import console
from ..backends.base import Backend, Sighting
from ..errors import TrainerError
from ..jobs.folder import JobFolder
from ..runtime import transfer
from ..runtime.layout import from_json, load, save
from ..runtime.status import State, Status
from ..runtime.wire import Channel, Message

_FIRST_LOOK_S = 10
_QUIET_RETRIES_S = 3
_CAUSE_WAIT_S = 8
_followers: dict[Path, "_Follower"] = {}


class _OverError(Exception):
    """There is nothing more to follow."""


def call(folder: JobFolder, backend: Backend) -> Channel:
    """A channel to the job's lead. Raises `OSError` or `TrainerError`."""
    channel = Channel(backend.connect(folder))
    try:
        channel.authenticate(folder.secret.read_bytes(), dialled=True)
    except BaseException:
        channel.close()
        raise
    return channel


def ensure(folder: JobFolder, backend: Backend) -> None:
    """Follow the job unless someone does, and then wait a moment for the first news."""
    if folder.path in _followers:
        return
    lock = folder.lock()
    try:
        lock.acquire()
    except Timeout:
        return
    follower = _followers[folder.path] = _Follower(folder, backend, lock)
    follower.start()
    follower.has_looked.wait(_FIRST_LOOK_S)


def claim(folder: JobFolder) -> None:
    """Have the results of a job that has only been visited come to this machine."""
    if folder.visiting.exists():
        folder.visiting.unlink()
        if folder.state().status.is_final:
            if follower := _followers.get(folder.path):
                follower.join()
            folder.status.unlink()


class _Follower(threading.Thread):
    def __init__(self, folder: JobFolder, backend: Backend, lock: BaseFileLock) -> None:
        super().__init__(name=f"follows {folder.name}", daemon=True)
        self._folder, self._backend, self._folder_lock = folder, backend, lock
        self._verdict = folder.path / "verdict.json"
        self._state = replace(folder.state(), is_fetching=False)
        self._sighting, self._sighted_at = Sighting(), 0.0
        self._cause_of_death: str | None = None
        self._healthy_at, self._shown_at = time.monotonic(), 0.0
        self.has_looked = threading.Event()

    def run(self) -> None:
        pause_s = 0.05
        try:
            while True:
                try:
                    self._step()
                except (OSError, TrainerError) as error:
                    # A lead that has only just started is not listening yet, which is no news.
                    if time.monotonic() - self._healthy_at > _QUIET_RETRIES_S or not self._sighting.is_up:
                        self._publish(f"Out of touch with the job, and trying again: {error}")
                time.sleep(pause_s)
                pause_s = (
                    0.05
                    if time.monotonic() - self._healthy_at < 1 and self._sighting.is_up
                    else min(pause_s * 1.1, 2)
                )
        except (_OverError, OSError):
            pass  # With OSError, the folder cannot be written to. The next look at the job tries again.
        finally:
            self._folder_lock.release()
            _followers.pop(self._folder.path, None)
            self.has_looked.set()

    def _step(self) -> None:
        self._go_on()
        if self._verdict.exists():
            self._conclude(load(self._verdict, State))
        was_up, sighting = self._sighting.is_up, self._look()
        if sighting.is_up:
            self._healthy_at = self._healthy_at if was_up else time.monotonic()
            with call(self._folder, self._backend) as channel:
                self._mirror(channel)
        elif sighting.is_over and self._revive():
            return
        elif sighting.is_over or sighting.failure:
            self._fail(self._cause_of_death or self._why_over())
        else:
            limit_s = self._folder.spec.start_timeout
            if sighting.waiting_since and time.time() - sighting.waiting_since > limit_s:
                self._fail(
                    f"It did not start within its --start-timeout of {limit_s:g} s. {sighting.waiting}."
                )
            self._publish(sighting.waiting)

    def _look(self) -> Sighting:
        self._sighting, self._sighted_at = self._backend.inspect(self._folder), time.monotonic()
        return self._sighting

    def _revive(self) -> bool:
        if self._cause_of_death is not None or self._folder.visiting.exists():
            return False
        cause = self._why_over()
        if not self._backend.revive(self._folder):
            return False
        self._cause_of_death, self._state.is_fetching = cause, True
        return True

    def _why_over(self) -> str:
        if self._sighting.outcome:
            return (
                f"Nobody came for its results within its --hold of {self._folder.spec.hold:g} s, and they are lost. "
                "Raise --hold, or keep results on a claim with --storage."
            )
        return self._sighting.failure or "Its first instance has ended. Run the job again."

    def _mirror(self, channel: Channel) -> None:
        folder, known = self._folder, Message()
        while True:
            self._go_on()
            with folder.journal.open("ab") as journal:
                collects = not folder.visiting.exists()
                channel.send({"kind": "sync", "offset": journal.tell(), "state": known, "collects": collects})
                news, records = channel.receive()
                journal.write(records)
            known, self._healthy_at = news["state"], time.monotonic()
            state = from_json(json.dumps(known), State)
            for number, node in state.nodes.items():
                node["host"] = self._sighting.hosts.get(int(number), node["host"])
            if news["is_behind"]:
                continue
            if state.status.is_final:
                self._collect(channel, state)
            self._state = state
            if news["has_payload"]:
                folder.delivered.touch()
            elif not folder.record.is_adopted:
                channel.send({"kind": "put"})
                transfer.send(channel, folder.path, lambda *sizes: self._progress("Sending", *sizes))
                continue
            if (
                state.status is Status.CREATED
                and time.monotonic() - self._sighted_at > 1
                and self._look().failure
            ):
                self._fail(self._sighting.failure)
            self._publish(
                self._sighting.waiting
                if state.status is Status.CREATED and self._sighting.waiting
                else state.reason
            )

    def _collect(self, channel: Channel, state: State) -> None:
        if not state.started and self._sighting.waiting:
            state.reason += f" {self._sighting.waiting}."
        if self._folder.visiting.exists():
            self._conclude(state)
        if state.lost_instance:
            state.reason = self._cause_of_death or self._await_cause() or state.reason
        self._state = replace(state, status=Status.RUNNING, ended=None, error=None, is_fetching=True)
        self._publish("Fetching its results")
        channel.send({"kind": "get"})
        transfer.receive(channel, self._folder.path, lambda *sizes: self._progress("Fetching", *sizes))
        # From here on, a follower that takes over needs nothing more from the lead.
        save(self._verdict, state)
        with suppress(OSError):
            channel.send({"kind": "release"})
            channel.receive()
        self._conclude(state)

    def _await_cause(self) -> str:
        """The backend hears of a death a little after the lead does."""
        deadline = time.monotonic() + _CAUSE_WAIT_S
        while not self._look().failure and time.monotonic() < deadline:
            time.sleep(0.2)
        return self._sighting.failure

    def _fail(self, reason: str) -> None:
        status = Status.FAILED
        if self._folder.visiting.exists() and self._sighting.is_over:
            status, reason = (
                self._sighting.outcome or Status.STOPPED,
                "Its instances have ended; `attach` fetches what is left.",
            )
        nodes = {number: {**node, "status": status} for number, node in self._state.nodes.items()}
        self._conclude(State(status, reason, self._state.started, time.time(), nodes=nodes))

    def _conclude(self, state: State) -> None:
        folder = self._folder
        if not folder.visiting.exists():
            save(self._verdict, state)
            # Trouble in cleaning up never fails a job. `delete` and `clean` try again.
            with suppress(OSError, TrainerError):
                if not (folder.spec.keep_instances and self._state.started):
                    self._backend.remove(folder)
        self._go_on()
        save(folder.status, state)
        self._verdict.unlink(missing_ok=True)
        raise _OverError

    def _progress(self, verb: str, done: int, total: int) -> None:
        self._healthy_at = time.monotonic()
        if total > 1 << 20 and (self._healthy_at - self._shown_at > 0.1 or done == total):
            self._shown_at = self._healthy_at
            self._publish(f"{verb} {console.progress_bar(done, total)}")

    def _publish(self, reason: str) -> None:
        shown = self._go_on()
        state = replace(self._state, reason=reason)
        if state != shown:
            save(self._folder.status, state)
        if not state.is_fetching:
            self.has_looked.set()

    def _go_on(self) -> State:
        """Raises if the job has been ended or deleted from elsewhere."""
        try:
            state = self._folder.state()
        except TrainerError:
            raise _OverError from None
        if state.status.is_final:
            raise _OverError
        return state
