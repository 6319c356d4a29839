"""Chooses the libraries that a warm worker may import before a job's own code runs."""

import ast
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from ...runtime.worker.preloading import LIBRARIES
from ..files.modules import MOST_FILES, find_modules
from ..inputs.payload import Payload

_PLAIN_READ = r"\.get\(|\.copy\(|\[[^\]\n]*\](?!\s*[+|]?=[^=])"
_WRITES_ENVIRONMENT = re.compile(
    rf"putenv|unsetenv|load_dotenv|(%|magic\(')(set_)?env\b"
    rf"|\bdel\s+[\w.]*environ|(?<!in os\.)\benvironb?\b(?!{_PLAIN_READ})"
)
_PLAINLY_WRITES = re.compile(r"putenv|environ(\[[^\]\n]*\]\s*=[^=]|\.setdefault|\.update)")
"""This looser check serves installed packages, many of which mention the environment without writing to it."""


def preloads(payload: Payload) -> tuple[list[str], str]:
    """Return the modules to preload, or none and the reason. Libraries read the environment as they are imported."""
    named = {*payload.packer.modules, *payload.needs.imports, *payload.submodules, *_from_imports(payload.source.tree)}
    modules = find_modules(Path.cwd(), {name.partition(":")[0] for name in named}, [], MOST_FILES)
    libraries = modules.installed & LIBRARIES
    if not libraries:
        return [], ""
    if len(modules.sources) > MOST_FILES:  # More would take longer to read than preloading saves.
        return [], f"the job has over {MOST_FILES} files of its own"
    writers = ["the cell or a helper"] if _writes_environment(payload) else []
    writers += [path.name for path in modules.sources if _WRITES_ENVIRONMENT.search(_text_of(path))]
    writers += [name for name in modules.installed - LIBRARIES if _PLAINLY_WRITES.search(_text_of(_first_file(name)))]
    if writers:
        return [], f"{writers[0]} may write os.environ"
    if "torch" in libraries and ("optim" in payload.needs.words or any("torch.optim" in name for name in named)):
        named.add("torch._dynamo")  # An optimizer imports it when first used, which takes as long as torch itself.
    # Importing one of scikit-learn's experimental modules is how it is switched on.
    inner = {name for name in named if re.split("[.:]", name)[0] in libraries and "experimental" not in name}
    return sorted(libraries | inner), ""


def _from_imports(tree: ast.AST) -> Iterator[str]:
    """Libraries such as transformers import most of their code only when a name is asked for."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield from (f"{node.module}:{alias.name}" for alias in node.names)


def _writes_environment(payload: Payload) -> bool:
    if any(value is os.environ for value in payload.values.values()):
        return True
    # The source of a helper is its whole cell, of which only the helper runs in the job.
    helpers = payload.packer.sources.values() if _WRITES_ENVIRONMENT.search(" ".join(payload.needs.words)) else ()
    return any(map(_WRITES_ENVIRONMENT.search, (payload.source.text, *helpers)))


def _first_file(package: str) -> Path | None:
    with suppress(ImportError, ValueError):
        origin = getattr(sys.modules.get(package), "__file__", None) or getattr(find_spec(package), "origin", None)
        return Path(origin) if origin else None
    return None


def _text_of(path: Path | None) -> str:
    with suppress(OSError):
        return path.read_text("utf-8", "replace") if path and path.suffix == ".py" else ""
    return ""
