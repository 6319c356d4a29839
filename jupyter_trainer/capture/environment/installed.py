"""Describes the kernel's distributions that a job needs, with all that they need in turn, and lists their files."""

import csv
import hashlib
import json
import os
import platform
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, lru_cache
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from ...runtime.folder.plan import Distribution, normal_name

if TYPE_CHECKING:
    from packaging.requirements import Requirement

_FOR_DEVELOPERS = re.compile(r"dev|test|doc|lint|quality|typing|type-?check|bench|^ci$|^all$|^full$|^complete$")
"""These extras name much that a library never imports."""
_EXTRA = re.compile(r'extra == "([^"]+)"')
_OF_EVERY_KERNEL = ("ipykernel", "jupyter-trainer")


class Installed:
    """One of this Python's distributions."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._found = folder, metadata.PathDistribution(folder)
        self.name = normal_name(folder.stem.partition("-")[0])
        self._needs: dict[str, list[Requirement]] = {}

    def _text(self, name: str) -> str:
        return self._found.read_text(name) or ""

    @cached_property
    def _is_from_conda(self) -> bool:
        return self._text("INSTALLER").strip() == "conda"

    @cached_property
    def origin(self) -> dict[str, Any]:
        """Its `direct_url.json`, unless it is from an index. conda's packages record where they were built."""
        return {} if self._is_from_conda else dict(json.loads(self._text("direct_url.json") or "{}"))

    @cached_property
    def editable_folder(self) -> Path | None:
        if not self.origin.get("dir_info", {}).get("editable"):
            return None
        from urllib.request import url2pathname

        return Path(url2pathname(urlsplit(self.origin["url"]).path))

    @cached_property
    def requirements(self) -> list["Requirement"]:
        from packaging.requirements import InvalidRequirement, Requirement

        found = []
        for text in self._found.requires or ():
            try:
                found.append(Requirement(text))
            except InvalidRequirement:  # No installer of today would take it either.
                continue
        return found

    @cached_property
    def needs_python(self) -> str:
        found = re.search(r"^Requires-Python: *(.*)", self._text("METADATA").partition("\n\n")[0], re.MULTILINE)
        return found[1] if found else ""

    def needs(self, extra: str) -> list["Requirement"]:
        if extra not in self._needs:
            self._needs[extra] = [each for each in self.requirements if _applies(each, extra)]
        return self._needs[extra]

    @cached_property
    def optional(self) -> set[str]:
        """Name the distributions that it can make use of."""
        extras = ((each.name, extra) for each in self.requirements for extra in _EXTRA.findall(str(each.marker)))
        return {normal_name(name) for name, extra in extras if not _FOR_DEVELOPERS.search(extra)}

    @cached_property
    def _record(self) -> list[list[str]]:
        return list(filter(None, csv.reader(self._text("RECORD").splitlines())))

    def files(self) -> Iterator[tuple[str, str]]:
        """Yield each file's name from the site folder, and its path. A script's name leads up from there."""
        return ((row[0], os.path.join(self.folder.parent, row[0])) for row in self._record)

    @cached_property
    def described(self) -> Distribution:
        version, record = self._found.version, self._text("RECORD")
        tags = (
            re.findall(r"^Tag: *(\S+)", self._text("WHEEL"), re.MULTILINE) if record and not self._is_from_conda else []
        )
        # One that was built here needs a C library as new as this machine's.
        own = f"-manylinux_{platform.libc_ver()[1].replace('.', '_')}_"
        return Distribution(
            name=self.name,
            version=version,
            key=hashlib.sha256(f"{self.name} {version} {record}".encode()).hexdigest()[:16],
            folder=str(self.folder),
            size=sum(int(row[2]) for row in self._record if row[2:] and row[2].isdigit()),
            tags=[tag.replace("-linux_", own) for tag in tags],
            source=_source(self.name, self.origin) if self.origin else None,
        )


def _applies(requirement: "Requirement", extra: str) -> bool:
    try:
        return not requirement.marker or requirement.marker.evaluate({"extra": extra})
    except ValueError:  # It compares a text that is no version, such as Linux's release with one of macOS.
        return False


def _source(name: str, origin: dict[str, Any]) -> str:
    """Write the requirement by which another machine could get it, without a login; or nothing, if it could not."""
    url, versions = urlsplit(origin["url"]), origin.get("vcs_info")
    if url.scheme == "file":
        return ""
    place = (url if url.scheme == "ssh" else url._replace(netloc=url.netloc.rpartition("@")[2])).geturl()
    place = f"{versions['vcs']}+{place}@{versions['commit_id']}" if versions else place
    return f"{name} @ {place}" + (f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else "")


def path_as_changed() -> tuple[tuple[str, float], ...]:
    """Installing a distribution changes its folder's time."""
    return tuple((entry, os.path.getmtime(entry)) for entry in sys.path if os.path.exists(entry))


@lru_cache(1)
def _by_name(path: tuple[tuple[str, float], ...]) -> dict[str, Installed]:
    folders = (each for entry, _ in reversed(path) for each in sorted(Path(entry).glob("*.*-info"), reverse=True))
    found = [
        _at(folder, folder.stat().st_mtime_ns) for folder in folders if folder.suffix in (".dist-info", ".egg-info")
    ]
    # An editable install may have left an `.egg-info` among its sources.
    return {each.name: each for each in sorted(found, key=lambda each: each.folder.suffix == ".dist-info")}


@lru_cache(4096)
def _at(folder: Path, changed_ns: int) -> Installed:
    return Installed(folder)


def at(folder: Path) -> Installed | None:
    """Read the distribution with that `.dist-info`, unless it has gone."""
    return _at(folder, folder.stat().st_mtime_ns) if folder.exists() else None


def by_name() -> dict[str, Installed]:
    return _by_name(path_as_changed())


@lru_cache(1)
def _providers(path: tuple[tuple[str, float], ...]) -> Mapping[str, list[str]]:
    """Reading all distributions takes longer than a warm job."""
    return {module: list(map(normal_name, names)) for module, names in metadata.packages_distributions().items()}


def providers(modules: Iterable[str]) -> set[str]:
    """Name the distributions that have those top-level modules."""
    known = _providers(path_as_changed())
    return {name for module in modules for name in known.get(module, ())}


def _needed_by(names: Iterable[str], installed: dict[str, Installed]) -> set[str]:
    pending, seen = [(name, "") for name in names], set[tuple[str, str]]()
    for name, extra in pending:
        if name in installed and (name, extra) not in seen:
            seen.add((name, extra))
            pending += [
                (normal_name(each.name), more) for each in installed[name].needs(extra) for more in ("", *each.extras)
            ]
    return {name for name, _ in seen}


def used_with(names: set[str]) -> set[str]:
    """Name the optional dependencies of those, or of what they need, that this kernel has imported."""
    installed = by_name()
    imported = providers(name for name in list(sys.modules) if "." not in name)
    imported -= _needed_by(_OF_EVERY_KERNEL, installed)
    needed = _needed_by(names, installed)
    return {each for name in needed for each in installed[name].optional & imported} - needed


def with_dependencies(names: Iterable[str], but: set[str]) -> list[Installed]:
    """List those and all that they need, `but` for some, and for what only those need."""
    installed = {name: each for name, each in by_name().items() if name not in but}
    return [installed[name] for name in sorted(_needed_by(names, installed))]
