"""Turns a `pylock.toml` or a `uv.lock` into the lines of a requirements file.

Each line keeps its marker, so that the job's own machine decides what it needs. The project itself is left out, as its
modules travel with the job.
"""

import re
import tomllib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import OptionError
from .textfile import read_text

_Table = dict[str, Any]
_CHOICE = re.compile(r"""['"]([^'"]*)['"]\s+(not\s+)?in\s+(extras|dependency_groups)""")


def is_lock(path: Path) -> bool:
    return bool(re.fullmatch(r"pylock(\.[^.]+)?\.toml|uv\.lock", path.name))


def lines_of(path: Path) -> list[str]:
    try:
        lock = tomllib.loads(read_text(path))
        return list(dict.fromkeys(_of_uv(lock) if path.name == "uv.lock" else _of_pylock(lock)))
    except (tomllib.TOMLDecodeError, KeyError, TypeError, AttributeError, StopIteration) as error:
        raise OptionError(f"{path} is no lock file that can be read ({error!r}). Have it written again.") from None


def _line(name: str, version: str | None, url: str | None, marker: str) -> str:
    return (f"{name} @ {url}" if url else f"{name}=={version}") + (f" ; {marker}" if marker else "")


def _of_pylock(lock: _Table) -> Iterator[str]:
    def settled(choice: re.Match[str]) -> str:
        """pip knows no groups, so those that are not the default count as not chosen."""
        is_chosen = choice[3] == "dependency_groups" and choice[1] in lock.get("default-groups", ())
        return "os_name != ''" if is_chosen != bool(choice[2]) else "os_name == ''"

    for each in lock["packages"]:
        versions, url = each.get("vcs", {}), each.get("archive", {}).get("url")
        if "url" in versions:
            url = f"{versions['type']}+{versions['url']}@{versions['commit-id']}"
            url += f"#subdirectory={versions['subdirectory']}" if "subdirectory" in versions else ""
        if "index" in each:
            yield f"--extra-index-url {each['index']}"
        if url or not each.keys() & {"directory", "archive", "vcs"}:
            yield _line(each["name"], url or each["version"], url, _CHOICE.sub(settled, each.get("marker", "")))


def _of_uv(lock: _Table) -> Iterator[str]:
    packages = lock["package"]
    for number, ways in sorted(_conditions(packages).items()):
        each, source = packages[number], packages[number]["source"]
        url = source.get("url")
        if found := re.fullmatch(r"([^?#]*)(?:\?.*?)?#(\w+)", source.get("git", "")):
            inner = re.search(r"subdirectory=[^&#]*", source["git"])
            url = f"git+{found[1]}@{found[2]}" + (f"#{inner[0]}" if inner else "")
        if "://" in source.get("registry", ""):
            yield f"--extra-index-url {source['registry']}"
        if url or "registry" in source:
            marker = " or ".join(sorted(" and ".join(f"({part})" for part in sorted(way)) for way in ways))
            yield _line(each["name"], each["version"], url, marker)


def _conditions(packages: list[_Table]) -> dict[int, set[frozenset[str]]]:
    """For each package that the project needs, find the ways to it. A way is the markers that must all hold."""
    by_name = defaultdict(list)
    for number, each in enumerate(packages):
        by_name[each["name"]].append(number)
    ways: dict[tuple[int, str], set[frozenset[str]]] = defaultdict(set)
    own = [number for number, each in enumerate(packages) if each["source"].keys() & {"editable", "virtual"}]
    pending = [(number, "", frozenset[str]()) for number in own]
    for number, extra, way in pending:
        if any(known <= way for known in ways[number, extra]):
            continue
        ways[number, extra] = {known for known in ways[number, extra] if not way <= known} | {way}
        package = packages[number]
        for edge in (
            package.get("optional-dependencies", {}).get(extra, ()) if extra else package.get("dependencies", ())
        ):
            # An edge has a version and a source only where the lock has several of that name.
            said = {key: edge[key] for key in ("version", "source") if key in edge}
            target = next(each for each in by_name[edge["name"]] if all(packages[each][k] == said[k] for k in said))
            onward = way | {edge["marker"]} if "marker" in edge else way
            pending += [(target, each, onward) for each in ("", *edge.get("extra", ()))]
    return {number: found for (number, extra), found in ways.items() if not extra}
