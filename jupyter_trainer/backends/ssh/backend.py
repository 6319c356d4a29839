"""The SSH backend."""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import Any

from filelock import FileLock

from ...errors import OptionError, TrainerError
from ...jobs import home
from ...jobs.folder import JobFolder
from ...runtime.protocol.network import LOOPBACK
from ...runtime.protocol.wire import Stream
from .. import environment, remote
from ..base import MASK, Finding, Observation
from ..capabilities import Place
from ..capacity import Capacity, Device, Machine
from ..hosts.backend import HONOURS, HostBackend
from ..hosts.host import Host
from ..hosts.options import HOST_OPTIONS
from ..instance_layout import InstanceLayout
from . import pool, power

_CHOSEN = "chosen-hosts"
"""The file in which a job notes the hosts that it has taken from a pool."""


class SshBackend(HostBackend):
    honours = HONOURS
    options = (*HOST_OPTIONS, *power.OPTIONS)

    @cached_property
    def layout(self) -> InstanceLayout:
        return InstanceLayout(
            working_dir=self.spec.working_dir or "work",
            is_bare="python" not in self.spec.extra,
            is_on_users_disk=True,
            keeps_files=True,
            picks_free_gpus=True,
            starts_early=True,
        )

    @property
    def hosts(self) -> list[Host]:
        if not self.is_configured():
            raise OptionError("The ssh backend needs --host HOST, with a name that your `ssh` knows.")
        return [self._host(name) for name in self.spec.extra["host"]]

    def is_configured(self) -> bool:
        return bool(self.spec.extra.get("host"))

    @property
    def _is_pool(self) -> bool:
        return len(self.hosts) > self.spec.size

    def places(self) -> list[Place]:
        wish = {"shell": self.shell, "counts_gpus": bool(self.spec.gpus)}
        return pool.places(self.spec, lambda name: self.link(self._host(name), is_awaited=True).ask("room", **wish))

    def _on_hosts_of(self, folder: JobFolder) -> "SshBackend":
        """Give the backend that has only those hosts of the pool that the job has taken."""
        chosen = folder.path / _CHOSEN
        hosts = chosen.read_text().split() if chosen.exists() else self.spec.extra["host"][: self.spec.size]
        narrowed = SshBackend(replace(self.spec, extra={**self.spec.extra, "host": tuple(hosts)}))
        narrowed.notebook_folder = self.notebook_folder
        return narrowed

    def _host_of(self, node: int) -> Host:
        return self.hosts[node % len(self.hosts)]

    def review(self, also_noted: frozenset[str] = frozenset()) -> list[str]:
        if "power_off_after" in self.spec.extra and not self.spec.extra.get("power_off"):
            raise OptionError('--power-off-after needs --power-off, as in --power-off "sudo poweroff".')
        return super().review(also_noted)

    def wake(self, is_called_off: Callable[[], bool] = lambda: False) -> None:
        if self.spec.extra.get("power_on") or self.spec.extra.get("power_off"):
            link = partial(self.link, is_awaited=True)
            power.Power(self.spec, self.notebook_folder, link, is_called_off).wake(self.hosts)

    def render(self, name: str) -> list[dict[str, Any]]:
        env = {**self.spec.env, **dict.fromkeys(self.spec.secret_env, MASK)}
        common = {"python": self.python, "setup": self.spec.extra.get("setup"), "env": env}
        return [
            {"kind": "SshProcess", "name": f"{name}-{self.spec.instance_name(node)}", "host": self._host_of(node).name}
            | {"folder": f"{self.dry_base}/jobs/ID/{node}", "gpus": self.spec.group_of(node).gpus, **common}
            for node in range(self.spec.size)
        ]

    def start(self, folder: JobFolder, secrets: dict[str, str]) -> None:
        if self._is_pool:
            # Until its workers run there, another job would take the same hosts for free.
            with FileLock(home.private_folder("places") / "choosing.lock"):
                (folder.path / _CHOSEN).write_text(" ".join(self.places()[0].options["host"]))
                self._on_hosts_of(folder).start(folder, secrets)
            return
        links = [self.link(host, is_awaited=not folder.restarting.exists()) for host in self.hosts]
        self._handle(folder).touch()
        self.install_ahead(folder, secrets)
        lead, is_early = self.worker_args(links[0].facts["base"], folder.record.id, 0).folder, folder.storing.exists()
        for index, host in enumerate(self.hosts):
            self.stage(
                host, folder, list(range(index, self.spec.size, len(links))), None if index or is_early else lead
            )
        self._spawn_all(folder, secrets)
        if is_early:  # The workers start while the payload is on its way.
            self.stage(self.hosts[0], folder, [], lead)

    def install_ahead(self, folder: JobFolder, secrets: dict[str, str]) -> None:
        """With a `--python` and little to send, it is quicker to leave that to the worker."""
        if not self._is_pool and (self.layout.is_bare or folder.has_much_to_send):
            for link in (self.link(host, is_awaited=not folder.restarting.exists()) for host in self.hosts):
                command = [*self.shell, *self.program(base := link.facts["base"], self.python, "install"), base]
                self.install(link, folder, command, secrets)

    def _spawn_all(self, folder: JobFolder, secrets: dict[str, str]) -> None:
        spec, job_id = self.spec, folder.record.id
        lead = self.link().ask("listen", job_id=job_id, is_shared=bool(self.hosts[1:]))
        addresses = [self._way_to_lead(host, lead) for host in self.hosts[1:]]
        is_session = folder.record.work == "pool" and folder.record.family != folder.name
        gpu_user = f"session {folder.record.family}" if is_session else f"job {folder.name}"
        for node in range(spec.size):
            link, index = self.link(self._host_of(node)), node % len(self.hosts)
            base, address = link.facts["base"], addresses[max(index - 1, 0)] if addresses else LOOPBACK
            args = self.worker_args(base, job_id, node, lead_host=address, lead_port=lead["port"], lead_listens=True)
            count = None if spec.gpus is None else spec.group_of(node).gpus
            link.ask(
                "spawn",
                job_id=job_id,
                node=node,
                command=[*self.shell, *self.program(base, self.python)],
                args=asdict(args),
                env={**spec.env, **secrets},
                wish={"count": count, "is_optional": spec.no_gpu_check, "job": gpu_user, "shell": self.shell},
            )

    def _way_to_lead(self, host: Host, lead: dict[str, Any]) -> str:
        """Find an address at which `host` reaches the first host. This machine's name for it may not do there."""
        names = [*lead["names"], (self.hosts[0].name or "").rpartition("@")[2]]
        if not (address := self.link(host).ask("reach", names=names, port=lead["port"])):
            raise OptionError(
                f"{host.name} cannot reach port {lead['port']} of {self.hosts[0].name}, as {', '.join(names)}. "
                "A job's hosts must reach each other on any port. Open the firewall between them, or use one host."
            )
        return str(address)

    def replace(self, folder: JobFolder) -> bool:
        """Start all workers anew in the folders that they had, where the checkpoints are."""
        if self._is_pool:
            return self._on_hosts_of(folder).replace(folder)
        if not self._handle(folder).exists() or not all(self._look(folder, n).get("exists", True) for n in self._nodes):
            return False
        secrets = environment.recall(folder)
        for host in self.hosts:
            self.link(host).ask("end", job_id=folder.record.id)
        self._spawn_all(folder, secrets)
        return True

    @property
    def _nodes(self) -> range:
        return range(self.spec.size)

    def _look(self, folder: JobFolder, node: int) -> dict[str, Any]:
        return dict(self.link(self._host_of(node)).ask("look", job_id=folder.record.id, node=node))

    def inspect(self, folder: JobFolder) -> Observation:
        if self._is_pool:
            return self._on_hosts_of(folder).inspect(folder)
        if not self._handle(folder).exists():
            return Observation(is_over=True, failure="The job has no processes. Run it again.")
        looks = [self._look(folder, node) for node in self._nodes]
        seen = Observation(is_up=looks[0]["lives"], gpus=sum(look.get("gpus", 0) for look in looks))
        seen.hosts = {node: self._host_of(node).title for node in self._nodes}
        seen.outcome = remote.outcome(looks[0].get("code"))
        # The others leave in silence when their ranks have ended, or the lead has.
        dead = [n for n, look in enumerate(looks) if not look["lives"] and (not n or self.spec.retries or look["log"])]
        if dead and not seen.outcome:
            seen.failure = _describe_death(seen.hosts[dead[0]], looks[dead[0]])
        if not seen.is_up and self.spec.retries and not seen.outcome and len(dead) < len(looks):
            return Observation(waiting="Node 0 was lost, and the other nodes have a moment to save a checkpoint")
        seen.is_over, seen.is_permanent = not seen.is_up, not looks[0].get("exists", True)
        return seen

    def connect(self, folder: JobFolder) -> Stream:
        if self._is_pool:
            return self._on_hosts_of(folder).connect(folder)
        return self.link().connect("connect", folder.record.id)

    def revive(self, folder: JobFolder) -> bool:
        """Start a worker that hands over the results, unless the job's lead has never run."""
        if self._is_pool:
            return self._on_hosts_of(folder).revive(folder)
        look = self._look(folder, 0) if self._handle(folder).exists() else {}
        if not look.get("has_run"):
            return False
        self.start_reader(folder, self.worker_args(self.link().facts["base"], folder.record.id, 0))
        return True

    def remove(self, folder: JobFolder) -> None:
        if self._is_pool:
            self._on_hosts_of(folder).remove(folder)
        elif self._handle(folder).exists():
            self.remove_labelled(folder.record.id)
            remote.drop_handle(folder, self._handle(folder))

    def remove_labelled(self, job_id: str) -> None:
        for host in self.hosts:
            self.link(host).ask("remove", job_id=job_id)

    def check(self) -> list[Finding]:
        findings = []
        for host in self.hosts:
            link = self.link(host)
            findings += [self.check_python(link), self.check_room(link)]
            machine, notes = self._count(host)
            findings.append(Finding(notes[0] if notes else f"GPUs: {len(machine.devices)} {machine.gpu_model}"))
        return findings

    def capacity(self) -> Capacity:
        counts = [self._count(host) for host in self.hosts]
        place = ", ".join(host.title for host in self.hosts)
        return Capacity(place, [machine for machine, _ in counts], [note for _, notes in counts for note in notes])

    def _count(self, host: Host) -> tuple[Machine, list[str]]:
        link = self.link(host)
        machine = Machine(host.title, link.facts["name"], "ssh")
        try:
            machine.set_devices([Device(**gpu) for gpu in link.ask("gpus", shell=self.shell)])
        except TrainerError as error:
            return machine, [f"No GPU on {host.name}: {str(error).partition(': ')[2]}."]
        return machine, []


def _describe_death(host: str, look: dict[str, Any]) -> str:
    if not look["exists"]:
        return f"The job's folder on {host} has been removed. Run the job again."
    if not look["has_run"] and look["log"].strip():
        return f"The job could not start on {host}: {remote.last_words(look['log'])}. Check --python and --setup."
    return f"The job's worker on {host} was killed, or the host was restarted. Run the job again."
