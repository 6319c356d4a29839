"""Runs pip for a job's environment."""

import os
import subprocess
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import IO

from ....errors import without_secrets
from ... import system
from ...folder.plan import Plan
from . import folders

_MOST_COMPILERS = 6


class Pip:
    """pip is given the environment's `lock` too. If we are killed, the next job then waits until it has ended."""

    def __init__(self, folder: Path, plan: Plan, log: Callable[[str], None], lock: IO[str]) -> None:
        self._folder, self._log, self._python = folder, log, [str(folder / system.PYTHON), "-I"]
        self._secrets = [os.environ.get(name, "") for name in plan.secret_env]
        self._lock = system.inheriting([system.descriptor_of(lock)])
        # A job that can turn to its notebook should not wait long to find that it has no index.
        self._patience = ["--retries", "1", "--timeout", "15"] if plan.remote else []
        self._why_offline = ""

    @property
    def exists(self) -> bool:
        if find_spec("pip") or (folders.site_of(self._folder) / "pip").exists():
            return True
        ensurepip = [*self._python, "-m", "ensurepip"]
        return not subprocess.run(ensurepip, capture_output=True, **self._lock).returncode

    def install(self, requirements: Sequence[str], constraints: Sequence[str] = ()) -> str:
        """Returns the lines that say why it has failed, if it has."""
        if self._why_offline or not self.exists:
            return self._why_offline or "This Python has neither pip nor ensurepip.\n"
        command = [*self._python, "-m", "pip", "install", "--no-input", "--no-color", "--disable-pip-version-check"]
        command += ["--no-compile", *self._patience]
        for flag, name, texts in (("-r", "requirements", requirements), ("-c", "constraints", constraints)):
            (path := self._folder / f"{name}.txt").write_text("\n".join(texts), encoding="utf-8-sig")
            command += [flag, str(path)]
        lines = []
        with subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            **self._lock,
        ) as pip:
            for line in pip.stdout or ():
                lines.append(without_secrets(line, self._secrets))
                self._log(lines[-1])
        if not pip.returncode:
            return ""
        errors = [line for line in lines if line.lower().startswith("error")] or lines or [f"Code {pip.returncode}."]
        problem = "".join(line[:300].rstrip() + "\n" for line in errors[-4:])
        if any("Retrying" in line for line in lines) and "(from versions: none)" in problem:
            problem = self._why_offline = "It cannot reach its index.\n"
        return problem

    def compile_all(self) -> None:
        """pip would spend four fifths of its time on this, with one core. Like pip, this passes over invalid files."""
        command = [*self._python, "-m", "compileall", "-qq", "-j", str(min(os.cpu_count() or 1, _MOST_COMPILERS))]
        subprocess.run([*command, folders.site_of(self._folder)], capture_output=True, check=False, **self._lock)
