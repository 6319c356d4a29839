"""The Docker and Podman backend, which runs each node as a container."""

import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import Any

from ... import console
from ...errors import OptionError, TrainerError, root_cause
from ...jobs.folder import JobFolder
from ...runtime.folder.layout import load, load_if_there, save
from ...runtime.folder.plan import Plan, Project
from ...runtime.protocol.wire import Stream
from ...runtime.worker.files.workdir import describe_out_of_memory
from ...version import __version__
from .. import environment, gpus, orphans, remote
from ..base import MASK, Backend, Finding, Observation
from ..capacity import Capacity
from ..instance_layout import InstanceLayout
from ..local import claimed_gpus
from . import earlier_release, engines, package_volume, podman, requests
from .engines import Address, Engine
from .stream import ExecStream

_NO_GPU = re.compile(r"device driver|nvidia|CDI", re.IGNORECASE)
_GPU_ADVICE = (
    "Install the NVIDIA Container Toolkit on the engine's machine; Podman also needs `nvidia-ctk cdi generate`."
)


class EngineError(TrainerError):
    """The engine has answered with an error."""

    is_missing = False


@contextmanager
def _asking(engine: Engine, *, is_quick: bool = False) -> Iterator[Any]:
    import docker

    try:
        yield engine.quick_api if is_quick else engine.api
    except docker.errors.APIError as error:
        refusal = EngineError(f"{engine.title} says: {error.explanation}")
        refusal.is_missing = error.status_code == 404
        raise refusal from None
    except (docker.errors.DockerException, OSError) as error:
        raise TrainerError(f"{engine.title} does not answer: {root_cause(error)}.") from None


class ContainerBackend(Backend):
    honours = remote.HONOURS | {"container_host"}

    def _find_engine(self) -> Engine:
        """Find the engine that the options lead to now. A job that has started keeps its own, in `_engine`."""
        return engines.find(self.spec.backend, self.spec.container_host)

    def _image(self, node: int = 0) -> str:
        return self.spec.group_of(node).image or remote.DEFAULT_IMAGE

    @cached_property
    def layout(self) -> InstanceLayout:
        working_dir = remote.working_dir(self.spec, self.notebook_folder)
        return InstanceLayout(
            working_dir=working_dir,
            disposable_mounts=("/",),
            keeps_files=True,
            starts_early=True,
            gpu_advice=_GPU_ADVICE,
        )

    def review(self, also_noted: frozenset[str] = frozenset()) -> list[str]:
        remote.review_working_dir(self.spec)
        return super().review(also_noted)

    def render(self, name: str) -> list[dict[str, Any]]:
        host, job_id = requests.Host(is_podman=self.spec.backend == "podman"), "000000"
        secrets = {"SecretEnv": dict.fromkeys(self.spec.secret_env, MASK)} if self.spec.secret_env else {}
        return [
            {
                "Name": requests.container_name(self.spec, name, job_id, node),
                **requests.container(self.spec, name, job_id, node, host),
                **secrets,
            }
            for node in range(self.spec.size)
        ]

    def start(self, folder: JobFolder, secrets: dict[str, str]) -> None:
        spec, job_id = self.spec, folder.record.id
        engine = self._find_engine()
        host = _host(engine, self.notebook_folder)
        self._check_volumes(engine)
        for image in dict.fromkeys(map(self._image, range(spec.size))):
            self._pull(engine, image, folder)
        save(_handle(folder), engine.address)
        if spec.size > 1:
            labels = {remote.ID_LABEL: job_id, remote.HOME_LABEL: orphans.home_mark()}
            with _asking(engine) as api:
                api.create_network(requests.network_name(job_id), driver="bridge", labels=labels)
        self._create(engine, host, folder, range(spec.size), secrets)

    def _create(
        self, engine: Engine, host: requests.Host, folder: JobFolder, nodes: Iterable[int], secrets: dict[str, str]
    ) -> None:
        spec, plan = self.spec, load(folder.plan, Plan)
        folders = [remote.SCRATCH, *([] if spec.working_dir else _project_folders(plan))]
        packages = package_volume.take() if plan.requirements or plan.is_pool else ""
        folders += [self.layout.packages] if packages else []
        boot = requests.boot_archive(remote.boot_files(folder, secrets), folders)
        for node in nodes:
            request = partial(requests.container, spec, folder.name, folder.record.id, node, host, packages=packages)
            try:
                self._run(engine, folder, node, request(), boot)
            except EngineError as error:
                if remote.NO_PYTHON.search(str(error)):
                    raise TrainerError(remote.no_python(self._image(node))) from None
                if not (spec.gpus and _NO_GPU.search(str(error))):
                    raise
                if not spec.no_gpu_check:
                    raise TrainerError(
                        f"The job cannot have its GPUs. {error}. {_GPU_ADVICE} To run without them, add --no-gpu-check."
                    ) from None
                self._run(engine, folder, node, request(with_gpus=False), boot)

    def replace(self, folder: JobFolder) -> bool:
        """Start a container that has stopped again, with its files, and make one that is gone anew."""
        if not (engine := _engine(folder)):
            return False
        states = [
            (_lookup(engine, "inspect_container", _name(folder, node)) or {}).get("State")
            for node in range(self.spec.size)
        ]
        if any(state and state["Status"] == "removing" for state in states):
            raise TrainerError("A container is still being removed.")
        gone = [node for node, state in enumerate(states) if not state]
        # One that was never started may lack its files.
        if not any(states) or any(state and state["Status"] == "created" for state in states):
            return False
        secrets = environment.recall(folder) if gone else {}
        for node, state in enumerate(states):
            # One that has left in order is needed only if the whole job is to run again.
            if state and not state["Running"] and (state["ExitCode"] or 0 in gone):
                with _asking(engine) as api:
                    api.start(_name(folder, node))
        self._create(engine, _host(engine, self.notebook_folder), folder, gone, secrets)
        return True

    def _run(self, engine: Engine, folder: JobFolder, node: int, request: dict[str, Any], boot: bytes) -> None:
        request["Labels"][remote.HOME_LABEL] = orphans.home_mark()
        with _asking(engine) as api:
            has_gpus = "DeviceRequests" in request["HostConfig"]
            if has_gpus and engine.is_podman and not podman.takes_gpu_requests(engine.version):
                made = podman.create_container(api, request, _name(folder, node))
            else:
                made = api.create_container_from_config(request, _name(folder, node))["Id"]
            try:
                _copy_in(api, made, boot)
                api.start(made)
            except BaseException:
                api.remove_container(made, v=True, force=True)
                raise

    def _check_volumes(self, engine: Engine) -> None:
        """Refuse a `--data` volume that does not exist, as the engine would make an empty one of a misspelt name."""
        for mount in remote.mounts(self.spec):
            if not remote.is_host_path(mount.source) and not _lookup(engine, "inspect_volume", mount.source):
                raise OptionError(
                    f"--data {mount.source}: {engine.title} has no volume of that name. For a folder, "
                    f'write "./{mount.source}".'
                )

    def _pull(self, engine: Engine, image: str, folder: JobFolder) -> None:
        policy = self.spec.image_pull_policy
        if policy != "Always" and _lookup(engine, "inspect_image", image):
            return
        if policy == "Never":
            raise TrainerError(
                f"{engine.title} lacks the image {image}, and --image-pull-policy is Never. Pull it first."
            )
        shown, layers = console.LiveText("status"), dict[str, tuple[int, int]]()
        shown.show(f"Pulling {image}", lasting=True)
        try:
            with _asking(engine) as api:
                for event in api.pull(image, stream=True, decode=True):
                    if folder.end_request.exists():
                        raise TrainerError(f"The pull of {image} was interrupted.")
                    if "error" in event:
                        raise EngineError(f"{engine.title} says: {event['error']}")
                    detail = event.get("progressDetail") or {}
                    if event.get("status") == "Downloading" and detail.get("total"):
                        layers[event["id"]] = (detail.get("current", 0), detail["total"])
                        shown.show_status(
                            f"Pulling {image} {console.progress_bar(*map(sum, zip(*layers.values(), strict=True)))}"
                        )
        except EngineError as error:
            raise TrainerError(
                f"The image {image} cannot be pulled. {error}. Check --image, and log in to its registry."
            ) from None
        shown.show(f"Pulled {image}.", lasting=True)

    def inspect(self, folder: JobFolder) -> Observation:
        if not (engine := _engine(folder)):
            return Observation(is_over=True, failure="The job has no containers. Run it again.")
        observation = Observation()
        for node in range(self.spec.size):
            name = _name(folder, node)
            facts = _lookup(engine, "inspect_container", name) or {}
            state = facts.get("State")
            is_running = bool(state and state["Running"])
            observation.gpus += len(_gpus_of(facts["Config"]["Labels"])) if is_running else 0
            if node == 0:
                observation.is_up, observation.is_over = is_running, not is_running
                observation.outcome = remote.outcome(state["ExitCode"]) if state and not is_running else None
            if state is None:
                failure = f"The container {name} was removed. Run the job again."
            elif is_running or remote.outcome(state["ExitCode"]):
                continue
            elif state.get("OOMKilled"):
                failure = describe_out_of_memory(remote.size_text(self.spec.memory))
            else:
                with _asking(engine) as api:
                    log = api.logs(name, tail=5).decode(errors="replace")
                failure = remote.ended_early(f"The container {name}", state["ExitCode"], log)
            observation.failure = observation.failure or failure
        return observation

    def revive(self, folder: JobFolder) -> bool:
        """Start the first container again, as a stopped one still has its files."""
        if engine := _engine(folder):
            with suppress(EngineError), _asking(engine) as api:  # The container is gone.
                if folder.record.release != __version__:
                    _copy_in(
                        api, _name(folder, 0), requests.boot_archive({"runtime.zip": earlier_release.runtime()}, [])
                    )
                api.start(_name(folder, 0))
                return True
        return False

    def introduce(self, folder: JobFolder, other: JobFolder) -> str | None:
        """Connect the first container of `other` to this job's network. Only a job of several nodes has one."""
        if self.spec.size == 1 or not (engine := _engine(folder)):
            return None
        # It may have joined before a reconnect.
        with suppress(EngineError), _asking(engine) as api:
            api.connect_container_to_network(_name(other, 0), requests.network_name(folder.record.id))
        return _name(other, 0)

    def connect(self, folder: JobFolder) -> Stream:
        if not (engine := _engine(folder)):
            raise ConnectionError("the job has no containers")
        with _asking(engine, is_quick=True) as api:
            return ExecStream(api, _name(folder, 0), remote.PORT, on_silence=engine.drop_idle_connections)

    def remove(self, folder: JobFolder) -> None:
        if engine := _engine(folder):
            _remove_labelled(engine, folder.record.id, has_network=self.spec.size > 1)
            remote.drop_handle(folder, _handle(folder))

    def labelled_jobs(self, mark: str) -> set[str]:
        ours = {"label": f"{remote.HOME_LABEL}={mark}"}
        engine = self._find_engine()
        found = [*_insist(engine, "containers", all=True, filters=ours), *_insist(engine, "networks", filters=ours)]
        return {each["Labels"][remote.ID_LABEL] for each in found}

    def remove_labelled(self, job_id: str) -> None:
        _remove_labelled(self._find_engine(), job_id, has_network=True)

    def tidy(self, older_than_s: float) -> bool:
        if package_volume.was_used_within(older_than_s):
            return True
        try:
            _lookup(self._find_engine(), "remove_volume", package_volume.name())
        except EngineError:  # A container has it.
            return True
        return False

    def volumes(self) -> list[dict[str, Any]]:
        with _asking(self._find_engine()) as api:
            found = [{"name": each["Name"], "driver": each["Driver"]} for each in api.volumes()["Volumes"] or ()]
        return [each for each in found if not each["name"].startswith(package_volume.PREFIX)]

    def place(self) -> str:
        return self._find_engine().address.url

    def capacity(self) -> Capacity:
        engine = self._find_engine()
        if not engine.is_here:
            return Capacity(engine.title, None, ["An engine does not tell its GPUs. Run nvidia-smi on its machine."])
        running = _insist(engine, "containers", filters={"label": requests.GPUS_LABEL})
        held = {index: f"job {each['Names'][0].lstrip('/')}" for each in running for index in _gpus_of(each["Labels"])}
        return gpus.capacity(claimed_gpus() | held)

    def check(self) -> list[Finding]:
        engine = self._find_engine()
        presence = "is there" if _lookup(engine, "inspect_image", self._image()) else "will be pulled by the first job"
        return [Finding(f"{engine.title} ({engine.address.origin})"), Finding(f"{self._image()} {presence}")]


def _remove_labelled(engine: Engine, job_id: str, *, has_network: bool) -> None:
    containers = _insist(engine, "containers", all=True, filters={"label": f"{remote.ID_LABEL}={job_id}"})
    for each in containers:
        # All stop, even if one cannot be removed. And Podman's forced removal would wait ten seconds first.
        with suppress(EngineError), _asking(engine) as api:
            api.kill(each["Id"])
    for each in containers:
        _insist(engine, "remove_container", each["Id"], v=True, force=True)
    if has_network:
        network = requests.network_name(job_id)
        for guest in (_insist(engine, "inspect_network", network) or {}).get("Containers") or ():
            with suppress(EngineError), _asking(engine) as api:  # It has left by itself.
                api.disconnect_container_from_network(guest, network, force=True)
        _insist(engine, "remove_network", network)


def _gpus_of(labels: dict[str, str]) -> list[int]:
    return [int(index) for index in labels.get(requests.GPUS_LABEL, "").split()]


def _copy_in(api: Any, container: str, archive: bytes) -> None:
    """Copy an archive in, with retries: a busy Podman 4.3 now and then loses the pipe to its own unpacker."""
    import docker

    for tries_left in (2, 1, 0):
        try:
            api.put_archive(container, "/", archive)
            return
        except docker.errors.APIError as error:
            if not tries_left or "broken pipe" not in str(error):
                raise


def _lookup(engine: Engine, method: str, *names: str, **options: Any) -> Any:
    """Call a method of the engine's API. Returns None if the call names an object that does not exist."""
    try:
        with _asking(engine, is_quick=method.startswith("inspect")) as api:
            return getattr(api, method)(*names, **options)
    except EngineError as error:
        if names and (error.is_missing or "already in progress" in str(error)):
            return None
        raise


def _insist(engine: Engine, method: str, *names: str, **options: Any) -> Any:
    """Retry `_lookup` for a moment, as Podman may fail to list, inspect or remove while any container exits."""
    patience = time.monotonic() + 3
    while True:
        try:
            return _lookup(engine, method, *names, **options)
        except EngineError:
            if time.monotonic() > patience:
                raise
            time.sleep(0.2)


def _project_folders(plan: Plan) -> list[str]:
    """List the job's root, its working folder, and those between them."""
    work = PurePosixPath(plan.working_dir)
    return [str(each) for each in reversed([work, *work.parents[: Project(**plan.project or {}).depth]])]


def _host(engine: Engine, notebook_folder: Path) -> requests.Host:
    with _asking(engine) as api:
        facts = api.info()
    security = " ".join(facts.get("SecurityOptions") or ())
    is_rootless = "rootless" in security or bool(facts.get("Rootless"))
    return requests.Host(
        is_podman=engine.is_podman,
        is_here=engine.is_here,
        is_rootless=is_rootless,
        has_selinux="selinux" in security,
        memory=facts["MemTotal"],
        proxies={} if engine.is_podman else engines.proxies(engine.address),
        notebook_folder=notebook_folder,
    )


def _handle(folder: JobFolder) -> Path:
    """Give the file that names the job's engine. It exists while the job may have anything there."""
    return folder.path / "container.json"


def _engine(folder: JobFolder) -> Engine | None:
    address = load_if_there(_handle(folder), Address)
    return engines.connect(address) if address else None


def _name(folder: JobFolder, node: int) -> str:
    return requests.container_name(folder.spec, folder.name, folder.record.id, node)
