"""A stored job as one Python file that needs neither the notebook nor this package. The other exports carry it."""

import __future__

import ast
import base64
import contextlib
import io
import json
import tempfile
import textwrap
import tokenize
import zipfile
from collections.abc import Sequence
from importlib.resources import files as package_files
from pathlib import Path
from typing import Any

from humanize import naturalsize

from ..capture.environment import packages
from ..capture.files import search, written
from ..capture.files.sent_files import MOST_BYTES
from ..capture.inputs.payload import Payload
from ..capture.inputs.scope import needs_of
from ..capture.inputs.source import FIRST_LINE, Source
from ..errors import OptionError, TrainerError
from ..jobs.folder import JobFolder
from ..options.requirements import requirements_text
from ..options.spec import JobSpec
from ..runtime.folder import archives, packing
from ..runtime.folder.layout import Layout, load_if_there
from ..runtime.folder.members import Archive, Member
from ..runtime.folder.plan import OUTSIDE_MODULES, Plan
from .inputs import Inputs

RESERVED = {"nproc", "outputs", "install", "help", "words", "image", "namespace", "runtime_class", "files", "metrics"}
"""The flags of a script, and the inputs and outputs of a component."""
_COMMAND = """import shlex
import subprocess
import sys

sys.exit(subprocess.call(" ".join([command, *map(shlex.quote, map(str, arguments))]), shell=True))
"""


def template(name: str) -> str:
    return package_files(__package__).joinpath("templates", f"{name}.py").read_text(encoding="utf-8")


def encoded(data: bytes) -> str:
    """Write the data in base64, as a string literal of several lines."""
    return '"""\n' + base64.encodebytes(data).decode() + '"""' if data else '""'


class Script:
    def __init__(self, folder: JobFolder, spec: JobSpec, parameters: Sequence[str]) -> None:
        self.name, self._folder, self._spec = folder.name, folder, spec
        plan = load_if_there(folder.plan, Plan)
        if not plan or folder.record.work == "function":
            raise TrainerError(
                f"Job {self.name} is no cell or command from this machine, which is what exports are of."
            )
        if taken := RESERVED.intersection(parameters):
            raise OptionError(f"--param {min(taken)}: an export has an input of that name itself. Rename the variable.")
        if plan.command and parameters:
            raise OptionError(
                "--param is for a cell's variables. A command's inputs are its command and its arguments."
            )
        self._is_lazy = bool(plan.future_flags & __future__.annotations.compiler_flag)
        self._inputs = None if plan.command else Inputs(folder, plan.trial, parameters, self._is_lazy)
        self._cell = _COMMAND if plan.command else self._checked(folder.cell.read_text(encoding="utf-8"))
        self.parameters = self._inputs.parameters if self._inputs else {"command": plan.command, "arguments": []}
        self._files, imports = self._find_files(plan)
        is_changed = any(
            getattr(spec, key) != getattr(folder.spec, key) for key in ("requirements", "packages", "image")
        )
        self.requirements = requirements_text(spec) if is_changed else packages.without_marks(plan.requirements)
        if not (spec.image or spec.runtime):
            self.requirements += "".join(f"{pin}\n" for pin in packages.distributions(imports, self.requirements))
        if any("@" in word.partition("://")[2].partition("/")[0] for word in self.requirements.split()):
            raise TrainerError(
                "The job's requirements have a URL with a login in it. Export it with an --image instead."
            )
        self.text = self._write()

    def _checked(self, cell: str) -> str:
        try:
            words = compile(cell, "cell", "exec").co_names
        except SyntaxError as error:
            raise TrainerError(f"The cell cannot be a script: {error.msg}. For `await`, use asyncio.run().") from None
        if "get_ipython" in words or "__future__" in words:
            raise TrainerError("A script's cell can have no `!` line, magic or __future__. Write it as plain Python.")
        return cell.removeprefix(FIRST_LINE)

    def _find_files(self, plan: Plan) -> tuple[bytes, set[str]]:
        """Return the job's files as a zip, and the modules that it imports. A local job's are only looked for now."""
        folder, spec = self._folder, self._spec
        if fetched := [name for name, stamp in written.by(folder).changes.fetched.items() if stamp]:
            raise TrainerError(
                f"The job asked the notebook for {archives.listing(sorted(fetched))} while it ran, which an export "
                "cannot do. Run it with --include for that, and export that job."
            )
        source = Source(self._cell, ast.parse(self._cell), {})
        payload = Payload(source, self._inputs.values) if self._inputs else None
        home = folder.record.folder if Path(folder.record.folder).is_dir() else "."
        with contextlib.chdir(home), tempfile.TemporaryDirectory() as scratch:
            finder = search.FileSearch(payload, plan.command, spec)
            sent = finder.within(finder.root())
            sent.value_files.clear()  # An export has those values themselves.
            layout = folder if plan.remote else Layout(Path(scratch))
            if not plan.remote:
                sent.check_size()
                if largest := sent.largest_unasked(MOST_BYTES):  # No export has room for that.
                    entry = largest[0]
                    raise TrainerError(
                        f"The job names {entry}, which is too large for an export. Run it with --exclude {entry}, "
                        "export that job, and give the step those files on a volume."
                    )
                sent.write(layout.sent_files, layout.packs)
            self._within = sent.here.relative_to(sent.root).as_posix() if sent.looks_up else "."
            self._import_folders = [each for each in dict.fromkeys(sent.import_folders) if each != OUTSIDE_MODULES]
            # Where only its modules are above the notebook's folder, the script needs no folders above its own.
            moved = [] if sent.looks_up else [each for each in self._import_folders if each.startswith("..")]
            self._import_folders = [each for each in self._import_folders if each not in moved]
            lines = self._inputs.imports.values() if self._inputs else ()
            return _compressed(layout, moved), sent.imports | {line.split()[1].partition(".")[0] for line in lines}

    def check_size(self, limit: int, what: str, size: int | None = None) -> None:
        if (size := size or len(self.text.encode())) > limit:
            sizes = {"its files": len(self._files)} | (self._inputs.sizes if self._inputs else {})
            largest = max(sizes, key=sizes.__getitem__)
            raise TrainerError(
                f"This would embed {naturalsize(size)}, and {what} can hold {naturalsize(limit)}. The largest input is "
                f"{largest} ({naturalsize(sizes[largest])}): have the cell load that from a --data volume or the image."
            )

    def _write(self) -> str:
        inputs, spec = self._inputs, self._spec
        assigned = sorted(name for name in needs_of(ast.parse(self._cell)).assigned if name[0] != "_")
        watched = [*inputs.pickled, *inputs.literals] if inputs and not (spec.outputs or spec.no_return) else []
        results = [] if spec.no_return else list(spec.outputs) or assigned
        defaults = "".join(f"    {name!r}: {value!r},\n" for name, value in self.parameters.items())
        saving = f"_job.save_at_exit(_outputs, {results!r}, {watched!r})\n\n" if inputs else ""
        launcher = textwrap.indent(template("launcher").replace("\n\n\n", "\n\n"), "    ")
        sections = {
            "The launcher, in a function so that its names and yours stay apart": (
                f"def _launcher():\n{launcher}\n    return types.SimpleNamespace(**locals())"
            ),
            "Files and values that are not source": (
                f"_REQUIREMENTS = {self.requirements!r}\n_ENVIRONMENT = {dict(spec.env)!r}\n"
                f"_FOLDERS = {[self._within, *self._import_folders]!r}\n"
                f"_FILES = {encoded(self._files)}\n_VALUES = {encoded(inputs.data if inputs else b'')}"
            ),
            "Parameters": (
                f"_DEFAULTS = {{\n{defaults}}}\n_job = _launcher()\n"
                f"_flags = _job.read_flags(_DEFAULTS, nproc={spec.processes_per_node})\n"
                f"_job.launch(_flags, _REQUIREMENTS, _FILES, _FOLDERS, _ENVIRONMENT, timeout_s={spec.timeout or 0})\n"
                "_job.provide_this_job(_outputs := _flags.outputs.absolute())\n"
                + "".join(f"{name} = _flags.{name}\n" for name in self.parameters)
            ),
            "From the notebook": _declarations(inputs) if inputs else "",
            "The cell" if inputs else "The command": f'if __name__ == "__main__":\n{_indented(saving + self._cell)}',
        }
        body = "\n\n\n".join(f"# ---- {title}\n\n{text.strip()}" for title, text in sections.items() if text.strip())
        future = "from __future__ import annotations\n\n" * self._is_lazy
        about = f"Job {self.name}, exported by jupyter-trainer. Its own code is at the end."
        return f'#!/usr/bin/env python3\n"""{about}"""\n\n{future}{body}\n'


def flags_for(values: dict[str, Any]) -> list[str]:
    """The script's flags for those values of its parameters."""
    return [f"--{name}={value if type(value) is str else json.dumps(value)}" for name, value in values.items()]


def _declarations(inputs: Inputs) -> str:
    loading = f"({', '.join(inputs.pickled)},) = _job.load(_VALUES).values()" if inputs.pickled else ""
    parts = ["\n".join(sorted(set(inputs.imports.values()))), "\n".join(inputs.literals.values())]
    return "\n\n\n".join(filter(None, [*parts, *inputs.definitions.values(), loading]))


def _indented(code: str) -> str:
    """Indent code, but for the lines inside strings, which would change."""
    inside, opened = set[int](), []
    for token in tokenize.generate_tokens(io.StringIO(code).readline):
        kind = tokenize.tok_name[token.type]
        if kind.endswith("STRING_START"):
            opened.append(token.start[0])
        elif kind.endswith("STRING_END") or kind == "STRING":
            inside.update(range((token.start[0] if kind == "STRING" else opened.pop()) + 1, token.end[0] + 1))
    lines = code.split("\n")
    return "\n".join(
        line if number in inside else textwrap.indent(line, "    ") for number, line in enumerate(lines, 1)
    )


def _compressed(layout: Layout, moved: list[str]) -> bytes:
    """Repack the files that were sent. Those in the `moved` folders join the modules from outside the project."""
    if not layout.sent_files.exists():
        return b""

    def renamed(member: Member) -> Member:
        names = (archives.rebased(member.name, each, OUTSIDE_MODULES) for each in sorted(moved, key=len, reverse=True))
        return member._replace(name=next(filter(None, names), member.name))

    data, members = io.BytesIO(), Archive(layout.sent_files, layout.packs).members.values()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as target:
        packing.copy((renamed(each) for each in members if not each.name.startswith(archives.APART)), target)
    return data.getvalue()
