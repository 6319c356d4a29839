"""Syncs a job's `checkpoint_dir`, while the job goes on writing there.

A copy changes only at the end of a round, and never takes a file that is being written, so at worst it is
as a crash would have left the original.
"""

import hashlib
import os
import shutil
from contextlib import suppress
from pathlib import Path, PurePosixPath

from .. import system
from ..folder import archives
from ..folder.disk import is_inside
from ..processes import files_being_written
from . import sync
from .sync import Progress, unreported
from .wire import Channel


def _contents(root: Path) -> tuple[dict[str, list[int]], dict[str, str]]:
    """List each file's size and time, which for a folder are empty, and each link's target.

    A link that leads out of `root` would lead nowhere in a copy, so it counts as what it points to.
    """
    files = {name: list(facts[:2]) for name, facts in archives.scan(root)}
    links = {}
    folders = [root, *(root / name for name, facts in files.items() if not facts)]
    for link in (path for folder in folders for path in folder.glob("*") if path.is_symlink()):
        name, target = link.relative_to(root).as_posix(), Path(os.path.realpath(link))
        if is_inside(target, root):
            links[name] = os.path.relpath(target, link.parent.resolve())
        elif target.is_file():
            files[name] = [target.stat().st_size, target.stat().st_mtime_ns]
        elif target.is_dir() and not is_inside(root, target):
            files[name] = []
            files |= {f"{name}/{inner}": list(facts[:2]) for inner, facts in archives.scan(target)}
    return files, links


def send(channel: Channel, root: Path, progress: Progress = unreported) -> None:
    offered, links = _contents(root)
    # A file that is opened after this look is seen to have changed.
    busy = files_being_written()
    steady = {name: facts for name, facts in offered.items() if os.path.realpath(root / name) not in busy}
    sync.send(channel, root, steady, progress, links=links, busy=sorted(offered.keys() - steady.keys()))
    channel.receive()


def receive(channel: Channel, root: Path, progress: Progress = unreported, *, deletes: bool = True) -> None:
    """Bring `root` up to date. With `deletes`, files that the other side no longer has go here too."""
    offer, staging = channel.receive()[0], root.with_name(f"{root.name}.arriving")
    have, old_links = _contents(root)
    links: dict[str, str] = offer["links"]
    offered: dict[str, list[int]] = offer["files"]
    if any(PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts for name in (*offered, *links)):
        raise ConnectionError("the other side offered a file outside its checkpoints")
    here = {name: system.fitting_name(name) for name in (*offered, *offer["busy"])}
    # Named after the file's version, so that a transfer that was cut goes on only with the same one.
    partials = {
        name: staging / hashlib.sha256(os.fsencode(f"{name} {facts}")).hexdigest()
        for name, facts in offered.items()
        if facts and not _is_same(facts, have.get(here[name]))
    }
    for outdated in set(staging.glob("*")) - set(partials.values()):
        outdated.unlink()
    arrived = list(sync.receive(channel, offered, partials, progress))
    is_complete = len(arrived) == len(partials)
    for name in have.keys() - here.values() if deletes and is_complete else ():
        with suppress(FileNotFoundError):
            (Path.unlink if have[name] else shutil.rmtree)(root / name)
    for name, target in old_links.items():
        is_replaced = name in offered or links.get(name, target) != target
        if is_complete and (is_replaced or (deletes and name not in links)):
            (root / name).unlink(missing_ok=True)
    for name in arrived:
        (path := root / here[name]).parent.mkdir(parents=True, exist_ok=True)
        os.utime(partials[name], ns=(offered[name][1],) * 2)
        system.patiently(partials[name].replace, path)
    for name, target in links.items() if is_complete else ():
        _link(root, name, target)
    shutil.rmtree(staging, ignore_errors=True)
    channel.send({})


def _is_same(offered: list[int], have: list[int] | None) -> bool:
    """Windows keeps times to 100 ns."""
    return bool(have and offered[0] == have[0] and offered[1] // 100 == have[1] // 100)


def _link(root: Path, name: str, target: str) -> None:
    path = root / name
    if not (is_inside(path.parent, root) and is_inside(path.parent / target, root)):
        raise ConnectionError("the other side offered a link that leads out of its checkpoints")
    if not os.path.lexists(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            path.symlink_to(target)
        except OSError:  # Windows lets only an administrator. The next round makes the copy anew.
            (shutil.copytree if (path.parent / target).is_dir() else shutil.copy2)(path.parent / target, path)
