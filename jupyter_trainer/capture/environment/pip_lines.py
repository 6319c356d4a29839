"""Turns a cell's `%pip install` into packages for its job, and leaves the kernel's alone."""

import shlex
from dataclasses import replace
from pathlib import Path

from ...errors import OptionError
from ...options import values
from ...options.requirements import requirements_text
from ...options.spec import JobSpec

_WITHOUT_EFFECT = {"--quiet", "--upgrade", "--user", "--no-cache-dir", "--disable-pip-version-check"}
_AS_IN_A_FILE = {"-i", "--index-url", "--extra-index-url", "-f", "--find-links", "--trusted-host"}


def with_packages_of(lines: list[str], spec: JobSpec) -> JobSpec:
    packages = [package for line in lines for package in _requirements(line, spec)]
    return replace(spec, packages=(*spec.packages, *packages)) if packages else spec


def _requirements(line: str, spec: JobSpec) -> list[str]:
    """Translate a `%pip install` line into the lines of a requirements file."""
    found = []
    try:
        command, *rest = shlex.split(line, comments=True) or ["help"]
        if command == "uninstall":
            raise ValueError("would change an environment that other jobs share. Give an --image without the package")
        words = iter(rest if command == "install" else ())
        for word in words:
            option, _, value = word.partition("=")
            if option in _AS_IN_A_FILE:
                found.append(f"{option} {value or next(words, '')}")
            elif option in ("-r", "--requirement"):
                path = str(Path(value or next(words, "")))
                found += requirements_text(replace(spec, requirements=path, packages=())).splitlines()
            elif word in ("--pre", "--no-index"):
                found.append(word)
            elif not word.startswith("-"):
                found.append(values.package(word))
            elif word not in _WITHOUT_EFFECT and word.strip("-qU"):
                raise ValueError(f"cannot take {word} in a job. Leave it out, or give an --image")
    except ValueError as error:
        raise OptionError(f"`%pip {line}` {error}.") from None
    return found
