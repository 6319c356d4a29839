"""Lays the project out for one job: its root, the files that it is sent, and where its instances have them."""

import locale
import os
import posixpath
import re
from dataclasses import asdict, replace
from pathlib import Path, PurePosixPath

from humanize import naturalsize

from ... import console
from ...backends import remote
from ...capture.files import project
from ...capture.files.listing import ProjectFiles
from ...capture.files.search import FileSearch
from ...capture.inputs.payload import Payload
from ...options.spec import JobSpec
from ...runtime import system
from ...runtime.folder import archives
from ...runtime.folder.listings import Listing
from ...runtime.folder.plan import Plan, Project
from ...workers import left_files
from ...workers.choice import backend_for

PATIENCE_S = 600
"""How long a job waits for a notebook to send a file."""
_MOST_NAMED = 200
_NOTED_BYTES = 10**9
_WORD = re.compile(r"\w[-\w.]{2,80}(?=/|$)")


class JobProject:
    """The project as one job has it. Its `spec` has the chosen root, if that is not the notebook's folder."""

    def __init__(self, payload: Payload | None, command: str | None, spec: JobSpec) -> None:
        self._search = FileSearch(payload, command, spec)
        self._here, self._wanted_root = self._search.here, self._search.root()
        self._depth = len(self._here.relative_to(self._wanted_root).parts)
        if spec.working_dir:
            self._depth = min(self._depth, remote.levels_for_project(spec.working_dir))
        root = self._here.parents[self._depth - 1] if self._depth else self._here
        self.spec = replace(spec, root=str(root) if self._depth or spec.root else None)
        self.backend = backend_for(self.spec)
        self.working_dir = self.backend.layout.working_dir
        if not spec.working_dir and self.working_dir != str(self._here):
            self.working_dir = str(PurePosixPath(self.working_dir, *self._here.relative_to(root).parts))
        self._mounts = remote.mounts(spec)
        sources = {mount.path: self._here / os.path.expanduser(mount.source) for mount in self._folder_mounts()}
        self._mounted_folders = {path: str(source.resolve()) for path, source in sources.items() if source.exists()}
        work = PurePosixPath(self.working_dir)
        beside = [mount.path for mount in self._mounts if work.is_absolute() and not work.is_relative_to(mount.path)]
        stood_on = {text for files in payload.packer.files_by_part.values() for text in files} if payload else set()
        self._on_mounts = {text: place for text in stood_on if (place := self._place_on_mount(text))}
        covered = [posixpath.relpath(path, work) for path in beside]
        self.sent = self._search.within(root, covered, map(Path, self._on_mounts))

    def listing(self) -> Listing:
        return ProjectFiles(self.sent.root, self._here, self.spec.unsent).listing(self.sent.paths())

    def _folder_mounts(self) -> list[remote.Mount]:
        return [mount for mount in self._mounts if remote.is_host_path(mount.source)]

    def _place_on_mount(self, text: str) -> str | None:
        """Find where a mount gives the job one of the notebook's files."""
        real = os.path.realpath(text)
        places = [archives.rebased(real, source, path) for path, source in self._mounted_folders.items()]
        own_paths = [text]
        if Path(text).is_relative_to(self._wanted_root):
            own_paths.append(posixpath.normpath(f"{self.working_dir}/{Path(os.path.relpath(text)).as_posix()}"))
        # A folder that is mounted there and that lacks the file is no help.
        volumes = [mount.path for mount in self._mounts if mount.path not in self._mounted_folders]
        places += [path for path in own_paths if archives.is_mounted(PurePosixPath(path), volumes)]
        return next(filter(None, places), None)

    def describe_in(self, plan: Plan, claim: str | None) -> None:
        """Tell the workers how the job's files relate to the notebook's."""
        said, layout = self._search.mentions, self.backend.layout
        left_under = left_files.folder_for(self.sent.root, self.backend) if claim or layout.is_on_users_disk else ""
        plan.project = asdict(replace(self._for_workers(), left_under=left_under, claim=claim or ""))
        plan.data_texts = sorted(filter(self._would_be_moved, said.data - said.texts - said.paths.whole))
        plan.is_alone = layout.root == remote.IN_CONTAINER.root and not layout.is_on_users_disk

    def _for_workers(self) -> Project:
        sent, said = self.sent, self._search.mentions
        self._note_size()
        texts = {
            text for text in said.paths.whole | said.slashed if text.startswith(("/", "~/")) and text.isprintable()
        }
        outside = [text for text in texts | sent.outside if not Path(os.path.abspath(text)).is_relative_to(sent.root)]
        is_moved = self.working_dir != str(self._here)
        # Variables that name a path in the root follow it, but a literal cannot.
        used = (said.paths.whole & set(outside)) | (texts & said.literals & said.paths.whole if is_moved else set())
        return Project(
            root=str(sent.root),
            depth=self._depth,
            looks_up=sent.looks_up,
            value_files={str(path): each.name for path, each in sent.value_files.items()} | self._on_mounts,
            writable=[str(path) for path, each in sent.value_files.items() if each.is_writable],
            mounted_folders=self._mounted_folders,
            expected=sorted(filter(self._is_expected, used))[:_MOST_NAMED],
            named=sorted(outside, key=lambda text: (text not in said.paths.whole, text))[:_MOST_NAMED],
            words=sorted({word[0] for text in said.literals if (word := _WORD.match(text))})[:_MOST_NAMED],
            patience_s=PATIENCE_S,
            file_count=len(sent.files),
            leave=list(self.spec.leave),
            encoding=locale.getpreferredencoding(False) if system.IS_WINDOWS else "",
        )

    def _would_be_moved(self, text: str) -> bool:
        """Say whether a text that is data only looks like a path in the project, as either side spells that."""
        if not text.startswith("/") or self.working_dir == str(self._here):
            return False
        work = PurePosixPath(self.working_dir)
        roots = (str(self.sent.root), str(work.parents[self._depth - 1] if self._depth else work))
        is_in_a_root = any(archives.rebased(text, root, "") is not None for root in roots)
        return is_in_a_root and (text.rstrip("/") in roots or not os.path.lexists(text))

    def _is_expected(self, text: str) -> bool:
        """Whether it is an absolute path at which the plain cell would find data."""
        is_sent = Path(text) in self.sent.value_files and text not in self._search.mentions.literals
        is_data = os.path.isabs(text) and not remote.is_systems(text) and text not in self._on_mounts
        return is_data and not is_sent and not project.is_above(text, self._here) and os.path.exists(text)

    def _note_size(self) -> None:
        if largest := self.sent.largest_unasked(_NOTED_BYTES):
            entry, size = largest
            console.note(
                f"The job names {entry}, so its {naturalsize(size)} are sent. If the job only writes there, "
                f"--no-send {entry} saves that time."
            )

    def warnings(self) -> list[str]:
        if not (outside := sorted(self.sent.outside)):
            return []
        needed = project.reached_root(outside, self._here)
        within = self._here.relative_to(needed).as_posix()
        if not all(Path(os.path.abspath(text)).is_relative_to(needed) for text in outside):
            advice = "A root cannot be the home folder or above, so mount that with --data."
        elif self.spec.working_dir and self._wanted_root != self.sent.root:
            advice = f"Give the working folder room above it, as in --working-dir /project/{within}, or use --data."
        else:
            advice = f"Give --root {os.path.relpath(needed)}, or mount that with --data."
        listed = archives.listing(outside)
        return [f"Paths outside the project's folder, {self.sent.root}, travel neither way: {listed}. {advice}"]
