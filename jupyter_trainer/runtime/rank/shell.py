"""Stands in for `get_ipython()` in a job, with enough of a shell for `!` lines and a few magics."""

import ast
import codecs
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any

from .. import system
from . import displays, magics
from .magics import refusal, span

_QUOTED_OR_PLACE = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|\$(\$?[\w.]+)(?=(?:[^']*'[^']*')*[^']*$)")


class Lines(list[str]):
    """The output of `lines = !command`, where IPython's `SList` is not installed."""

    @property
    def n(self) -> str:
        return "\n".join(self)

    @property
    def s(self) -> str:
        return " ".join(self)


class Shell:
    def __init__(self, namespace: dict[str, Any], timed: dict[str, str]) -> None:
        self.user_ns = namespace
        self._timed = timed
        self.variables_set: set[str] = set()
        """The environment's variables that `%env` has set."""

    def system(self, command: str) -> None:
        """As in a notebook, the command writes to a terminal, and its failure is not an exception."""
        ours, theirs = system.open_terminal()
        process = _start(_expand(command, sys._getframe(1)), theirs)
        os.close(theirs)
        for text in codecs.iterdecode(_read_terminal(ours), system.SHELL_ENCODING, "replace"):
            sys.stdout.write(text)
        self.user_ns["_exit_code"] = process.wait()

    def getoutput(self, command: str) -> list[str]:
        output, _ = _start(_expand(command, sys._getframe(1)), subprocess.PIPE).communicate()
        lines = output.decode(system.SHELL_ENCODING, "replace").splitlines()
        try:
            from IPython.utils.text import SList
        except ImportError:
            return Lines(lines)
        return SList(lines)

    def run_line_magic(self, name: str, line: str) -> Any:
        frame = sys._getframe(1)
        match name:
            case "time":
                return self._time(line, frame)
            case "timeit":
                options, code = magics.timeit_options(line)
                return magics.time_repeatedly(options, "", self._python(code), _scope_of(frame))
            case "env" | "set_env":
                return magics.env(_expand(line, frame), self.variables_set.add)
            case "pip":
                return magics.pip(_expand(line, frame))
            case "matplotlib" if line.strip() == "inline":
                return None  # A job's figures always are.
        raise refusal(f"%{name}")

    def run_cell_magic(self, name: str, line: str, cell: str) -> Any:
        frame = sys._getframe(1)
        match name:
            case "time":
                return self._time(cell, frame)
            case "timeit":
                options, setup = magics.timeit_options(line)
                return magics.time_repeatedly(options, self._python(setup), self._python(cell), _scope_of(frame))
            case "capture":
                with magics.capturing(line, self.user_ns):
                    if (value := self._run(cell, frame, "captured")) is not None:
                        displays.display(value)
                    displays.show_figures()
                return None
        raise refusal(f"%%{name}")

    def _python(self, text: str) -> str:
        return self._timed.get(text, text).strip()

    def _run(self, text: str, frame: FrameType, label: str) -> Any:
        """Run the code, and return the value of its last expression."""
        tree = ast.parse(self._python(text))
        last: Any = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        scopes = (frame.f_globals, frame.f_locals)
        exec(compile(tree, f"<{label} exec>", "exec"), *scopes)
        return last and eval(compile(ast.Expression(last.value), f"<{label} eval>", "eval"), *scopes)

    def _time(self, text: str, frame: FrameType) -> Any:
        start, usage = time.perf_counter(), os.times()
        try:
            return self._run(text, frame, "timed")
        finally:
            wall, after = time.perf_counter() - start, os.times()
            user, system = after.user - usage.user, after.system - usage.system
            print(f"CPU times: user {span(user)}, sys: {span(system)}, total: {span(user + system)}")
            print(f"Wall time: {span(wall)}")


def _scope_of(frame: FrameType) -> dict[str, Any]:
    return frame.f_globals if frame.f_locals is frame.f_globals else {**frame.f_globals, **frame.f_locals}


def _start(command: str, output: int) -> subprocess.Popen[bytes]:
    return subprocess.Popen(command, shell=True, executable=system.shell(), stdout=output, stderr=subprocess.STDOUT)


def _read_terminal(descriptor: int) -> Iterator[bytes]:
    try:
        while data := os.read(descriptor, 1 << 16):
            yield data
    except OSError:
        return  # Linux's way to say that the other end is closed.
    finally:
        os.close(descriptor)


def _expand(command: str, frame: FrameType) -> str:
    """IPython's rule: fill in `$name` and `{expression}`, but leave the whole line alone if one fails."""
    scope = {**frame.f_globals, **frame.f_locals}

    def fill(match: re.Match[str]) -> str:
        expression, name = match.groups()
        if name:
            return name if name.startswith("$") else str(eval(name, scope))
        if expression is None:
            return match[0][0]
        return str(eval(f"f'''{{{expression}}}'''", scope))

    try:
        return _QUOTED_OR_PLACE.sub(fill, command)
    except Exception:
        return command
