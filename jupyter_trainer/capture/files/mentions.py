"""Collects the texts that may name a file, from a job's code, helpers and inputs, or from a shell command."""

import ast
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from pathlib import Path

from ..inputs import history, origins
from ..inputs.payload import Payload
from . import data_texts, project
from .path_expressions import NamedPaths, named_in

_SHELL_WORD = re.compile(r"""[^\s=;&|<>()'"]+""")
_ASKS_FOR_FOLDER = re.compile(r"cwd\(|resolve\(|absolute\(|abspath\(|realpath\(")
_NAME_ABOVE = re.compile(r"(\.[/\\])?(\.\.[/\\])+\.?\w[^\n]{0,200}")


@dataclass
class Mentions:
    texts: set[str] = field(default_factory=set)
    """Every string that may be a path."""
    data: set[str] = field(default_factory=set)
    """The strings that are data. One of these counts only where it matches a file of the project closely."""
    paths: NamedPaths = field(default_factory=NamedPaths)
    """What the code uses as paths."""
    held_folders: set[str] = field(default_factory=set)
    """The folders above the notebook's that the inputs hold, and that their code may join names to."""
    imports: set[str] = field(default_factory=set)
    scripts: list[str] = field(default_factory=list)
    literals: set[str] = field(default_factory=set)
    """The members of `texts` that are written in the code."""

    @cached_property
    def slashed(self) -> set[str]:
        """The members of `texts` that have a path separator."""
        return {text for text in self.texts if "/" in text or os.sep in text}

    @cached_property
    def upward(self) -> set[str]:
        """The relative paths that leave the notebook's folder. Bare dots in a value are none."""
        texts = {text for text in self.slashed if os.pardir in text and _NAME_ABOVE.fullmatch(text)}
        return set(filter(project.leads_up, texts | self.paths.whole | self.paths.import_folders | self.held_folders))


def of_job(payload: Payload | None, command: str | None) -> Mentions:
    """Collect those of a payload, or else of a shell command."""
    lines = [command or ""] if payload is None else _shell_lines(payload)
    words = [word for line in lines for word in _SHELL_WORD.findall(line)]
    found = Mentions(set(words), imports={after for word, after in pairwise(words) if word == "-m"})
    found.scripts, found.literals = [word for word in words if word.endswith(".py")], set(words)
    if payload is None:
        found.paths.whole.update(words)
        return found
    in_code = data_texts.in_code([payload.source.tree, *(ast.parse(text) for _, text in _definitions(payload))])
    held, here = data_texts.in_values(payload.values.values(), payload.namespace), Path.cwd()
    found.literals = (found.literals | payload.needs.literals) - in_code
    found.texts = found.literals | held.names | held.paths
    found.data = held.data | in_code
    found.imports |= payload.packer.modules | payload.needs.imports
    for tree in (payload.source.tree, *_helpers(payload)):
        found.paths.update(named_in(tree, payload.values))
    found.paths.whole -= in_code - held.names - held.paths
    found.held_folders = held.names & set(map(str, here.parents))
    found.held_folders |= {text for text in held.paths if project.is_above(text, here)}
    return found


def made_absolute(payload: Payload, texts: set[str]) -> set[str]:
    """Find the relative paths that earlier cells have made those texts from, as by `ROOT = Path.cwd().parent`."""
    here = os.path.join(os.getcwd(), "")
    absolute = [text for text in texts if os.path.isabs(text) and not os.path.join(text, "").startswith(here)]
    cells = [cell for cell in history.of(payload.namespace).cells if _ASKS_FOR_FOLDER.search(cell)] if absolute else []
    earlier: set[str] = set()
    for cell in cells:
        with suppress(SyntaxError, ValueError):  # That cell has not run.
            earlier |= set(filter(project.leads_up, named_in(ast.parse(cell), {}, file="").whole))
    folders = {path: os.path.join(os.path.abspath(path), "") for path in earlier}
    return {path for path in earlier if any(os.path.join(text, "").startswith(folders[path]) for text in absolute)}


def _shell_lines(payload: Payload) -> list[str]:
    """Return all strings of code that has a `!` line, as any of them may be that line."""
    return list(payload.needs.literals) if "get_ipython" in payload.needs.words else []


def _helpers(payload: Payload) -> Iterator[ast.AST]:
    """Parse the notebook's functions and classes that travel, or the function that is the job."""
    names = {*payload.values, *(getattr(value, "__name__", "") for value in payload.values.values() if callable(value))}
    return (ast.parse(text) for name, text in _definitions(payload) if name in names)


def _definitions(payload: Payload) -> Iterator[tuple[str, str]]:
    """List the name and the text of each definition in the cells that those come from."""
    for source in payload.packer.sources.values():
        yield from ((name, text) for name, _, text in origins.statements(source))
