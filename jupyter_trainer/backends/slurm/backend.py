"""The Slurm backend."""

import shutil
import sys
from dataclasses import replace
from functools import cached_property
from typing import Any

from ... import console
from ...errors import OptionError, TrainerError
from ...jobs.folder import JobFolder
from ...options.spec import Option
from ...runtime.folder.layout import load
from ...runtime.folder.plan import Plan
from ...runtime.protocol.wire import Stream
from ...runtime.worker.arguments import NODE, WorkerArgs
from .. import remote
from ..base import Finding, Observation
from ..capacity import Capacity
from ..hosts.backend import HONOURS, HostBackend
from ..hosts.host import Host
from ..hosts.options import HOST_OPTIONS, one_line
from ..instance_layout import InstanceLayout
from . import capacity, diagnosis, images, resources, sbatch_options, script

_OF_ONE_MACHINE = ("/tmp/", "/var/tmp/", "/dev/shm/", "/run/")
_ENDING_S = 10


class SlurmBackend(HostBackend):
    honours = HONOURS | {"cpu", "memory", "image", "image_pull_policy"}
    options = (
        *HOST_OPTIONS,
        Option.of("--partition NAME", "Slurm's partition", one_line),
        Option.of("--account NAME", "Slurm's account", one_line),
        Option.of("--qos NAME", "Slurm's quality of service", one_line),
        Option.of("--constraint FEATURES", "what Slurm's nodes must have", one_line),
        Option.of("--gpu-type TYPE", "the site's name for the GPUs, such as a100", one_line),
        Option.of("--sbatch ARG", "another option for `sbatch`", one_line, (), takes_flags=True),
    )

    @property
    def hosts(self) -> list[Host]:
        return [self._host(next(iter(self.spec.extra.get("host", ())), None))]

    def is_configured(self) -> bool:
        is_default = self.spec.backend == "slurm" and bool(self.spec.extra.get("host"))
        return is_default or bool(shutil.which("sbatch"))

    @property
    def _is_in_place(self) -> bool:
        """Whether the notebook runs on the login node, in a folder that the nodes have too."""
        is_shared = not f"{self.notebook_folder.resolve()}/".startswith(_OF_ONE_MACHINE)
        return not self.hosts[0].name and is_shared and not self.spec.sync_mode

    @property
    def _has_own_python(self) -> bool:
        return not (self.hosts[0].name or self.spec.image or self.spec.extra.keys() & {"python", "setup"})

    @property
    def python(self) -> str:
        return sys.executable if self._has_own_python else super().python

    @cached_property
    def layout(self) -> InstanceLayout:
        usual = str(self.notebook_folder) if self._is_in_place else "work"
        return InstanceLayout(
            working_dir=self.spec.working_dir or usual,
            is_bare=not (self.spec.image or self._has_own_python or "python" in self.spec.extra),
            is_on_users_disk=True,
            has_project=self._is_in_place,
            keeps_files=True,
            has_queue=True,
            starts_early=True,
            has_time_limit=True,
            gpu_advice="Check --partition and --gpu-type.",
        )

    def review(self, also_noted: frozenset[str] = frozenset()) -> list[str]:
        spec = self.spec
        if spec.extra.get("host", ())[1:]:
            raise OptionError("The slurm backend takes one --host, its login node. --nodes sets the number of nodes.")
        if spec.extra.get("gpu_type") and not spec.gpus:
            raise OptionError("--gpu-type needs --gpus N.")
        if spec.gpus and spec.size > spec.nodes:
            raise OptionError("On Slurm all nodes are alike, so a chief or --ps would hold GPUs too. Drop one of them.")
        if spec.image and images.is_path(spec.image) and not spec.image.startswith(("/", "~/")):
            raise OptionError(f"--image {spec.image} must be a path on the cluster that begins with / or ~/.")
        sbatch_options.words(spec.extra.get("sbatch", ()))
        return super().review(also_noted)

    def _worker_args(self, base: str, job_id: str, *, is_pool: bool) -> WorkerArgs:
        """Build node 0's worker arguments. Other nodes add their task's number to its node and its folder's name."""
        job = f"{base}/jobs/{job_id}"
        return self.worker_args(
            base,
            job_id,
            0,
            folder=f"{job}/{NODE}/run",
            boot=f"{job}/0/boot",
            node_variable="SLURM_PROCID",
            lead_host="@LEAD@",
            port_file=f"{job}/lead-port",
            storage=None if is_pool else f"{job}/lead",
            is_batch=True,
        )

    def _binds(self, base: str) -> list[str]:
        return [base, *([self.layout.working_dir] if self.layout.working_dir.startswith("/") else [])]

    def _batch(
        self,
        base: str,
        name: str,
        job_ids: list[str],
        plan: Plan | None = None,
        size: int = 0,
        *,
        is_array: bool = False,
    ) -> script.Batch:
        is_pool = bool(plan and plan.is_pool)
        command, args = self.program(base, self.python), self._worker_args(base, script.JOB, is_pool=is_pool)
        site = resources.Site(self.spec, lambda words: str(self.link().ask("slurm", command=words)))
        spec = resources.with_enough_memory(self.spec, size, site)
        cores = resources.cores(spec, site if plan else None)  # A dry run asks no host.
        batch = script.Batch(spec, name, job_ids, base, command, args, self.setup, self._binds(base), cores, is_array)
        return replace(batch, is_session=bool(plan and plan.session))

    def render(self, name: str) -> list[dict[str, Any]]:
        text = script.text(self._batch(self.dry_base, name, ["ID"]))
        return [{"kind": "BatchScript", "host": self.hosts[0].title, "script": text}]

    def start(self, folder: JobFolder, secrets: dict[str, str]) -> None:
        self._submit([folder], folder.name, secrets, is_array=False)

    def start_sweep(self, folders: list[JobFolder], name: str, secrets: dict[str, str]) -> None:
        self._submit(folders, name, secrets, is_array=True)

    def _submit(self, folders: list[JobFolder], name: str, secrets: dict[str, str], *, is_array: bool) -> None:
        link, is_pool = self.link(is_awaited=True), folders[0].record.work == "pool"
        base, job_ids = link.facts["base"], [folder.record.id for folder in folders]
        size = folders[0].record.bytes_sent  # Staging lowers it by what the host has already.
        self._handle(folders[0]).touch()
        self._pull_image(base, secrets)
        self.prepare(folders[0], secrets)
        for folder in folders:
            self._handle(folder).touch()
            lead = f"{base}/jobs/{folder.record.id}/{'0/run' if is_pool else 'lead'}"
            self.stage(self.hosts[0], folder, [0], lead)
        batch = self._batch(base, name, job_ids, load(folders[0].plan, Plan), size, is_array=is_array)
        own = {"GLOO_SOCKET_IFNAME": "lo"} if self.spec.size == 1 else {}
        try:
            self.link().ask(
                "submit",
                job_ids=job_ids,
                script=script.text(batch),
                options=script.directives(batch),
                env={**own, **self.spec.env, **secrets},
                is_array=is_array,
            )
        except TrainerError as error:
            if "sbatch says" not in str(error) or not error.is_permanent:
                raise
            advice = diagnosis.advice_on_refusal(str(error), self.spec, capacity.partitions(self._sinfo()))
            raise OptionError(f"{error} {advice}") from None

    def _pull_image(self, base: str, secrets: dict[str, str]) -> None:
        image, policy = self.spec.image, self.spec.image_pull_policy
        if not image or images.is_path(image) or policy == "Never":
            return
        link, shown = self.link(), console.LiveText("status")
        shown.show_status(f"Pulling {image} on {link.host.title}, unless it is there")
        command = images.pulling(self.setup, image, base, is_forced=policy == "Always")
        try:
            link.ask("run", command=command, env={**self.spec.env, **secrets})
        except TrainerError as error:
            if policy == "Always":
                raise OptionError(
                    f"{image} cannot be pulled. {error}. Check --image, and log in to its registry."
                ) from None
            console.warn(f"{image} cannot be pulled on the login node, so the job's nodes will try. {error}")
        finally:
            shown.show("")

    def prepare(self, folder: JobFolder, secrets: dict[str, str]) -> None:
        """Install the job's packages from the login node, also for a session or a warm worker."""
        base = self.link(is_awaited=True).facts["base"]
        program = [*self.program(base, self.python, "install"), base]
        command = script.installing(self.setup, self.spec, self._binds(base), program)
        where = self.layout.working_dir if self._is_in_place else None
        self.install(self.link(), folder, command, secrets, where)

    install_ahead = prepare

    def _look(self, folder: JobFolder) -> dict[str, Any]:
        if not self._handle(folder).exists():
            return {}
        return dict(self.link().ask("look in queue", job_id=folder.record.id))

    def inspect(self, folder: JobFolder) -> Observation:
        if facts := self._look(folder):
            facts["is_last_try"] = int(facts["requeues"] or 0) >= self.spec.retries
        return diagnosis.observe(facts, self.spec)

    def connect(self, folder: JobFolder) -> Stream:
        return self.link().connect("connect in queue", folder.record.id)

    def revive(self, folder: JobFolder) -> bool:
        if not self._look(folder).get("has_run"):
            return False
        args = self._worker_args(self.link().facts["base"], folder.record.id, is_pool=folder.record.work == "pool")
        self.start_reader(folder, replace(args, node_variable=None, is_batch=False))
        return True

    def release(self, folder: JobFolder) -> None:
        """Give the lead a moment to leave, so that Slurm shows how the job went, and not that it was cancelled."""
        self._remove(folder, _ENDING_S)

    def remove(self, folder: JobFolder) -> None:
        self._remove(folder, 0)

    def _remove(self, folder: JobFolder, patience_s: float) -> None:
        if self._handle(folder).exists():
            self.link().ask("remove from queue", job_id=folder.record.id, patience_s=patience_s)
            remote.drop_handle(folder, self._handle(folder))

    def remove_labelled(self, job_id: str) -> None:
        self.link().ask("remove from queue", job_id=job_id, patience_s=0)

    def _sinfo(self) -> str:
        return str(self.link().ask("slurm", command=capacity.SINFO))

    def capacity(self) -> Capacity:
        return capacity.capacity(self._sinfo(), f"Slurm on {self.hosts[0].title}")

    def check(self) -> list[Finding]:
        if not self.is_configured():
            raise OptionError("This machine has no sbatch. Give --host with the cluster's login node.")
        link, partitions = self.link(), capacity.partitions(self._sinfo())
        version, wanted = link.ask("slurm", command=["sbatch", "--version"]).strip(), self.spec.extra.get("partition")
        is_known = set(wanted.split(",") if wanted else ()) <= partitions.keys()
        return [
            Finding(f"{version} on {link.host.title}"),
            Finding(f"partitions: {', '.join(partitions)}", "" if is_known else f"There is no --partition {wanted}."),
            *([] if self.spec.image else [self.check_python(link)]),
            self.check_room(link),
        ]
