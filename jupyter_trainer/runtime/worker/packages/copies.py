"""Unpacks the distributions that the notebook has sent, each an archive of its files as they are installed."""

import os
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

from ...folder import disk
from ...folder.members import Archive
from ...folder.plan import normal_name
from . import folders, seeding


def unpack(environment: Path, archives: list[Archive], log: Callable[[str], None]) -> None:
    """Add them to the environment, in place of other versions."""
    site, present = folders.site_of(environment), folders.distributions(environment)
    infos = [site / _info_folder(archive) for archive in archives]
    if infos:
        log(f"From the notebook: {', '.join(each.stem for each in infos)}\n")
    for name in present.keys() & {normal_name(each.stem.partition("-")[0]) for each in infos}:
        _remove(present[name], site)
    for member in (member for archive in archives for member in archive.members.values()):
        path = os.path.normpath(f"{site}/{member.name}")
        if path.startswith(f"{environment}/"):
            try:
                member.create(path)
            except (FileExistsError, FileNotFoundError):
                member.extract(Path(path))
            if path.startswith(f"{environment}/bin/"):
                seeding.point_script_at(Path(path), environment)
    for each in infos:
        _add_scripts(metadata.PathDistribution(each), environment)


def lacks_bytecode(archive: Archive) -> bool:
    endings = {os.path.splitext(name)[1] for name in archive.members}
    return ".py" in endings and ".pyc" not in endings


def _info_folder(archive: Archive) -> str:
    return next(top for name in archive.members if (top := name.partition("/")[0]).endswith(".dist-info"))


def _remove(distribution: metadata.Distribution, site: Path) -> None:
    files = [Path(site, file) for file in distribution.files or ()]
    for file in files:
        file.unlink(missing_ok=True)
    for folder in {each.parent for each in files if each.parent.suffix == ".dist-info"}:
        disk.remove_tree(folder)


def _add_scripts(distribution: metadata.Distribution, environment: Path) -> None:
    """Write the commands that have not come along, as those of Windows are programs."""
    for entry in distribution.entry_points.select(group="console_scripts"):
        if not (script := environment / "bin" / os.path.basename(entry.name)).exists():
            run = f"sys.exit(EntryPoint('', {entry.value!r}, '').load()())"
            script.write_text(f"#!python\nimport sys\nfrom importlib.metadata import EntryPoint\n{run}\n")
            script.chmod(0o755)
            seeding.point_script_at(script, environment)
