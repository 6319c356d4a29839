"""`Job`: a handle on one job's folder, and through it on the job."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property, partial
from typing import Any

from .. import console
from ..backends import Backend, orphans
from ..backends.base import Observation
from ..capture.files import deletions
from ..capture.inputs.payload import RESULT
from ..capture.results import variables
from ..errors import OptionError, TrainerError
from ..jobs import home, logs
from ..jobs.folder import DamagedJobError, JobFolder
from ..runtime.folder import archives, disk
from ..runtime.folder.journal import JournalReader
from ..runtime.folder.state import State
from ..runtime.protocol.wire import Message
from ..runtime.status import Status
from ..workers import releases, supervision, waking
from ..workers.choice import backend_of
from ..workers.phase import Phase
from . import stopping
from .debugging.ranks import open_session
from .debugging.session import DebugSession
from .lead_calls import LeadCalls
from .ports import tensorboards
from .ports.tensorboards import TensorBoard
from .ports.tunnels import Tunnel, check_port
from .results import bindings, delivery, written_files

POLL_S = 0.01
_UNSTICK_S = 3
"""After the user has mended what a job was stuck on, its supervisor needs a moment to notice."""


@dataclass(frozen=True)
class Instance:
    name: str
    role: str
    status: Status
    node: str | None


@dataclass(frozen=True)
class Step:
    """An instance, as the Kubeflow SDK names its fields."""

    name: str
    status: Status
    pod_name: str
    device: str
    device_count: str


@dataclass(frozen=True)
class Event:
    event_time: datetime
    reason: str
    message: str
    involved_object_name: str
    involved_object_kind: str = "Job"


class Job:
    """A handle on one job. Any number of handles, in any number of processes, may look at the same job."""

    def __init__(self, folder: JobFolder) -> None:
        self.folder = folder
        self.name = folder.name

    def __repr__(self) -> str:
        return f"<Job {self.name}: {self.status if self.folder.exists else 'deleted'}>"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Job) or other.folder.path != self.folder.path:
            return False
        return other.folder is self.folder or other.folder.record.id == self.folder.record.id

    def __hash__(self) -> int:
        return hash(self.folder.path)

    @property
    def status(self) -> Status:
        return self.state().status

    @property
    def backend(self) -> str:
        return self.folder.spec.backend

    @property
    def num_nodes(self) -> int:
        return self.folder.spec.nodes

    @property
    def runtime(self) -> str | None:
        return self.folder.spec.runtime

    @property
    def creation_timestamp(self) -> datetime:
        return datetime.fromtimestamp(self.folder.record.created, UTC)

    @property
    def instances(self) -> list[Instance]:
        state = self.state()
        not_joined = {"status": state.status if state.status.is_final else Status.CREATED}
        spec = self.folder.spec
        nodes = [state.nodes.get(str(index), not_joined) for index in range(spec.size)]
        return [
            Instance(
                f"{self.name}-{spec.instance_name(i)}", spec.group_of(i).role, Status(node["status"]), node.get("host")
            )
            for i, node in enumerate(nodes)
        ]

    @property
    def steps(self) -> list[Step]:
        spec = self.folder.spec
        device, count = ("gpu", spec.gpus) if spec.gpus else ("cpu", spec.cpu or "Unknown")
        return [Step(f"node-{i}", each.status, each.name, device, str(count)) for i, each in enumerate(self.instances)]

    @cached_property
    def _backend(self) -> Backend:
        return backend_of(self.folder)

    def inspect(self) -> Observation:
        """Ask the backend about the job's instances."""
        return self._lead.inspect()

    @property
    def phase(self) -> Phase:
        return supervision.current(self.folder)[0]

    def state(self) -> State:
        """The status with its reason and times."""
        return supervision.current(self.folder)[1]

    def awaited_state(self, since: float) -> State:
        """Return the state to a caller that has waited `since` that monotonic time. Raises if waiting is of no use."""
        state = self.state()
        try:
            if waking.is_away(state) and waking.log_in(self.folder):
                return state
        except TrainerError as error:
            raise self._cannot_follow(str(error)) from None
        if state.is_stuck and time.monotonic() - since > _UNSTICK_S:
            raise self._cannot_follow(state.reason)
        return state

    def _cannot_follow(self, reason: str) -> TrainerError:
        mend = f" Mend that, and then {console.command(f'attach {self.name}')}; or stop the job."
        return TrainerError(
            f"Job {self.name} has not ended, but cannot be followed from here. {reason.rstrip('.')}."
            + (mend if releases.can_call(self.folder) else "")
        )

    def wait(self, timeout: float | None = None) -> Status:
        """Wait for the job to end, in whatever way. Raises `TimeoutError` after `timeout` seconds."""
        began = time.monotonic()
        while not (status := self.awaited_state(began).status).is_final:
            if time.monotonic() - began >= (math.inf if timeout is None else timeout):
                raise TimeoutError(f"Job {self.name} is still {status} after {timeout:g} s.")
            time.sleep(POLL_S)
        return status

    def records(self, follow: bool = False) -> Iterator[Message]:
        """The journal from its start; with `follow`, until the job ends."""
        reader, began = JournalReader(self.folder.journal), time.monotonic()
        while True:
            state = self.awaited_state(began) if follow else self.state()
            yield from reader.read()
            if state.status.is_final or not follow:
                return
            time.sleep(POLL_S)

    def ranks(self, instance: str) -> range:
        """Give the ranks that `instance` names. It is a rank's number, an instance's name, or "all"."""
        spec = self.folder.spec
        per_node = spec.processes_per_node
        choices = {"all": range(spec.world_size)}
        choices |= {str(rank): range(rank, rank + 1) for rank in choices["all"]}
        for node in range(spec.size):
            spellings = (f"{self.name}-{spec.instance_name(node)}", spec.instance_name(node), f"node-{node}")
            choices |= dict.fromkeys(spellings, range(node * per_node, (node + 1) * per_node))
        if instance not in choices:
            raise OptionError(
                f'Job {self.name} has no instance "{instance}". Give all, a rank from 0 to {choices["all"][-1]}, '
                f"or a name such as {self.name}-worker-0."
            )
        return choices[instance]

    def log_text(self, follow: bool = False, instance: str = "0") -> Iterator[str]:
        """Yield the log's text in pieces, which need not be whole lines."""
        ranks = self.ranks(instance)
        return logs.log_text(self.records(follow), ranks, prefixed=len(ranks) > 1)

    def logs(self, follow: bool = False, instance: str = "0") -> Iterable[str]:
        """The log's lines: a list, or with `follow` an iterator that ends when the job does."""
        lines = logs.lines(self.log_text(follow, instance))
        return lines if follow else list(lines)

    def events(self) -> list[Event]:
        state = self.state()
        found = [
            (each["time"], each.get("status", "Note"), each["text"])
            for each in self.records()
            if each["kind"] in ("event", "note")
        ]
        if state.ended and not any(reason == state.status for _, reason, _ in found):
            found.append((state.ended, state.status, state.reason))
        return [Event(datetime.fromtimestamp(when, UTC), str(reason), text, self.name) for when, reason, text in found]

    def metrics(self) -> list[dict[str, Any]]:
        """Each `this_job.report(...)` so far, with its `step`, and its `rank` if there are several."""
        has_ranks = self.folder.spec.world_size > 1
        return [
            {"step": each["step"], **({"rank": each["rank"]} if has_ranks else {}), **each["values"]}
            for each in self.records()
            if each["kind"] == "metrics"
        ]

    def result(self) -> Any:
        """Wait, then give the function's return value or a dict of the cell's variables, or raise its error.

        The notebook's variables stay as they are.
        """
        if self.folder.spec.session:
            raise TrainerError(
                f"The variables of job {self.name} are part of session {self.folder.spec.session}, so there is no "
                "copy of them to give. Use wait() and then pull()."
            )
        supervision.claim(self.folder)
        waking.for_job(self.folder)
        self.wait()
        if self.folder.record.work == "function":
            delivery.bring_files(self.folder)
        work, scope = self.folder.record.work, {"__name__": "__main__"}
        brought = variables.Results()
        if work != "command":
            with delivery.reading(self.folder):
                brought = variables.on_a_copy(self.folder, scope, patch_definitions=False)
        scope.update(brought.inputs | brought.values)
        unsent = [*brought.warnings, *brought.losses]
        has_run = self.status is Status.COMPLETE or delivery.lacks_only_results(self.state())
        if work == "function" and RESULT not in brought.values and unsent and has_run:
            raise TrainerError(" ".join(unsent).replace(RESULT, "result") + " Return something else.")
        delivery.require_whole(self.folder, brought)
        if self.status is not Status.COMPLETE and (
            error := delivery.failure(self.folder, self.state(), scope, brought.ledger)
        ):
            raise error
        delivery.report(brought)
        if work == "function":
            delivery.note_arrival(self.folder, brought)
        return brought.values if work == "cell" else brought.values.get(RESULT)

    def files(self) -> list[dict[str, Any]]:
        """The project's files that a remote job has written so far, each with `path`, `bytes` and `is_here`."""
        return written_files.listing(self._lead, self.wait)

    def pull(self, *names: str, files: Sequence[str] = ()) -> None:
        """Bind the variables of a cell that has ended in the notebook: all of them, or only `names`.

        With `files`, bring those files or folders and no others, also while the job runs.
        """
        supervision.claim(self.folder)
        waking.for_job(self.folder)
        if files:
            written = written_files.pull(self._lead, self.wait, [files] if isinstance(files, str) else files)
            console.note(f"Pulled from job {self.name}: {delivery.listing(written) or 'no new files'}.")
            if not names:
                return
        shell, shown = console.shell(), console.LiveText("status")
        began = time.monotonic()
        while (state := self.awaited_state(began)).is_fetching:
            shown.show_status(state.reason)
            time.sleep(POLL_S)
        shown.show("")
        if not state.status.is_final:
            attach = console.command(f"attach {self.name}")
            raise TrainerError(f"Job {self.name} has not ended, so it has no results yet. {attach} waits for it.")
        if self.folder.record.work != "cell" or not shell:
            if names:
                raise OptionError(
                    "Only a notebook can pull variables, and only those of a %%train cell. Use Job.result()."
                )
            written = delivery.bring_files(self.folder)
            console.note(f"Pulled from job {self.name}: {delivery.listing(written) or 'no new files'}.")
            return
        written = [] if names and not self.folder.spec.session else delivery.bring_files(self.folder)
        if not self.folder.results.exists():
            raise delivery.trouble(self.folder, state)
        if state.status is not Status.COMPLETE and not delivery.lacks_only_results(state):
            console.warn(
                f"Job {self.name} did not finish ({state.reason}). These are its variables from when it ended."
            )
        if self.folder.spec.session:
            from ..sessions import fetching  # It starts jobs of its own.

            brought = fetching.bring_results(self, shell.user_ns)
            if names:
                fetching.fetch(names, shell.user_ns)
        else:
            brought = delivery.pull(self.folder, shell.user_ns, names)
        console.note(f"Pulled from job {self.name}: {delivery.listing([*brought.variables, *written]) or 'nothing'}.")
        if not names:
            delivery.require_whole(self.folder, brought)

    def tensorboard(self, *others: "Job") -> TensorBoard:
        """Serve the job's event files and reported metrics from this machine, beside those of `others`."""
        jobs = (self, *others)
        for job in jobs:
            job.state()  # Has someone copy the event files.
        return tensorboards.serve([job.folder for job in jobs])

    def forward(self, port: int, local_port: int = 0, instance: str = "0") -> Tunnel:
        """Lead a loopback port, by default any free one, to that port of an instance, until the job ends."""
        check_port(port)
        node = self.ranks(instance)[0] // self.folder.spec.processes_per_node
        if (status := self.status).is_final:
            raise TrainerError(f"Job {self.name} is {status}, so it has no ports any more. Run it again.")

        carry = partial(self._lead.carry, node, port)
        return Tunnel(f"Port {port} of job {self.name}", carry, local_port, self._lead.is_over)

    def debug(self, rank: int | None = None, local_port: int = 0) -> DebugSession:
        """Start debugpy in a rank, by default the one that waits for it, and lead a loopback port there."""
        return open_session(self._lead, rank, local_port)

    def resume(self) -> None:
        """Let a job go on that waits for a debugger. It does not stop at that `breakpoint()` again."""
        state = self.state()
        if not state.held:
            advice = (
                f"{console.command(f'attach {self.name}')} answers it." if state.question else f"It is {state.status}."
            )
            raise TrainerError(f"Job {self.name} does not wait for a debugger. {advice}")
        try:
            for rank in self.ranks("all"):
                self._lead.order(rank, {"kind": "release", "where": state.held["where"]})
        except OSError as error:
            if not self.status.is_final:  # It may end as soon as its first rank goes on.
                raise TrainerError(f"Job {self.name} could not be told to go on: {error}. Try again.") from None

    def answer(self, question: Message, text: str | None) -> None:
        """Answer the state's `question`; None is the end of input. Raises `OSError` if the job cannot be reached."""
        self._lead.order(question["rank"], {"kind": "answer", "ticket": question["ticket"], "text": text})

    def offer_pdb(self, rank: int) -> None:
        """Have that rank prompt wherever it would wait for a debugger. Raises `OSError` if it is out of reach."""
        self._lead.order(rank, {"kind": "pdb"})

    @property
    def _lead(self) -> LeadCalls:
        return LeadCalls(self.folder, self._backend, self.state)

    def rerun(self, **options: Any) -> "Job":
        """Start the stored cell and inputs again, in the background. `options` replace the job's own, as `gpus=2`."""
        from .submitting import rerun  # It makes a `Job`.

        return rerun.Rerun(self.folder, rerun.checked(options)).start()

    def interrupt(self) -> None:
        """Raise `KeyboardInterrupt` in the job, without waiting. A job that has not started is stopped."""
        stopping.interrupt(self._lead)

    def stop(self) -> None:
        """Interrupt the job, kill it if it goes on, and wait. Its log and its variables so far are kept."""
        if not self.status.is_final:
            stopping.stop(self._lead)

    def kill(self) -> None:
        """End the job at once, without its variables."""
        if not self.status.is_final:
            stopping.kill(self._lead)

    def delete(self, *, here_only: bool = False) -> None:
        """Kill the job if it runs, and remove all that is kept of it; with `here_only`, just its folder."""
        with suppress(DamagedJobError):  # Nothing tells where its instances are.
            self.folder.state()
            if here_only:
                orphans.spare(self.folder.record.id)
            elif not self.folder.record.is_loaded:
                self._remove_instances()
        bindings.forget(self.folder.path)
        if kept := deletions.kept_by(self.folder):
            console.note(f"With job {self.name} go the last copies of what it had deleted: {archives.listing(kept)}.")
        doomed = home.set_aside(self.folder)
        chunks = [path.name for path in JobFolder(doomed).data.glob("*")]
        disk.remove_tree(doomed)
        home.cache().drop_unused(chunks)

    def _remove_instances(self) -> None:
        with suppress(OSError):  # On a full disk, the cell that follows it then says that it was killed.
            self.folder.deleting.touch()
        try:
            stopping.remove(self._removing_lead())
        except BaseException:
            self.folder.deleting.unlink(missing_ok=True)
            raise

    def _removing_lead(self) -> LeadCalls:
        try:
            return self._lead
        except TrainerError as error:
            forget = console.command(f"delete {self.name} --here-only")
            raise TrainerError(f"{error} {forget} removes the job's folder without its backend.") from None
