"""Answers what a job asks of its notebook: files of the project, installed packages, and cached models."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

from ...errors import TrainerError
from ...jobs import home
from ...jobs.folder import JobFolder
from ...runtime.folder import packing
from ...runtime.folder.layout import Layout, load
from ...runtime.folder.plan import Plan
from ...runtime.protocol import messages, project_files
from ...runtime.protocol.sync import Progress, unreported
from ...runtime.protocol.wire import Channel
from ...runtime.worker.packages.builds import Build
from ...runtime.worker.packages.machines import Machine
from ..environment import hub_cache
from . import session_listing
from .known_packs import Settled, packer_for
from .listing import ProjectFiles
from .modules import name_in_job

_Contents = tuple[list[packing.Source], dict[str, str]]
"""The files and the links of one archive."""


class Requests:
    def __init__(self, folder: JobFolder, progress: Progress = unreported) -> None:
        here, spec = Path(folder.record.folder), folder.spec
        self._folder, self._progress = folder, progress
        self._files = ProjectFiles(Path(spec.root or here), here, spec.unsent)
        self._is_offline = False

    @cached_property
    def _plan(self) -> Plan:
        return load(self._folder.plan, Plan)

    def answer(self, request: messages.Typed | None, channel: Channel) -> None:
        match request:
            case messages.GetEntries():
                project_files.send_entries(channel, self._files.around(request.folder))
            case messages.GetFiles() | messages.GetDistributions() | messages.GetFromHub():
                self._send(request, channel)

    def _send(self, request: messages.AskNotebook, channel: Channel) -> None:
        settled, archives = Settled(), []
        with TemporaryDirectory(prefix="asked-", dir=self._folder.path, ignore_cleanup_errors=True) as path:
            scratch = Layout(Path(path))
            subject = self._files.root if isinstance(request, messages.GetFiles) else Path(request.kind)
            try:
                with packer_for(subject, scratch.packs, settled) as packer:
                    for files, links in self._contents(request, scratch.path):
                        packing.write(scratch.sent_files, files, packer, links=links)
                        archives.append(scratch.sent_files.read_bytes())
            except TrainerError as error:
                return channel.send({"problem": str(error)})
            project_files.send_files(channel, archives, scratch.path, self._progress)
        return home.cache().trim(self._folder.spec.store_size)

    def _contents(self, request: messages.AskNotebook, scratch: Path) -> Iterator[_Contents]:
        """Find what the job may have. Its own side is not relied on for that."""
        match request:
            case messages.GetFiles():
                files, here = list(self._files.to_send(request.names)), Path(self._folder.record.folder)
                if self._folder.spec.session:
                    stamps = {name_in_job(Path(each.path), here): [each.size, each.date_ns] for each in files}
                    session_listing.note_given(self._folder, stamps)
                yield files, {}
            case messages.GetFromHub() if request.cache in self._plan.hub_caches:
                yield from hub_cache.contents(Path(self._plan.hub_caches[request.cache]), request.name)
            case messages.GetDistributions():
                yield from self._distributions(request, scratch)

    def _distributions(self, request: messages.GetDistributions, scratch: Path) -> Iterator[_Contents]:
        from ..environment.resolving import Resolver

        machine, here = Machine(**request.machine), Path(self._folder.record.folder)
        resolver = Resolver(self._plan, machine, here, scratch, request.present, self._check_wanted, self._is_offline)
        try:
            if request.build:
                found = resolver.everything(Build(**request.build))
            else:
                found = resolver.pip() if request.part == "pip" else resolver.own()
        finally:
            self._is_offline = resolver.is_offline
        for each in found:
            yield [packing.source(name, path) for name, path in resolver.files_of(each)], {}

    def _check_wanted(self) -> None:
        if self._folder.end_request.exists():
            raise TrainerError("The installation was interrupted.")
