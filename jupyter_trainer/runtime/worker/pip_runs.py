"""Runs pip for a job's environment."""

import os
import subprocess
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path

from ...errors import without_secrets
from ..folder.plan import Plan
from . import seeding

_MOST_COMPILERS = 6
_NO_PIP = "ERROR: This Python has neither pip nor ensurepip. Install one, or give a --python that has it.\n"


class Pip:
    def __init__(self, folder: Path, plan: Plan, log: Callable[[str], None]) -> None:
        self._folder, self._log, self._python = folder, log, [str(folder / "bin/python"), "-I"]
        self._secrets = [os.environ.get(name, "") for name in plan.secret_env]
        self._has_installed = False

    def install(self, requirements: str, constraints: Sequence[str] = (), *, is_patient: bool = True) -> str:
        """Returns the lines that say why it has failed, if it has."""
        if not find_spec("pip") and subprocess.run([*self._python, "-m", "ensurepip"], capture_output=True).returncode:
            return _NO_PIP
        command = [*self._python, "-m", "pip", "install", "--no-input", "--no-color", "--disable-pip-version-check"]
        command += ["--no-compile", *([] if is_patient else ["--retries", "1", "--timeout", "15"])]
        for flag, name, text in (("-r", "requirements", requirements), ("-c", "constraints", "\n".join(constraints))):
            (path := self._folder / f"{name}.txt").write_text(text, encoding="utf-8-sig")
            command += [flag, str(path)]
        lines = []
        with subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
        ) as pip:
            for line in pip.stdout or ():
                lines.append(without_secrets(line, self._secrets))
                self._log(lines[-1])
        self._has_installed |= not pip.returncode
        errors = [line for line in lines if line.lower().startswith("error")] or lines or [f"Code {pip.returncode}."]
        return "".join(line[:300].rstrip() + "\n" for line in errors[-4:]) if pip.returncode else ""

    def compile_new(self) -> None:
        """pip would spend four fifths of its time on this, with one core. Like pip, this passes over invalid files."""
        if self._has_installed:
            workers = str(min(os.cpu_count() or 1, _MOST_COMPILERS))
            command = [*self._python, "-m", "compileall", "-qq", "-j", workers, str(seeding.site_of(self._folder))]
            subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=False)
