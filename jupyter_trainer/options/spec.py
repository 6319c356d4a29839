"""`JobSpec`, whose fields are the options. The parsers, the help and the reference all come from it."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from ..errors import OptionError
from . import values as read

_read_text, _read_switch = read.text, read.switch
_BRING_NO_OPTIONS = ("jupyter_trainer.backends.container.", "jupyter_trainer.backends.kubernetes.")
"""These backends are slow to import, and a kernel that does not use them need not."""


@dataclass(frozen=True)
class Option:
    name: str
    """The field of `JobSpec`, or for a backend's own option its key in `JobSpec.extra`."""
    flags: tuple[str, ...]
    metavar: str
    """Empty for a switch."""
    group: str
    help: str
    read: Callable[[Any], Any]
    default: Any
    implies: Callable[[Any], dict[str, Any]] | None = None
    """Gives, from its value, defaults for other options."""
    takes_flags: bool = False
    """Whether its value may begin with a dash."""

    @classmethod
    def of(
        cls, usage: str, help: str, read: Callable[[Any], Any] = _read_text, default: Any = None, **others: Any
    ) -> "Option":
        """Declare a backend's own option. `usage` is such as "--partition NAME", or "--exclusive" for a switch.

        `read` checks one value, and raises `ValueError` with what it needs. A default of `()` makes it repeatable.
        """
        flags, _, metavar = usage.partition(" ")
        name = flags.rpartition("--")[2].replace("-", "_")
        if not metavar:
            read, default = _read_switch, False
        return cls(name, tuple(flags.split("/")), metavar, "Backend", help, read, default, **others)

    @property
    def flag(self) -> str:
        return next(flag for flag in self.flags if flag.startswith("--"))

    @property
    def is_repeatable(self) -> bool:
        return isinstance(self.default, (tuple, dict))

    def parse(self, given: list[Any], where: str = "") -> Any:
        """The value that these occurrences of the option add up to. `where` names a config file."""
        found = []
        for value in given:
            try:
                found.append(self.read(value))
            except ValueError as expected:
                # What was given for these may be a secret.
                shown = "" if self.name in ("env", "secret_env", "notify") else f" {value!r:.80}"
                label = f"{where}: {self.flag[2:]} ={shown}" if where else f"{self.flag}{shown}"
                ending = "" if str(expected).endswith("?") else "."
                raise OptionError(f"{label.removesuffix(' =')} {expected}{ending}") from None
        if isinstance(self.default, dict):
            return {key: value for pair in found for key, value in pair.items()}
        if isinstance(self.default, tuple):
            return tuple(dict.fromkeys(item for one in found for item in (one if isinstance(one, list) else [one])))
        return found[-1]


def _group(group: str) -> Callable[..., Any]:
    def option(usage: str, reader: Callable[[Any], Any], help: str, default: Any = None) -> Any:
        flags, _, metavar = usage.partition(" ")
        default = default if metavar else False
        details = (tuple(flags.split("/")), metavar, group, help, reader, default)
        if isinstance(default, dict):
            return field(default_factory=dict, metadata={"option": details})
        return field(default=default, metadata={"option": details})

    return option


where, sizing, software, files = map(_group, ("Where", "Size", "Software", "Files"))
placement, variables, running, watching = map(_group, ("Placement", "Variables", "Running", "Watching"))
KINDS = ("job", "trainjob", "tfjob", "pytorchjob")


@dataclass(frozen=True)
class Group:
    """The instances of one role, which are the job's nodes from `first` on."""

    role: str
    first: int
    count: int
    gpus: int
    """The number of GPUs of each node in the group."""
    image: str | None


@dataclass(frozen=True)
class JobSpec:
    """All options of one job. Durations are in seconds and sizes in bytes."""

    backend: str = where("-b/--backend NAME", read.backend, "where the job runs", "local")
    profile: str | None = where("--profile NAME", read.text, "use `[profiles.NAME]` of the config files")
    name: str | None = where("--name NAME", read.job_name, "the job's name; one that is taken gets a suffix")
    container_host: str | None = where("--container-host URL", read.text, "the container engine")
    namespace: str | None = where("-n/--namespace NAME", read.text, "the Kubernetes namespace")
    context: str | None = where("--context NAME", read.text, "the kubeconfig context")
    kubeconfig: str | None = where("--kubeconfig FILE", read.path, "the kubeconfig file")
    kind: str = where("--kind KIND", read.one_of(*KINDS), "the Kubernetes object to make", "job")
    runtime: str | None = where("--runtime NAME", read.text, "the training runtime of a TrainJob")

    nodes: int = sizing("--nodes/--workers N", read.at_least(1), "instances, besides a chief and parameter servers", 1)
    nproc: int | str = sizing(
        "--nproc/--nproc-per-node N|gpu", read.processes, "processes per node; `gpu` is one per GPU", 1
    )
    ps: int = sizing("--ps N", read.at_least(0), "parameter servers", 0)
    chief: bool = sizing("--chief", read.switch, "add a chief instance")
    gpus: int | None = sizing("--gpus N", read.at_least(0), "GPUs per worker")
    gpu_resource: str = sizing(
        "--gpu-resource NAME", read.text, "the Kubernetes resource that `--gpus` asks for", "nvidia.com/gpu"
    )
    no_gpu_check: bool = sizing("--no-gpu-check", read.switch, "run even if the GPUs cannot be found")
    cpu: float | None = sizing("--cpu CORES", read.cores, "cores per node")
    memory: int | None = sizing("--memory SIZE", read.size, "memory per node")
    shm: int | None = sizing("--shm/--share-memory SIZE", read.size, "shared memory per node")
    disk: int | None = sizing("--disk SIZE", read.size, "scratch space per node, on Kubernetes")

    image: str | None = software("--image IMAGE", read.text, "the container image")
    worker_image: str | None = software("--worker-image IMAGE", read.text, "the image of the workers")
    ps_image: str | None = software("--ps-image IMAGE", read.text, "the image of the parameter servers")
    image_pull_policy: str | None = software(
        "--image-pull-policy POLICY",
        read.one_of("Always", "IfNotPresent", "Never"),
        "`Always`, `IfNotPresent` or `Never`",
    )
    packages: tuple[str, ...] = software("--packages SPEC", read.package, "a package to install for the job", ())
    requirements: str | None = software(
        "-r/--requirements FILE", read.path, "a pip requirements file, pylock.toml or uv.lock to install"
    )
    env: Mapping[str, str] = software("-e/--env K=V", read.env_pair, "an environment variable", {})
    secret_env: tuple[str, ...] = software(
        "--secret-env K", read.env_name, "pass on this environment variable without storing it", ()
    )

    root: str | None = files("--root PATH", read.path, "the project's folder, within which files travel both ways")
    data: tuple[str, ...] = files("-d/--data SOURCE:PATH[:ro]", read.mount, "mount a claim, folder or volume", ())
    include: tuple[str, ...] = files("--include PATH", read.text, "send this file or folder too", ())
    exclude: tuple[str, ...] = files("--exclude GLOB", read.text, "do not copy these files, either way", ())
    no_send: tuple[str, ...] = files(
        "--no-send GLOB", read.text, "do not send these files, but bring back new ones", ()
    )
    leave: tuple[str, ...] = files(
        "--leave GLOB", read.text, "keep such new files on the host or claim, for later jobs", ()
    )
    working_dir: str | None = files("--working-dir PATH", read.text, "the folder that the job runs in")
    sync_mode: str | None = files("--sync-mode git|rsync", read.one_of("git", "rsync"), "how to fetch code")
    sync_source: str | None = files("--sync-source URL", read.text, "where to fetch code from")
    sync_ref: str | None = files("--sync-ref REF", read.text, "the branch, tag or commit to fetch")
    storage: str | None = files("--storage CLAIM", read.text, "keep inputs and results on this claim")

    runtime_class: str | None = placement("--runtime-class NAME|none", read.text, "the pods' runtime class")
    selector: Mapping[str, str] = placement("--selector K=V", read.pair, "a label that the nodes must have", {})
    toleration: tuple[str, ...] = placement(
        "--toleration TAINT", read.text, "tolerate `KEY[=VALUE][:EFFECT]`, or `all`", ()
    )
    queue: str | None = placement("--queue NAME", read.text, "the Kueue queue")
    priority: str | None = placement("-p/--priority NAME", read.text, "the pods' priority class")
    service_account: str | None = placement("--service-account NAME", read.text, "the pods' service account")
    image_pull_secret: tuple[str, ...] = placement(
        "--image-pull-secret NAME", read.text, "a secret for pulling the image", ()
    )
    label: Mapping[str, str] = placement("-l/--label K=V", read.pair, "a label for the job and its pods", {})
    annotation: Mapping[str, str] = placement(
        "-a/--annotation K=V", read.pair, "an annotation for the job and its pods", {}
    )
    pod_patch: str | None = placement("--pod-patch FILE", read.path, "YAML to merge into the pod template")

    inputs: tuple[str, ...] = variables("--in A,B", read.variables, "send these variables too", ())
    outputs: tuple[str, ...] = variables("--out A,B", read.variables, "bring back only these variables", ())
    scatter: tuple[str, ...] = variables("--scatter A,B", read.variables, "give each rank one part of these", ())
    gather: tuple[str, ...] = variables("--gather A,B", read.variables, "join all ranks' values of these", ())
    no_return: bool = variables("--no-return", read.switch, "bring back no variables")
    session: str | None = variables(
        "--session NAME|none", read.session_name, "run in that session's processes, where large values stay"
    )
    keep_above: int = variables(
        "--keep-above SIZE", read.size, "in a session, a new value that is larger stays there", 64 << 20
    )

    background: bool = running("--background", read.switch, "return at once; `%train pull` brings the results")
    bind_as: str | None = running("--as VAR", read.variable, "bind the `Job` to this variable")
    dry_run: bool = running("--dry-run", read.switch, "show what would be sent, and start nothing")
    timeout: float | None = running("--timeout DURATION", read.time_limit, "fail the job when it has run this long")
    start_timeout: float = running(
        "--start-timeout DURATION", read.time_limit, "fail the job if it has not started by then", 1800
    )
    hold: float | None = running(
        "--hold DURATION",
        read.duration,
        "how long a remote job's results wait to be fetched: 12h; on Kubernetes, a week in a pod without GPUs",
    )
    keep_instances: bool = running("--keep-instances", read.switch, "leave ended containers or pods until `delete`")
    retries: int = running("--retries N", read.at_least(0), "start the job again after a lost or evicted instance", 0)
    keep_warm: float | None = running(
        "--keep-warm DURATION",
        read.duration,
        "keep instances for the next job: 5m on the local backend, else 0; how long a session may idle: 30m",
    )
    home_size: int = running("--home-size SIZE", read.size, "the cap on stored jobs' data", 10**10)
    store_size: int = running("--store-size SIZE", read.size, "the most that the data store may hold", 10**10)
    sweep: Mapping[str, str] = running("--sweep NAME=PYTHON_LIST", read.pair, "run once per value", {})
    max_parallel: int | None = running("--max-parallel N", read.at_least(1), "trials of a sweep at a time")
    notify: str | None = running("--notify URL", read.secret_url, "post a notice there when the job or sweep ends")

    tensorboard: bool = watching("--tensorboard", read.switch, "start TensorBoard with the job, and show its address")
    logdir: str | None = watching("--logdir PATH", read.text, "where the job writes event files")
    debug: bool = watching("--debug", read.switch, "wait for a debugger before the first line")
    debug_on_error: bool = watching("--debug-on-error", read.switch, "keep a failed job for a debugger")
    debug_rank: int = watching("--debug-rank N", read.at_least(0), "the rank to debug", 0)
    debug_timeout: float = watching(
        "--debug-timeout DURATION", read.time_limit, "how long a job waits for a debugger", 600
    )

    extra: Mapping[str, Any] = field(default_factory=dict)
    """The backends' own options that were given, by name."""

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "JobSpec":
        """Make one from options by name, as `chosen` gives them."""
        fields = {name: value for name, value in options.items() if name in OPTIONS}
        extra = {name: value for name, value in options.items() if name not in OPTIONS}
        for name, value in extra.items():
            if implies := all_options()[name].implies:
                fields = implies(value) | fields
        return cls(**fields, extra=extra)

    def __post_init__(self) -> None:
        if self.outputs and self.no_return:
            raise OptionError("--out names variables to bring back, and --no-return brings none. Drop one of them.")
        if self.nproc == "gpu" and not self.gpus:
            raise OptionError("--nproc gpu starts one process per GPU, so it needs --gpus N.")
        if self.debug_rank >= self.world_size:
            raise OptionError(
                f"--debug-rank {self.debug_rank} is no rank of this job. Give one from 0 to {self.world_size - 1}."
            )
        if self.has_roles and self.processes_per_node > 1:
            raise OptionError("TF_CONFIG gives each instance one process, which uses all its GPUs. Drop --nproc.")
        if bool(self.sync_mode) != bool(self.sync_source) or (self.sync_ref and self.sync_mode != "git"):
            raise OptionError("--sync-mode and --sync-source go together, and --sync-ref needs --sync-mode git.")
        if both := sorted(set(self.env) & set(self.secret_env)):
            raise OptionError(f"{both[0]} is given to both --env and --secret-env. Drop one of them.")

    @property
    def processes_per_node(self) -> int:
        return self.nproc if isinstance(self.nproc, int) else self.gpus or 1

    @property
    def unsent(self) -> tuple[str, ...]:
        """The patterns of the files that stay at home."""
        return self.exclude + self.no_send

    @property
    def named_runtime_class(self) -> str | None:
        """`--runtime-class none` only turns off the automatic one."""
        return None if self.runtime_class == "none" else self.runtime_class

    @property
    def has_roles(self) -> bool:
        """Whether its processes get a `TF_CONFIG`."""
        return bool(self.ps or self.chief or self.kind == "tfjob")

    @property
    def groups(self) -> list[Group]:
        """The roles in the order of their nodes, so that node 0 has the results. Only workers get GPUs."""
        image, first = self.worker_image or self.image, int(self.chief)
        groups = [
            Group("chief", 0, first, 0, image),
            Group("worker", first, self.nodes, self.gpus or 0, image),
            Group("ps", first + self.nodes, self.ps, 0, self.ps_image or self.image),
        ]
        return [group for group in groups if group.count]

    @property
    def size(self) -> int:
        """The number of instances, of all roles."""
        return self.chief + self.nodes + self.ps

    @property
    def world_size(self) -> int:
        return self.size * self.processes_per_node

    @property
    def total_gpus(self) -> int:
        """The number of GPUs that it asks for, on all its workers."""
        return self.nodes * (self.gpus or 0)

    def group_of(self, node: int) -> Group:
        return next(group for group in reversed(self.groups) if group.first <= node)

    def instance_name(self, node: int) -> str:
        """Such as "ps-0"."""
        return f"{self.group_of(node).role}-{node - self.group_of(node).first}"

    def chosen(self) -> dict[str, Any]:
        """The options that differ from their defaults, by name. They get stored and shown, so `notify` is left out."""
        ours = {name: getattr(self, name) for name, option in OPTIONS.items() if getattr(self, name) != option.default}
        ours.pop("notify", None)
        for name, value in self.extra.items():  # What one implies must not come back in place of a default.
            implied = implies(value) if (implies := all_options()[name].implies) else {}
            ours |= {other: getattr(self, other) for other in implied}
        return ours | {name: value for name, value in self.extra.items() if value != all_options()[name].default}


OPTIONS = {each.name: Option(each.name, *each.metadata["option"]) for each in fields(JobSpec) if each.metadata}
"""The options that are fields of `JobSpec`, by name."""


def names_in(*groups: str) -> frozenset[str]:
    return frozenset(name for name, option in OPTIONS.items() if option.group in groups)


@cache
def backend_entry_points() -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group="jupyter_trainer.backends")}


@cache
def all_options() -> dict[str, Option]:
    """Return `OPTIONS` and the options that the installed backends bring. Several may bring the same one."""
    table = dict(OPTIONS)
    for entry in backend_entry_points().values():
        if entry.module.startswith(_BRING_NO_OPTIONS):
            continue
        try:
            brought: list[Option] = list(entry.load().options)
        except Exception:  # Whoever asks for that backend is told.
            logging.getLogger(__name__).debug("The backend %s cannot be loaded.", entry.name, exc_info=True)
            continue
        taken = {flag for option in table.values() for flag in option.flags}
        table |= {each.name: each for each in brought if each.name not in table and taken.isdisjoint(each.flags)}
    return table


def checked_options(**given: Any) -> dict[str, Any]:
    """Check options from Python as if they were on a magic's line. Those that are None are left out."""
    found = {}
    for name, value in given.items():
        if isinstance(value, dict):
            value = [f"{key}={item}" for key, item in value.items()]
        if value is not None:
            found[name] = all_options()[name].parse(list(value) if isinstance(value, (list, tuple)) else [value])
    return found
