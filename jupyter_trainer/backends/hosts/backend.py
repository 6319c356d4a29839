"""What the SSH and Slurm backends do alike: putting a job's files on a host, and tidying up there.

`start` delivers the payload to the host's disk, as a job may wait in a queue for longer than the laptop is open. A new
worker on the first host hands an ended job's folder over, which holds no allocation.
"""

import json
import os
import posixpath
import re
import shlex
import sys
import time
from abc import abstractmethod
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from humanize import naturalsize

from ... import console
from ...errors import OptionError, PermanentError, TrainerError
from ...jobs.folder import JobFolder
from ...runtime.folder.plan import Plan
from ...runtime.hosts.folders import LEFT, NAME
from ...runtime.processes import python_command
from ...runtime.protocol import ahead, sync, transfer
from ...runtime.protocol.network import LOOPBACK
from ...runtime.protocol.wire import Channel
from ...runtime.worker.arguments import WorkerArgs
from ...runtime.worker.files.workdir import BOOT_ENV
from .. import bundle, orphans, remote
from ..base import Backend, Finding
from ..instance_layout import version_check
from ..resuming import resuming
from . import installing, login, python_download, pythons, survey
from .host import Host
from .link import Link, link_to, open_link
from .ssh_errors import NoAnswerError, NoPythonError

HONOURS = frozenset(
    {"gpus", "no_gpu_check", "include", "exclude", "no_send", "working_dir", "retries", "keep_warm"}
    | {"sync_mode", "sync_source", "sync_ref", "data"}
)
_NEWS_S, _AWAY_S = 30, 2
"""How long a supervisor may take to use a new login, and the pause while a host that needs one does not answer."""
SETUP_FAILED = "The job's --setup has failed"


def _send_payload(link: Link, channel: Channel, folder: JobFolder, progress: sync.Progress) -> None:
    try:
        size = ahead.send_while(folder.storing, channel, progress)
        size += transfer.send(channel, folder.path, progress)
    except (ConnectionError, KeyError):
        link.reply(channel)  # It says why it has stopped taking them, if it still can.
        raise
    link.reply(channel)
    folder.write_record(replace(folder.record, bytes_sent=min(size, folder.record.bytes_sent)))
    folder.delivered.touch()


class HostBackend(Backend):
    @property
    @abstractmethod
    def hosts(self) -> list[Host]:
        """List the hosts that run our helper process. The first one has the folder of the job's first worker."""

    def _host(self, name: str | None) -> Host:
        config = self.spec.extra.get("ssh_config") if name else None
        config = config and str(self.notebook_folder / os.path.expanduser(config))
        return Host(name, config, self.spec.extra.get("host_dir", "~"))

    @property
    def dry_base(self) -> str:
        """Our folder on the host, as far as that is known without asking there."""
        return posixpath.join(re.sub("^~", "/home/USER", self.hosts[0].folder), NAME)

    @property
    def python(self) -> str:
        return str(self.spec.extra.get("python", pythons.USUAL))

    def interpreter(self, python: str) -> list[str]:
        """Build the command that runs that Python. Unless the user named it, `python3` gives way to a better one."""
        if python != pythons.USUAL or not self.picks_python:
            return [python]
        has_bash = bool(self.setup) or self.layout.has_queue
        return pythons.best(self.hosts[0].folder, has_bash=has_bash, has_setup=bool(self.setup))

    @property
    def picks_python(self) -> bool:
        return not (self.spec.image or "python" in self.spec.extra)

    @property
    def setup(self) -> str:
        """The lines that run the user's `--setup`, and leave if its last command fails."""
        text = self.spec.extra.get("setup")
        return f"{{ {text}\n}} || {{ echo {shlex.quote(SETUP_FAILED)} >&2; exit 1; }}\n" if text else ""

    @property
    def shell(self) -> list[str]:
        """The prefix that runs a command after `--setup`. It is a login shell, as `module` exists only there."""
        script = f'{self.setup}exec "${{1/#\\~/$HOME}}" "${{@:2}}"'
        return ["bash", "-lc", script, "job"] if self.setup or self.python.startswith("~") else []

    def link(self, host: Host | None = None, *, is_awaited: bool = False) -> Link:
        """Connect to a host. For a job that `is_awaited`, one without any Python that will do is given one."""
        host = host or self.hosts[0]
        best = pythons.best(host.folder, has_bash=False, has_setup=False)
        last = [*self.shell, *([self.python] if "python" in self.spec.extra else best)]
        commands = [[pythons.USUAL], best, last] if host.name else [[sys.executable]]
        connect = partial(link_to, host, list(dict.fromkeys(map(shlex.join, commands))), is_awaited=is_awaited)
        try:
            return connect()
        except NoPythonError as error:
            if not is_awaited or "python" in self.spec.extra:
                raise
            if lack := python_download.give_to(host):
                raise PermanentError(f"{error}\n{lack}") from None
        return connect()

    def log_in(self) -> bool:
        is_away = False
        for host in filter(login.needs_person, self.hosts):
            try:
                self.link(host)
            except NoAnswerError as error:  # As just after a laptop has woken.
                is_away |= not error.is_permanent
                time.sleep(_AWAY_S)
        links = filter(None, map(open_link, self.hosts))
        return is_away or any(time.monotonic() - link.asked_at < _NEWS_S for link in links)

    def install(
        self, link: Link, folder: JobFolder, command: list[str], secrets: dict[str, str], where: str | None = None
    ) -> None:
        """Make the job's environment there. A host whose Python refuses the notebook's packages is given ours."""
        may_download = self.picks_python and bool(link.host.name)

        def run(*, is_strict: bool) -> None:
            about = {"gpu_guess": self._gpu_guess, "is_strict": is_strict}
            installing.install(link, folder, command, {**self.spec.env, **secrets}, where, about)

        try:
            return run(is_strict=may_download)
        except installing.OtherPythonError:
            if not may_download:
                raise
        lack = python_download.give_to(link.host)
        try:
            return run(is_strict=False)  # Without it, older versions of the dependencies may still do.
        except installing.OtherPythonError as error:
            raise PermanentError(f"{error}\n{lack}".strip()) from None

    @property
    def _gpu_guess(self) -> bool | None:
        """Whether the job will have GPUs, if it is to run on other machines than the host."""
        return bool(self.spec.gpus and not self.spec.no_gpu_check) if self.layout.has_queue else None

    def check_packages(self, plan: Plan) -> list[Finding]:
        if self.spec.image:
            return []
        python = [*self.shell, *self.interpreter(self.python)]
        return [survey.packages_on(self.link(host), python, plan, self._gpu_guess) for host in self.hosts]

    def review(self, also_noted: frozenset[str] = frozenset()) -> list[str]:
        if self.spec.working_dir and not self.spec.working_dir.startswith("/"):
            raise OptionError(f"--working-dir {self.spec.working_dir} must be an absolute path on the host.")
        for mount in remote.mounts(self.spec):
            if not mount.source.startswith("/") or (mount.source != mount.path and not self.spec.image):
                raise OptionError(
                    f"--data {mount.source}: a job sees its host's folders as they are, so nothing can be mounted. Put "
                    "the data there, name that path in the cell, and declare it as --data /that/path:/that/path."
                )
        if (config := self.hosts[0].config) and not os.path.isfile(config):
            raise OptionError(f"--ssh-config {config}: there is no such file.")
        return super().review(also_noted)

    def place(self) -> str:
        return f"{self.spec.backend} {' '.join(host.title for host in self.hosts)}"

    def worker_args(self, base: str, job_id: str, node: int, **others: Any) -> WorkerArgs:
        root = f"{base}/jobs/{job_id}/{node}"
        args = WorkerArgs(
            f"{root}/run", node, LOOPBACK, 0, f"{base}/environments", f"{root}/boot", cache=f"{base}/data"
        )
        return replace(args, home=base, left=f"{base}/{LEFT}", **others)

    def program(self, base: str, python: str, name: str = "worker") -> list[str]:
        """Build the command that runs one of the runtime's programs. The caller appends its argument."""
        _, *flags, code = python_command(python, f"{base}/runtimes/{bundle.key()}", name)
        return [*self.interpreter(python), *flags, version_check(python) + code]

    def stage(self, host: Host, folder: JobFolder, nodes: list[int], payload_to: str | None) -> None:
        """Make the folders of those nodes, and send what the host lacks of the job's payload."""
        boot = remote.boot_files(folder, {}, may_carry=False) | {BOOT_ENV: json.dumps(dict(self.spec.env)).encode()}
        del boot["runtime.zip"]
        payload = payload_to and {"folder": payload_to, "most_bytes": self.spec.store_size}
        job = {"job_id": folder.record.id, "mark": orphans.home_mark(), "key": bundle.key(), "nodes": nodes}
        shown, meter = console.LiveText("status"), console.Transfer()

        def show_progress(done: int, total: int) -> None:
            if folder.end_request.exists():
                raise TrainerError("The upload was interrupted.")
            if meter.is_due(done, total):
                shown.show_status(meter.text("Sending", done, total))

        def send(progress: sync.Progress) -> None:
            link = self.link(host)
            with link.begin("stage", boot=list(boot), payload=payload, **job) as channel:
                for data in boot.values():
                    channel.send({}, data)
                link.reply(channel)
                if payload:
                    _send_payload(link, channel, folder, progress)

        resuming(send, show_progress)
        shown.show("")

    def start_reader(self, folder: JobFolder, args: WorkerArgs) -> None:
        """Start a worker on the first host that hands over what an ended lead has left."""
        link, job_id = self.link(), folder.record.id
        link.ask("unpack", key=bundle.key())  # The job may have run on an earlier release's runtime.
        port = link.ask("listen", job_id=job_id, is_shared=False)["port"]
        args = replace(args, revisit=True, lead_host=LOOPBACK, lead_port=port, port_file=None)
        command = self.program(link.facts["base"], link.facts["python"])
        link.ask("spawn", job_id=job_id, node=0, command=command, args=asdict(args), env={}, wish={"count": None})

    def _handle(self, folder: JobFolder) -> Path:
        """Give the marker file that exists for as long as the job may have anything on a host."""
        return folder.path / "on-hosts"

    def check_python(self, link: Link) -> Finding:
        code = "import platform, sys; print('Python', platform.python_version(), 'as', sys.executable, end='')"
        command = [*self.shell, *self.interpreter(self.python), "-c", version_check(self.python) + code]
        try:
            said = link.ask("run", command=command, env={})
        except TrainerError as error:
            return Finding(str(error), "Name a Python 3.10 or later with --python, or load one with --setup.")
        return Finding(f"{said.rpartition(chr(10))[2]} on {link.host.title}")

    def check_room(self, link: Link) -> Finding:
        free, base = link.facts["free"], link.facts["base"]
        try:
            link.ask("check folder")
        except TrainerError as error:
            return Finding(f"{base} cannot be used", str(error))
        remedy = "" if free > 1 << 30 else "Make room there, as with `clean`, or give --host-dir."
        return Finding(f"{naturalsize(free)} free for {base}", remedy)

    def labelled_jobs(self, mark: str) -> set[str]:
        return {job_id for host in self.hosts for job_id in self.link(host).ask("marked", mark=mark)}

    def tidy(self, older_than_s: float) -> bool:
        is_any_left = False
        for link in map(self.link, self.hosts):
            is_downloaded = link.facts["python"].startswith(f"{link.facts['base']}/")
            if link.ask("tidy", older_than_s=older_than_s):
                is_any_left = True
            elif is_downloaded:  # The helper's own Python has gone too.
                link.close()
        return is_any_left
