"""Turns a notebook's file into a job's payload, for `submit FILE.ipynb`."""

import ast
import json
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import nbformat
from IPython.core.inputtransformer2 import TransformerManager

from ...errors import OptionError, did_you_mean
from ...options.textfile import read_text
from .payload import Payload
from .scope import needs_of
from .source import FIRST_LINE, Source

RUNS_WITH = ("ipykernel", "nbclient")
_PACKED = "__notebook__"
_RUN = f"from jupyter_trainer.runtime.rank.notebook import run\nrun({_PACKED})\n"
_PIP = re.compile(r"^([ \t]*)%pip +(install\b.*)", re.MULTILINE)
_OURS = re.compile(r"^([ \t]*)(?:%(?:re)?load_ext +jupyter_trainer|%train +config)\b.*", re.MULTILINE)
_TRAIN = re.compile(r"\A\s*%%train\b.*")
_NEEDS_OUR_MAGIC = re.compile(
    r"^[ \t]*%train +\w+|\A\s*%%train\b.*? (--(nodes|workers|nproc|ps|chief|sweep|scatter|gather|as|background|out"
    r"|no-return|dry-run|env|secret-env|packages|requirements|profile)|-[er])\b",
    re.MULTILINE,
)


class NotebookFile:
    """A notebook without outputs, and with those `K=V` parameters. If it `is_remote`, it does without our magics."""

    def __init__(self, path: Path, parameters: list[str], *, is_remote: bool) -> None:
        self._path, self._notebook = path, _read(path)
        for cell in self._code_cells:
            cell.outputs, cell.execution_count = [], None
        self.parameters = self._inject(parameters) if parameters else {}
        self.pip_lines = [found[2] for cell in self._code_cells for found in _PIP.finditer(cell.source)]
        self._code = {id(cell): self._to_run(cell.source, is_remote) for cell in self._code_cells}

    @property
    def _code_cells(self) -> list[Any]:
        return [cell for cell in self._notebook.cells if cell.cell_type == "code"]

    def _to_run(self, source: str, is_remote: bool) -> str:
        """`%pip install` has become the job's packages. A `%%train` cell gives the same without that line."""
        source = _PIP.sub(r"\1pass", source)
        if not is_remote:
            return source
        if found := _NEEDS_OUR_MAGIC.search(source):
            raise OptionError(
                f"{self._path.name} has `{found[0].strip()}`, and a notebook that runs as a remote job starts no other "
                "jobs. Take that out and give its options to `submit`, or submit the notebook with -b local."
            )
        return _OURS.sub(r"\1pass", _TRAIN.sub("", source))

    def _inject(self, pairs: list[str]) -> dict[str, Any]:
        """Add a cell after the one that is tagged `parameters`, as papermill does; without one, at the top."""
        cells = self._notebook.cells
        cells[:] = [cell for cell in cells if "injected-parameters" not in cell.metadata.get("tags", ())]
        tagged = next((cell for cell in self._code_cells if "parameters" in cell.metadata.get("tags", ())), None)
        everything = _tree([cell.source for cell in self._code_cells])
        names = [node for node in ast.walk(everything) if isinstance(node, ast.Name)]
        texts = _texts_assigned_in(_tree([tagged.source] if tagged else []))
        values = {}
        for name, equals, text in (pair.partition("=") for pair in pairs):
            uses = [node for node in names if node.id == name]
            if not (equals and name.isidentifier()):
                raise OptionError(f"--param {name} needs the form NAME=VALUE, as in --param lr=0.1.")
            if not uses:
                advice = did_you_mean(name, {node.id for node in names}) or " Give one that its cells use."
                raise OptionError(f'{self._path.name} has no variable "{name}".{advice}')
            if not tagged and any(isinstance(node.ctx, ast.Store) for node in uses):
                raise OptionError(
                    f'{self._path.name} sets "{name}" itself, so --param would have no effect. '
                    "Tag the cell that does so `parameters`."
                )
            values[name] = text if name in texts else _value(text)
        cell = nbformat.v4.new_code_cell("# Parameters" + "".join(f"\n{n} = {v!r}" for n, v in values.items()))
        cell.metadata.tags = ["injected-parameters"]
        if self._notebook.nbformat_minor < 5:
            del cell["id"]
        cells.insert(next((index + 1 for index, each in enumerate(cells) if each is tagged), 0), cell)
        return values

    def payload(self, *, is_portable: bool) -> Payload:
        code = [self._code.get(id(cell), "") for cell in self._notebook.cells]
        packed = json.dumps({"notebook": self._notebook, "code": code}).encode()
        # As comments, the notebook's code shows in a comparison of two runs.
        shown = "".join(f"# {line}\n" for cell in self._code_cells for line in [*cell.source.splitlines(), ""])
        text = f"{FIRST_LINE}# {self._path.name!r}\n{shown.replace(chr(0), '')}{_RUN}"
        source, extra = Source(text, ast.parse(text), {}), {**self.parameters, _PACKED: packed}
        payload = Payload(source, {"__name__": "__main__"}, self.parameters, extra, is_portable=is_portable)
        # The files and packages that the job needs are those that the notebook's own code names.
        needs = needs_of(tree := _tree(code))
        payload.source = replace(source, tree=tree)
        payload.needs.imports |= needs.imports | set(RUNS_WITH)
        payload.needs.literals |= needs.literals
        payload.needs.words |= needs.words
        return payload


def _read(path: Path) -> Any:
    try:
        notebook = nbformat.reads(read_text(path), as_version=4)
    except (ValueError, AttributeError, TypeError, nbformat.ValidationError) as error:
        raise OptionError(
            f"{path} is no notebook that can be read ({error!s:.80}). Save it again in Jupyter."
        ) from None
    language = notebook.metadata.get("kernelspec", {}).get("language") or "python"
    if language.lower() != "python":
        raise OptionError(f"{path.name} is in {language}, and only Python's notebooks can be submitted.")
    return notebook


def _tree(sources: list[str]) -> ast.Module:
    """Parse the cells as one module, with the code under a magic such as `%%time` too."""
    body = []
    for source in sources:
        for text in (source, *re.findall(r"\A\s*%%.*?\n(.*)", source, re.DOTALL)):
            with suppress(SyntaxError, ValueError):  # The kernel reports it, in its place.
                body += ast.parse(TransformerManager().transform_cell(text)).body
    return ast.Module(body, [])


def _texts_assigned_in(tree: ast.Module) -> set[str]:
    """Name the variables whose default is a string. Their parameter stays one, even if it is 007."""
    assignments = (each for each in tree.body if isinstance(each, (ast.Assign, ast.AnnAssign)))
    texts = (each for each in assignments if isinstance(getattr(each.value, "value", None), str))
    return {node.id for each in texts for node in ast.walk(each) if isinstance(node, ast.Name)}


def _value(text: str) -> Any:
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (SyntaxError, ValueError):
        return text
