"""Finds what the notebook's Hugging Face caches have of a repository. The token lies outside both."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ...runtime.folder import archives, disk, packing
from ...runtime.folder.plan import FROM_NOTEBOOK, Plan, hub_key


def describe_in(plan: Plan) -> None:
    """Note the caches that exist, where the libraries have them or would, and the repositories in them."""
    home = os.environ.get("HF_HOME") or os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    for name, module in (("hub", "huggingface_hub.constants"), ("datasets", "datasets.config")):
        variable = f"HF_{name.upper()}_CACHE"
        place = getattr(sys.modules.get(module), variable, None) or os.environ.get(variable) or os.path.join(home, name)
        with (
            suppress(OSError),
            os.scandir(place := os.path.abspath(os.path.expanduser(place))) as entries,
        ):  # It has none.
            plan.hub_caches[name] = place
            plan.hub_commits |= {hub_key(each.name): _commit_of(each.path) for each in entries if each.is_dir()}


def _commit_of(repository: str) -> str:
    with suppress(OSError), open(os.path.join(repository, "refs", "main"), errors="replace") as file:  # It has none.
        return file.read()
    return ""


def contents(cache: Path, name: str) -> Iterator[tuple[list[packing.Source], dict[str, str]]]:
    """Yield the files and links of the folder of that name, if any."""
    for folder in (each for each in cache.iterdir() if hub_key(each.name) == hub_key(name) and each.is_dir()):
        found = archives.scan(
            folder, ["*.lock", "*.incomplete", FROM_NOTEBOOK], seen_from=cache, with_links=True, is_lenient=True
        )
        paths = {inner.replace(os.sep, "/"): cache / inner for inner, facts in found if facts}
        links = {
            inner: os.readlink(path)
            for inner, path in paths.items()
            if path.is_symlink() and disk.is_inside(path, folder)
        }
        yield [packing.source(inner, path) for inner, path in paths.items() if inner not in links], links
