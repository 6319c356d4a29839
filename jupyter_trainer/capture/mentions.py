"""What a cell or a command says that may name a file: in its code, in its helpers and in its inputs."""

import ast
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, pairwise
from pathlib import Path, PurePath

from ..runtime.variables.bulk import of_classes
from ..runtime.variables.references import Walker
from . import history, origins, project
from .path_expressions import LONGEST_PATH, NamedPaths, named_in
from .payload import Payload

_SHELL_WORD = re.compile(r"""[^\s=;&|<>()'"]+""")
_ASKS_FOR_FOLDER = re.compile(r"cwd\(|resolve\(|absolute\(|abspath\(|realpath\(")
_NAME_ABOVE = re.compile(r"(\.[/\\])?(\.\.[/\\])+\.?\w[^\n]{0,200}")


@dataclass
class Mentions:
    texts: set[str] = field(default_factory=set)
    """Every string, whatever it is for."""
    paths: NamedPaths = field(default_factory=NamedPaths)
    """What the code uses as paths."""
    held_folders: set[str] = field(default_factory=set)
    """The folders above the notebook's that the inputs hold, and that their code may join names to."""
    imports: set[str] = field(default_factory=set)
    scripts: list[str] = field(default_factory=list)
    literals: set[str] = field(default_factory=set)
    """Those of `texts` that are written in the code."""

    @cached_property
    def slashed(self) -> set[str]:
        """Those of `texts` that have a separator of paths. A data set has millions of others."""
        return {text for text in self.texts if "/" in text or os.sep in text}

    @cached_property
    def upward(self) -> set[str]:
        """The relative paths that leave the notebook's folder. Bare dots in data, as in a vocabulary, are none."""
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
    found.literals |= payload.needs.literals
    found.texts |= payload.needs.literals
    found.imports |= payload.packer.modules | payload.needs.imports
    for tree in (payload.source.tree, *_helpers(payload)):
        found.paths.update(named_in(tree, payload.values))
    here = Path.cwd()
    above = set(map(str, here.parents))
    texts, paths = _texts_in_inputs(payload)
    found.texts.update(texts, paths)
    found.held_folders = (texts & above) | {text for text in paths if project.is_above(text, here)}
    return found


def made_absolute(payload: Payload, texts: set[str]) -> set[str]:
    """Find the relative paths that earlier cells have made those texts from, as by `ROOT = Path.cwd().parent`."""
    here = os.path.join(os.getcwd(), "")
    absolute = [text for text in texts if os.path.isabs(text) and not os.path.join(text, "").startswith(here)]
    cells = [cell for cell in history.cells_of(payload.namespace) if _ASKS_FOR_FOLDER.search(cell)] if absolute else []
    earlier: set[str] = set()
    for cell in cells:
        with suppress(SyntaxError, ValueError):  # That cell has not run.
            earlier |= set(filter(project.leads_up, named_in(ast.parse(cell), {}, file="").whole))
    folders = {path: os.path.join(os.path.abspath(path), "") for path in earlier}
    return {path for path in earlier if any(os.path.join(text, "").startswith(folders[path]) for text in absolute)}


def _shell_lines(payload: Payload) -> list[str]:
    """Any text of code that has a `!` line may be that line."""
    return list(payload.needs.literals) if "get_ipython" in payload.needs.words else []


def _helpers(payload: Payload) -> Iterator[ast.AST]:
    """Parse the notebook's functions and classes that travel, or the function that is the job."""
    names = {*payload.values, *(getattr(value, "__name__", "") for value in payload.values.values() if callable(value))}
    for source in payload.packer.sources.values():
        yield from (ast.parse(text) for name, _, text in origins.statements(source) if name in names)


def _texts_in_inputs(payload: Payload) -> tuple[set[str], set[str]]:
    """Find the strings, and the paths."""
    walker, texts, paths = Walker(payload.namespace, into_classes=True), set[str](), set[str]()
    for run in walker.in_runs(list(payload.values.values()), not_into=PurePath):
        texts.update([each for each in run if type(each) is str and len(each) < LONGEST_PATH])
        # Other keys are field names, and an attribute called `data` does not ask for that folder.
        keys = chain.from_iterable(map(dict.keys, of_classes(run, lambda cls: issubclass(cls, dict))))
        texts.update([key for key in keys if type(key) is str and _is_like_a_path(key)])
        paths.update(map(str, of_classes(run, lambda cls: issubclass(cls, PurePath))))
    return texts, paths


def _is_like_a_path(text: str) -> bool:
    return ("." in text or "/" in text or os.sep in text) and len(text) < LONGEST_PATH
