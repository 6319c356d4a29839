"""Finds the project's root folder, within which a remote job's files travel both ways."""

import os
from collections.abc import Iterable
from pathlib import Path

from ...errors import OptionError

_MARKS = (".git", "pyproject.toml")


def possible_roots(here: Path) -> list[Path]:
    """List the notebook's folder and those above it, as far as they are not the home folder or above that."""
    home = Path(os.path.realpath(os.path.expanduser("~")))
    return [here, *(folder for folder in here.parents if not home.is_relative_to(folder) and folder.parent != folder)]


def given_root(option: str) -> Path:
    """Check the value of `--root`."""
    here, root = Path.cwd(), Path(os.path.realpath(os.path.expanduser(option)))
    if not here.is_relative_to(root):
        raise OptionError(f"--root {option} does not hold the notebook's folder, {here}. Name that or one above it.")
    if root not in (possible := possible_roots(here)):
        raise OptionError(
            f"--root {option} would let a job write all over your home folder. The widest root is {possible[-1]}; "
            "mount other folders with --data."
        )
    return root


def marked_root(here: Path) -> Path | None:
    """Find the nearest folder upwards that is a repository or a Python project."""
    return next((each for each in possible_roots(here) if any((each / mark).exists() for mark in _MARKS)), None)


def root_for(path: str, here: Path) -> Path | None:
    """Find the nearest folder upwards that holds that path and may be a root."""
    target = Path(os.path.normpath(here / path))
    return next((folder for folder in possible_roots(here) if target.is_relative_to(folder)), None)


def reached_root(paths: Iterable[str], here: Path) -> Path:
    """Find the folder that is as far up as those paths reach. One that reaches too far does not count."""
    return min(filter(None, [here, *(root_for(path, here) for path in paths)]), key=lambda folder: len(folder.parts))


def leads_up(path: str) -> bool:
    """Tell whether it is a relative path that leaves the working folder."""
    return os.pardir in path and os.path.normpath(path).split(os.sep)[0] == os.pardir


def is_above(path: str, here: Path) -> bool:
    """Tell whether it names a folder that the notebook's lies in."""
    return Path(os.path.normpath(here / path)) in here.parents


def target_in_root(link: Path, root: Path) -> Path | None:
    """Return the target of a link, if the link would lead to the same file in a copy of the root."""
    if root not in link.parents or not link.is_symlink():
        return None
    target, real = Path(os.path.normpath(link.parent / link.readlink())), os.path.realpath(link)
    is_inside = all(Path(each).is_relative_to(root) for each in (target, real, os.path.realpath(link.parent)))
    return target if is_inside and os.path.realpath(target) == real else None
