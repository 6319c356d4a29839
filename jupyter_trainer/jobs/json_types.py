"""The JSON that the server and the kernel give to the browser. A count that cannot be known is None.

`scripts/typescript-types` makes `labextension/src/json_types.ts` from this file.
"""

from typing import Literal, NotRequired, TypedDict

from ..runtime.status import Status


class JobRef(TypedDict):
    """The id tells a job from a later one of the same name."""

    name: str
    id: str


class Summary(JobRef):
    """A job `is_held` while it waits for a debugger. Its `work` is "cell", "function" or "command".

    `sweep` names the sweep of which it is a trial, if any.
    """

    status: Status
    backend: str
    reason: str
    progress: float | None
    is_held: bool
    attempt: int
    work: str
    notebook: str
    sweep: str
    nodes: int
    nproc: int
    gpus: int
    created: str
    created_s: float
    duration_s: float


class GpuUsage(TypedDict):
    load: float | None
    memory: int | None
    memory_total: int | None


class Usage(TypedDict):
    cpu: float | None
    memory: int | None
    gpus: list[GpuUsage]


class Instance(TypedDict):
    name: str
    role: str
    status: Status
    node: str | None
    usage: Usage | None


class Line(TypedDict):
    """The `last` value is text, since JSON has no NaN."""

    name: str
    points: list[tuple[float, float]]
    last: str


class Chart(TypedDict):
    name: str
    lines: list[Line]


class Event(TypedDict):
    time: float
    kind: str
    text: str


class Question(TypedDict):
    """A job waits for a line of input. The answer must name the `ticket`."""

    ticket: str
    text: str
    is_password: bool


class Job(Summary):
    question: Question | None
    is_remote: bool
    image: str | None
    bytes_sent: int
    instances: list[Instance]
    charts: list[Chart]
    chart_hints: list[str]
    loads: list[Chart]
    events: list[Event]


class LogPage(TypedDict):
    """Each line is its number, its rank (None for pip) and its text.

    `matches` counts those up to the page's end and `later` those after it. `next_until` gives the next page.
    """

    lines: list[tuple[int, int | None, str]]
    total: int
    matches: int
    later: NotRequired[int]
    next_until: NotRequired[int]


class WrittenFile(TypedDict):
    path: str
    bytes: int
    is_here: bool


class FilePage(TypedDict):
    """`total` also counts the files for which the page has no room."""

    files: list[WrittenFile]
    total: int


class Fetched(TypedDict):
    """It has `said` the notes and warnings that a cell would have shown."""

    said: list[str]


class RunValues(JobRef):
    """These tell one run from another. Runs with the same `code` have that label, which is None if it is not known."""

    status: Status
    code: str | None
    params: dict[str, str | float | bool | None]
    metrics: dict[str, str | float | bool | None]
    results: dict[str, str | float | bool | None]


class Run(RunValues):
    """`code_differences` names the parts in which its code is not that of the comparison's first run."""

    reason: str
    work: str
    code_differences: list[str]


class Comparison(TypedDict):
    """The `code_note` says whether the runs' code differs. It is empty if that is known to be the same."""

    runs: list[Run]
    code_note: str
    columns: list[tuple[Literal["params", "metrics", "results"], str]]
    charts: list[Chart]
    hints: list[str]


class Change(TypedDict):
    name: str
    before: str
    after: str


class CodeChange(TypedDict):
    """The `lines` are the hunks of a unified diff."""

    part: str
    lines: list[str]


class Difference(TypedDict):
    """This has changed from one job to another. Of the `unrecorded` jobs, only options and the cell are known."""

    options: list[Change]
    inputs: list[Change]
    code: list[CodeChange]
    unrecorded: list[str]


class LaunchConfig(TypedDict):
    name: str


class Debugging(TypedDict):
    """An editor needs these to attach. `elsewhere` is the command for one on another machine."""

    port: int
    launch_config: LaunchConfig
    source_path: str
    elsewhere: str


class Pool(TypedDict):
    resource: str
    total: int | None
    allocated: int | None
    free: int | None


class Counts(TypedDict):
    gpus_total: int | None
    gpus_allocated: int | None
    gpus_free: int | None


class Device(TypedDict):
    index: int
    model: str
    memory_used: int | None
    memory_total: int | None
    load: int | None
    users: list[str]


class Machine(Counts):
    name: str
    address: str
    role: str
    status: str
    gpu_model: str
    pools: list[Pool]
    devices: list[Device]


class Place(Counts):
    place: str
    nodes: list[Machine]
    quotas: list[Pool]
    own_use: int | None
    notes: list[str]


class Warm(TypedDict):
    """These instances wait for a next job."""

    name: str
    backend: str
    nodes: int
    gpus: int
    has: str
    ends_in_s: int


class Kept(TypedDict):
    name: str
    bytes: int
    type: str
    job: str
    obstacle: str
    shared_bytes: int
    shared_with: str


class Session(TypedDict):
    """The `reason` says why it has ended."""

    name: str
    backend: str
    status: Literal["Starting", "Running", "Idle", "Saved", "Lost"]
    reason: str
    gpus: int
    idle_s: float
    kept: list[Kept]


class Listing(TypedDict):
    jobs: list[Summary]
    warm: list[Warm]
    sessions: list[Session]


class TensorBoardLink(TypedDict):
    """A port that starts TensorBoard for a request with this key, even while the kernel is busy."""

    port: int
    key: str


class CardFacts(TypedDict):
    """While a card `is_awaited`, the kernel hears no clicks. If it `is_followed`, its cell shows the log."""

    job: Job
    log: LogPage
    is_awaited: bool
    is_followed: bool
    tensorboard_link: TensorBoardLink | None
    is_deleted: NotRequired[bool]
    outcome: NotRequired[str]
