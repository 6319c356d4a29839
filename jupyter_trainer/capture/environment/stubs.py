"""Writes stubs: distributions that have only their metadata, and that uv takes for installed."""

import re
from collections.abc import Iterable
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.version import InvalidVersion, Version

_MARK = "STUB"
_EXTRA = re.compile(r"""extra == ['"](.+?)['"]""")


def write(site: Path, name: str, version: str, needs: Iterable[str]) -> None:
    """What uv would refuse is left out. A system's Python often has such packages."""
    if not (re.fullmatch(r"[\w-]+", name) and _is_version(version)):
        return
    (folder := site / f"{name.replace('-', '_')}-{version}.dist-info").mkdir()
    needs = list(filter(_is_by_name, needs))
    about = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    about += [f"Provides-Extra: {extra}" for extra in set(_EXTRA.findall(" ".join(needs)))]
    (folder / "METADATA").write_text("\n".join([*about, *(f"Requires-Dist: {each}" for each in needs)]), "utf-8")
    (folder / "RECORD").write_text("".join(f"{folder.name}/{each},,\n" for each in ("METADATA", "RECORD", _MARK)))
    (folder / _MARK).touch()


def real_ones(site: Path) -> list[Path]:
    return [folder for folder in sorted(site.glob("*.dist-info")) if not (folder / _MARK).exists()]


def _is_version(text: str) -> bool:
    try:
        return bool(Version(text))
    except (InvalidVersion, TypeError):
        return False


def _is_by_name(text: str) -> bool:
    try:
        return not Requirement(text).url
    except InvalidRequirement:
        return False
