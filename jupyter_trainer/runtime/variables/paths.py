"""Translates the paths in values, and notes the files that values need.

Whatever travels names a path as the notebook does. A job that has the project or such a file elsewhere changes the
path on its way in and on its way back.
"""

import os
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path, PurePath, PureWindowsPath
from typing import Any

from .. import system
from ..folder import archives
from ..folder.layout import Layout
from ..folder.plan import Plan, Project, Remote
from .reducing import Outbound, Reduction
from .references import living

LONGEST = 1024
_MOST_BYTES_OF_VOLUMES = 100_000_000
"""The most bytes of mounted files to bring back with values. Larger files are mounted so as not to be copied."""
_NOT_THE_PROJECTS = ("/.", "/site-packages/", "/dist-packages/", "/ipykernel_")


@dataclass
class _Job:
    layout: Layout
    project: Project
    remote: Remote
    work: str
    root: str
    value_files: dict[str, str] = field(default_factory=dict)
    """The path here of each file that an input stands on, by its path in the notebook."""
    origins: dict[str, str] = field(default_factory=dict)
    """The same, the other way round."""
    data: set[str] = field(default_factory=set)
    """The texts that only look like paths."""
    own_folders: dict[str, str] = field(default_factory=dict)
    """Where the notebook will have the files of `this_job`'s folders, by their paths here."""

    @property
    def is_moved(self) -> bool:
        return self.project.root not in ("", "/", self.root)


_job: _Job | None = None


def begin_job(layout: Layout, plan: Plan, checkpoints: str) -> None:
    """Begin to translate paths for that job. Call it in the working folder, before the inputs are loaded."""
    global _job
    project, work, earlier = Project(**plan.project or {}), Path.cwd(), _job.value_files if _job else {}
    data = {*plan.data_texts, *(_job.data if _job else ())}
    _job = _Job(layout, project, Remote(**plan.remote or {}), str(work), str(project.root_around(work)), earlier)
    _job.data = data
    if plan.folder_in_notebook:
        theirs = (PureWindowsPath if project.on_windows else Path)(plan.folder_in_notebook)
        places = {checkpoints: layout.checkpoints, str(layout.logdir): layout.logdir}
        _job.own_folders = {ours: str(theirs / place.name) for ours, place in places.items()}
    lasting = Layout(Path(plan.session["folder"])) if plan.session else layout
    for path, name in project.value_files.items():
        _job.value_files[path] = str(archives.place_of(name, work, lasting))
    _job.origins = {place: path for path, place in _job.value_files.items()}


def stands_on(out: Outbound, path: str, *, is_writable: bool = False) -> None:
    """Note, from a reducer, that its object needs that file. The same text in the pickle then follows the file."""
    out.files[path] = is_writable or out.files.get(path, False)


def reduce_path(path: PurePath, out: Outbound) -> Reduction | None:
    """Pickle it as one text, where it would be its parts; and as a `Path`, which every system has."""
    if type(path) is type(Path()):
        return Path, (str(path) if path.is_absolute() else path.as_posix(),)
    is_plain = type(path).__reduce__ is PurePath.__reduce__
    return (type(path), (str(path),)) if is_plain and path.is_absolute() else None


def may_be_one(text: str) -> bool:
    """Tell whether a text may be an absolute path."""
    return text[:1] == "/" or (system.IS_WINDOWS and archives.is_of_windows(text))


def here(text: str) -> str:
    """Turn a path of the notebook's into this process's own."""
    if not _job or text in _job.data:
        return text
    if text in _job.value_files:
        return _job.value_files[text]
    moved = archives.rebased(text, _job.project.root, _job.root) if _job.is_moved else None
    if (
        not moved
        or archives.rebased(text, _job.root, "") is not None
        or archives.is_mounted(Path(text), _job.remote.mounts)
    ):
        return text
    is_others = any(part in text[len(_job.project.root) :] for part in _NOT_THE_PROJECTS)
    # What only the image has at that path stays where it is.
    return moved if os.path.lexists(moved) or not (is_others or os.path.lexists(text)) else text


def in_notebook(text: str) -> str:
    """Turn a path of this process's into the notebook's."""
    if not _job or text in _job.data:
        return text
    moved = archives.rebased(text, _job.root, _job.project.root) if _job.is_moved else None
    own = (archives.rebased(text, ours, theirs) for ours, theirs in _job.own_folders.items())
    return _job.origins.get(text) or next(filter(None, own), moved) or text


def hand_over(about: dict[str, Any], namespace: dict[str, Any]) -> None:
    """Keep the files that a reply stands on and that would end with the job, and note in `about` where each is.

    Also note the paths that the variables name, where the worker looks for files that cannot come back.
    """
    if not _job:
        return
    files, room = {}, _MOST_BYTES_OF_VOLUMES
    for path, is_writable in about.get("files", {}).items():
        if path in _job.origins or not os.path.isfile(path):
            continue
        facts = files[in_notebook(path)] = {"is_writable": is_writable}
        is_temporary, is_mounted = _is_temporary(path), archives.is_mounted(Path(path), _job.remote.mounts)
        sources = (archives.rebased(path, mount, source) for mount, source in _job.project.mounted_folders.items())
        if source := next(filter(None, sources), None):
            facts["source"] = source
        elif is_mounted and os.path.getsize(path) > room:
            about["warnings"].append(
                f"A value stands on {path}, which is on a mounted volume and too large to be copied from there. "
                "Unless the notebook has that file too, `del` the value at the cell's end."
            )
        elif is_temporary or is_mounted or not _comes_back(path, _job):
            room -= os.path.getsize(path) if is_mounted else 0
            try:
                facts["kept"] = _keep(path, _job, may_link=bool(_job.project.root) and not is_temporary)
            except OSError as error:
                about["warnings"].append(
                    f"A value stands on {path}, which cannot be kept ({error.strerror}). Write it to a relative path."
                )
        elif _job.project.root:
            facts["name"] = os.path.relpath(path, _job.work)
    texts = (str(value) for value in namespace.values() if type(value) is str or issubclass(type(value), PurePath))
    named = [text for text in texts if text.startswith(("/", "~/", "../")) and len(text) < LONGEST]
    about.update(files=files, paths=named[:200] if _job.project.root else [])


def _comes_back(path: str, job: _Job) -> bool:
    """Tell whether the notebook has that file after the job anyway."""
    if not job.project.root:
        return not Path(path).is_relative_to(job.layout.path)
    is_excluded = archives.is_excluded(os.path.relpath(path, job.work), job.remote.exclude)
    return Path(os.path.realpath(path)).is_relative_to(job.root) and path.startswith(job.root) and not is_excluded


def _is_temporary(path: str) -> bool:
    """Tell whether the file is removed when this process ends."""
    if not path.startswith(tempfile.gettempdir()):
        return False
    owners = living((tempfile.TemporaryDirectory, tempfile._TemporaryFileWrapper))
    is_owned = any(type(each.name) is str and Path(path).is_relative_to(each.name) for each in owners)
    return is_owned or Path(path).parent.name.startswith("hf_datasets-")


def _keep(path: str, job: _Job, *, may_link: bool) -> str:
    """Put the file in the job's folder, and return its name there. With `may_link`, a link to it will do."""
    name = archives.name_apart(path).partition("/")[2]
    kept = job.layout.kept_files / name
    kept.parent.mkdir(parents=True, exist_ok=True)
    kept.unlink(missing_ok=True)
    try:
        os.link(os.path.realpath(path), kept)
    except OSError:
        if may_link:
            kept.symlink_to(path)
        else:
            shutil.copyfile(path, kept)
    return name
