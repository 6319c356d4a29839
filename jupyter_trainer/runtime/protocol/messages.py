"""The messages between the notebook, a lead, its nodes and their ranks. On the wire, each is JSON with a `kind`.

A worker serves only its own release, so messages may change freely between releases. The records of the log are in
`folder/journal.py`, and the frames within a transfer or a tunnel are private to its module.
"""

from __future__ import annotations

import dataclasses
from dataclasses import field
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from ..folder.layout import from_fields
from .wire import Message

if TYPE_CHECKING:
    from dataclasses import dataclass
else:
    # Every worker and rank imports this, and making each class's other methods takes longer than a short job.
    dataclass = partial(dataclasses.dataclass, eq=False, repr=False)


class Typed:
    kind: ClassVar[str]

    def __init_subclass__(cls, kind: str = "") -> None:
        if kind:
            cls.kind = kind
            _CLASSES[kind] = cls

    def encode(self) -> Message:
        return {"kind": self.kind, **vars(self)}


_CLASSES: dict[str, type[Typed]] = {}


def decode(message: Message) -> Typed | None:
    """Turn a message into its class. Returns None if it is a record for the journal."""
    cls = _CLASSES.get(message.get("kind", ""))
    return from_fields(message, cls) if cls else None


# From the notebook to the first worker. Each is answered with an empty message, unless it says otherwise.


@dataclass
class Enter(Typed, kind="enter"):
    """The channel's further requests are about that job. Without this, they are about the worker's own folder.

    A worker that lacks the job queues it, if this brings it: in an archive as the body, or as a `folder`.
    """

    job: str
    folder: str = ""
    """The job's own, if the worker is on the notebook's machine."""
    environments: list[dict[str, str]] = field(default_factory=list)
    """A local job's environment variables, for each node."""


@dataclass
class Save(Typed, kind="save"):
    """Have a session write its variables out. The first worker passes it on to its members, and each to its ranks.

    Answered with `is_busy` until a body describes the variables, or a `problem` says why there are none.
    """

    folder: str = ""
    """Where rank 0 is to write them. The first worker fills it in."""


@dataclass
class Renew(Typed, kind="renew"):
    """Have an idle session wait for a cell that is about to come. It answers whether it `is_closing` already."""


@dataclass
class Drop(Typed, kind="drop"):
    """Kill the job, and keep nothing of it. Answered once it has ended."""


@dataclass
class Interrupt(Typed, kind="interrupt"):
    """Raise `KeyboardInterrupt` in the ranks. The lead passes it on to its nodes."""


@dataclass
class Stop(Typed, kind="stop"):
    """Interrupt the ranks, and kill those that go on."""

    failure: str = ""
    """Why the job has failed, if it is not the user who stops it."""


@dataclass
class Kill(Typed, kind="kill"):
    """End the ranks at once. The lead passes it on to its nodes."""

    even_if_saving: bool = False


@dataclass
class Sync(Typed, kind="sync"):
    """Wait a moment for a newer state, or for more of the journal. Answered with `News`."""

    lead: str
    """The id of the lead whose journal `offset` points into."""
    offset: int
    version: int
    """The version of the state that the caller has."""
    collects: bool
    """Whether the caller will take the results, so that the worker stays for it and sends them unasked."""
    lingers: bool = False
    """Whether the lead is to give a job that has only just begun a moment to end, before it answers."""
    may_offer_files: bool = False
    """Whether the caller has the project's files, and has no channel open for them."""


@dataclass
class News(Typed, kind="news"):
    """The lead's state. The body is the next part of its journal."""

    lead: str = ""
    state: dict[str, Any] = field(default_factory=dict)
    version: int = -1
    is_behind: bool = False
    has_payload: bool = False
    has_checkpoints: bool = False
    has_event_files: bool = False
    brings_results: bool = False
    """Whether a message from `transfer.send_results` follows."""
    wants_files: bool = False
    """Whether the job waits for an `OfferFiles`."""
    now: float = 0
    """The time by the lead's clock, which the times in its state go by."""


@dataclass
class Put(Typed, kind="put"):
    """A transfer of the payload follows; for a later `attempt`, one of the checkpoints comes first."""

    attempt: int = 0


@dataclass
class Get(Typed, kind="get"):
    """Answered with a transfer of the job's files. With `payload`, not before that has arrived."""

    payload: bool = False


@dataclass
class GetCheckpoints(Typed, kind="checkpoints"):
    """Answered with a transfer of the checkpoints."""


@dataclass
class GetEventFiles(Typed, kind="events"):
    """Answered with a sync of the event files."""


@dataclass
class GetWritten(Typed, kind="written"):
    """Answered with the size and date of each file that the job has written so far, or with `is_over`.

    With an `archive`, it is answered with a sync of that, which has the files of those `names`.
    """

    names: list[str] = field(default_factory=list)
    archive: str = ""


@dataclass
class GetLeft(Typed, kind="left"):
    """Answered with a sync of those files that `--leave` has kept. Their names go by that `folder` among them."""

    folder: str
    names: list[str]


@dataclass
class GetCell(Typed, kind="cell"):
    """Answered with the cell's source as the body."""


@dataclass
class Source(Typed, kind="source"):
    """Where a node will offer the payload to others. Answered with where it is to fetch that itself."""

    host: str = ""
    port: int = 0


@dataclass
class OfferFiles(Typed, kind="files"):
    """From now on, the lead asks on this channel, with the requests below. Other nodes ask the lead so."""


@dataclass
class GetEntries(Typed, kind="entries"):
    """Answered with a listing of that folder and some near it as the body, or with a `problem`."""

    folder: str


@dataclass
class GetFiles(Typed, kind="fetch"):
    """Answered with archives of those files of the project, or with a `problem`."""

    names: list[str]


@dataclass
class GetDistributions(Typed, kind="distributions"):
    """Answered as `GetFiles` is, with an archive for each distribution that the `machine` lacks."""

    part: str
    """One of: "all" that the plan needs; only the notebook's "own", which are from no index; or "pip"."""
    machine: dict[str, Any]
    present: dict[str, list[str]]
    """For each distribution that the job has, its version and then its requirements."""
    build: dict[str, Any] | None = None
    patience_s: float | None = None


@dataclass
class GetFromHub(Typed, kind="hub"):
    """Answered as `GetFiles` is, with what one of the notebook's Hugging Face caches has of a repository.

    A rank sends it to its worker, with the folder to put that `into`.
    """

    cache: str
    name: str
    patience_s: float | None = None
    """How long to wait for the notebook, if not as long as for a file of the project."""
    into: str = ""


AskNotebook = GetFiles | GetDistributions | GetFromHub


@dataclass
class Release(Typed, kind="release"):
    """All that was needed has arrived, and the worker may forget it."""


@dataclass
class Forward(Typed, kind="forward"):
    """From now on, the channel carries a connection to that port."""

    node: int
    port: int


@dataclass
class ToRank(Typed, kind="order"):
    """Pass `order` to the rank that it names. `rank/debug_waits.py` has the orders that ranks take."""

    order: dict[str, Any]


# To a holder, from a first worker or the notebook.


@dataclass
class GetRoom(Typed, kind="room"):
    """Answered with the `bytes` that the holder can still take."""


@dataclass
class Deposit(Typed, kind="deposit"):
    """A sync of a worker's files follows, and then one for each of its `checkpoints`.

    The holder says when it has them all, the worker that it leaves, and the holder that it has taken over.
    """

    job: str
    version: str
    secret: str
    """The job's, masked with the holder's."""
    status: str
    reason: str
    checkpoints: dict[str, int]
    """The size of each such folder, by its path."""


@dataclass
class Locate(Typed, kind="locate"):
    """Answered with the `Location` of that job's deposit."""

    job: str


@dataclass
class Location(Typed, kind="location"):
    """The port on the holder's loopback at which a deposit is handed over, or 0; and how its worker has ended."""

    port: int = 0
    status: str = ""
    reason: str = ""


@dataclass
class Dismiss(Typed, kind="dismiss"):
    """The worker ends, and has nothing to deposit."""


# From a lead to its nodes, besides `Interrupt`, `Kill` and `ToRank`.


@dataclass
class Start(Typed, kind="start"):
    master_port: int
    addresses: list[str]
    attempt: int


@dataclass
class NextJob(Typed, kind="next"):
    """From a node to a session's rank: run the job that `env` describes."""

    env: dict[str, str]
    folder: str
    packages: str
    """The folder of the virtual environment that has the job's `--packages`."""


@dataclass
class Terminate(Typed, kind="terminate"):
    """Send the ranks SIGTERM. With `or_interrupt`, one that does not handle it is interrupted instead."""

    or_interrupt: bool


@dataclass
class Dial(Typed, kind="dial"):
    """Call the lead with an `Answer`, and carry a connection to that port."""

    ticket: str
    port: int


@dataclass
class Leave(Typed, kind="leave"):
    """The job needs this node no more, or the session this rank. A node sends it when it has nothing more to say."""


# From the other workers to the first, and to a job's lead there.


@dataclass
class Member(Typed, kind="member"):
    """This worker will take part in each `Enter` and `Save` that it is sent, and answer when it is free again."""


@dataclass
class PutWritten(Typed, kind="node's files"):
    """A transfer follows, of the archive of the files that a node has written."""


@dataclass
class Answer(Typed, kind="answer"):
    ticket: str


@dataclass
class NodeEvent(Typed):
    node: int


class Joined(NodeEvent, kind="joined"):
    """From now on, the channel carries the node's events and records, and the lead's orders."""


@dataclass
class Ready(NodeEvent, kind="ready"):
    host: str
    address: str
    is_early: bool = False
    """Whether chunks of its payload are still to come. Its ranks may then begin to load, but the job does not begin."""


class Installed(NodeEvent, kind="installed"):
    """The node has the job's packages."""


class Delivered(NodeEvent, kind="delivered"):
    """The lead's own node has all of its payload."""


@dataclass
class Unfit(NodeEvent, kind="unfit"):
    """The node cannot go on."""

    problem: str


class Terminated(NodeEvent, kind="terminated"):
    """The node's worker has been told to end."""


class Lost(NodeEvent, kind="lost"):
    """The node's connection has ended."""


@dataclass
class Exited(NodeEvent, kind="exited"):
    """A rank's process is gone."""

    rank: int
    code: int
    is_crash: bool
    out_of_memory: str | None
    is_loss: bool = False
    """Whether a session was to keep it."""


class Finished(NodeEvent, kind="finished"):
    """All of the node's ranks are gone, and its files are packed."""


# From a rank to its worker, which passes all but the first four on to the lead.


@dataclass(kw_only=True)
class RankEvent(Typed):
    """`link.tell` fills in the rank, and the worker the node."""

    rank: int = 0
    node: int = 0


class Lifeline(RankEvent, kind="lifeline"):
    """From now on, the channel carries the rank's orders. It ends only when the worker does."""


@dataclass
class AboutFile(RankEvent, kind="file"):
    """The rank is about to use a path in the project. `worker/files/unsent.py` has the actions, and answers."""

    action: str
    path: str
    follows: bool
    """Whether a link at the path's end is followed."""


@dataclass
class Writer(RankEvent, kind="writer"):
    """The rank is about to write event files there."""

    folder: str


@dataclass
class Saved(RankEvent, kind="saved"):
    """Nothing more is to come from the rank in this job, or for this `Save`."""

    has_values: bool = False
    """Whether a session's rank has variables. Even small ones may be nowhere else, if their kernel has ended."""
    size: int = 0
    """The bytes of its variables."""
    problem: str = ""
    """Why a `Save` has failed."""


@dataclass
class Ended(RankEvent, kind="ended"):
    """The rank's code is over. If that has raised `error`, the body is the pickled exception."""

    error: dict[str, Any] | None = None
    problem: str = ""
    is_clean_exit: bool = False
    failed_device: str = ""
    """Which device a session's rank can no longer use, and why."""


@dataclass
class Disk(RankEvent, kind="disk"):
    """Rank 0 waits for room for its results, or has found it."""

    is_full: bool


@dataclass
class Pickling(RankEvent, kind="pickling"):
    """Rank 0 has been in the pickling code of one object for some seconds; or, without `what`, has got past it."""

    what: str


class DebugEvent(RankEvent):
    pass


@dataclass
class Held(DebugEvent, kind="held"):
    """The rank waits for a debugger. `why` is "start", "breakpoint" or "error"."""

    why: str
    where: str
    is_in_pdb: bool = False


@dataclass
class Unheld(DebugEvent, kind="unheld"):
    is_late: bool


@dataclass
class Listening(DebugEvent, kind="listening"):
    """debugpy has started, or could not. `facts` are as in `State.debuggers`."""

    facts: dict[str, Any]


class Attached(DebugEvent, kind="attached"):
    pass


class Detached(DebugEvent, kind="detached"):
    pass


@dataclass
class Asks(DebugEvent, kind="asks"):
    """The rank waits for a line from the user. `number` counts its questions, and is None for pdb's prompt."""

    ticket: str
    text: str
    is_password: bool
    number: int | None


class Answered(DebugEvent, kind="answered"):
    """The rank no longer waits for that line."""


class ShowsError(DebugEvent, kind="failed"):
    """The rank shows its exception to the debugger."""
