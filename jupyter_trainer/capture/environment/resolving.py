"""Finds what a job's machine lacks of its packages, and gets that here: installed already, or else from an index.

uv installs for that machine into a scratch folder. The folder first gets a stub of each distribution that the machine
has, and of each of the notebook's that would work there. So uv fetches only the rest, and
needs no index if there is none.
"""

import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from tempfile import mkdtemp
from typing import NamedTuple

from ...errors import TrainerError
from ...runtime.folder.plan import Distribution, Plan, normal_name
from ...runtime.worker.packages import builds
from ...runtime.worker.packages.builds import Build
from ...runtime.worker.packages.machines import Machine
from . import indexes, installed, packages, stubs, targets
from .installed import Installed


class _Run(NamedTuple):
    site: Path
    output: str


@dataclass
class Resolver:
    plan: Plan
    machine: Machine
    folder: Path
    """The notebook's, where relative paths begin and uv finds a project's settings."""
    scratch: Path
    present: dict[str, list[str]] = field(default_factory=dict)
    """For each distribution that the machine has, its version and then its requirements."""
    check_wanted: Callable[[], None] = lambda: None
    is_offline: bool = False
    """Set once an index has not answered, so that it is not waited for again."""

    def own(self) -> list[Installed]:
        """List those that the notebook has from git or from a file, and that the machine lacks."""
        return [each for name, each in self._lacking().items() if self._wanted[name].source is not None]

    def pip(self) -> list[Installed]:
        if (here := installed.by_name().get("pip")) and targets.would_work(here, self.machine):
            return [here]
        return list(map(Installed, stubs.real_ones(self._install(["pip"], [], {}).site)))

    def everything(self, build: Build) -> list[Installed]:
        """List all that the machine lacks, with that build. Raises `TrainerError` if it cannot be had."""
        copies = self._copies(build)
        fetched = map(Installed, stubs.real_ones(self._resolve(build, copies).site))
        return list((copies | {each.name: each for each in fetched}).values())

    def preview(self, build: Build) -> tuple[list[Installed], dict[str, str]]:
        """Download no wheel, but tell which of the notebook's would be copied, and the versions of all others."""
        copies = self._copies(build)
        changes = json.loads(self._resolve(build, copies, "--dry-run", "--output-format", "json").output)["changes"]
        new = {each["name"]: each.get("version") or "" for each in changes if each["action"] == "installed"}
        return [each for name, each in copies.items() if name not in new], new

    def files_of(self, distribution: Installed) -> Iterator[tuple[str, str]]:
        """Yield each file's name from the job's site folder, and its path here. Other Pythons' bytecode stays."""
        is_fetched = distribution.folder.is_relative_to(self.scratch)
        for name, path in distribution.files():
            if "__pycache__" not in name or f".cpython-3{self.machine.minor}." in name:
                is_beside = is_fetched and name.startswith(("bin/", "share/", "etc/"))
                yield f"../../../{name}" if is_beside else name, os.path.normpath(path)

    def lines(self, build: Build) -> list[str]:
        """Write all that is asked for, as the lines of a requirements file."""
        own = [each for each in self._wanted.values() if each.source is not None]
        return [
            *(f"--find-links {page}" for page in builds.pages(build)),
            *build.lines,
            *indexes.with_logins(self.plan.requirements).splitlines(),
            *(each.name if each.name in self._fitting else each.requirement for each in own),
        ]

    def uv(self, command: list[str], lines: list[str]) -> str:
        """Run uv for the job's machine."""
        flags = [*targets.flags_for_uv(self.machine), *["--offline"] * self.is_offline]
        try:
            return indexes.uv([*command, *flags], self.folder, "\n".join(lines), self.check_wanted)
        except indexes.UvError as error:
            self.is_offline |= "Failed to fetch" in str(error)
            raise

    @cached_property
    def _wanted(self) -> dict[str, Distribution]:
        return {fields["name"]: Distribution(**fields) for fields in self.plan.distributions}

    @cached_property
    def _fitting(self) -> dict[str, Installed]:
        """Those of the notebook's distributions that would work there as they are."""
        found = {name: installed.at(Path(each.folder)) for name, each in self._wanted.items()}
        fitting = {}
        for name, each in found.items():
            if not each or each.described.key != self._wanted[name].key:
                raise TrainerError(f"{name} has changed in the notebook since the job was sent. Run it again.")
            if targets.would_work(each, self.machine):
                fitting[name] = each
            elif each.described.source == "":
                raise TrainerError(
                    f"The job needs {name}, which the notebook has from a local file, and that build does not work "
                    "there. Give --packages with its source, or with a wheel for the job's machine."
                )
        return fitting

    def _lacking(self) -> dict[str, Installed]:
        there = {name: facts[0] for name, facts in self.present.items()}
        return {name: each for name, each in self._fitting.items() if there.get(name) != each.described.version}

    def _copies(self, build: Build) -> dict[str, Installed]:
        """Choose the distributions to copy. Those of the notebook's torch go only if that is the build."""
        torch = self._fitting.get("torch")
        is_own_build = torch and torch.described.version.partition("+")[2] == build.flavour
        if is_own_build or "torch" not in builds.releases_in(self.plan):
            return self._lacking()
        return {
            n: each for n, each in self._lacking().items() if not (n in builds.TORCH or builds.FOR_CUDA.fullmatch(n))
        }

    def _resolve(self, build: Build, copies: dict[str, Installed], *flags: str) -> _Run:
        """The notebook's versions of dependencies give way if they do not fit the machine or the user's packages."""
        lines, pins = self.lines(build), builds.constraints(list(self._wanted.values()))
        try:
            return self._install(lines, pins, copies, *flags)
        except indexes.UvError as error:
            if not (error.has_no_solution and pins):
                raise
        return self._install(lines, [], copies, *flags)

    def _install(self, lines: list[str], pins: list[str], copies: dict[str, Installed], *flags: str) -> _Run:
        site = Path(mkdtemp(dir=self.scratch))
        here = {name: [each.described.version, *self._needs(each)] for name, each in copies.items()}
        for name, (version, *needs) in (self.present | here).items():
            stubs.write(site, name, version, needs)
        (constraints := site / "constraints.txt").write_text("\n".join(pins))
        command = ["pip", "install", "--target", str(site), "--no-editable", "-r", "-", *flags]
        # uv would take a path with spaces for several.
        return _Run(site, self.uv(command, [*lines, f"-c {constraints.as_uri()}"]))

    def _needs(self, distribution: Installed) -> Iterator[str]:
        """Yield its requirements, but none that the notebook itself does without, or meets with another version."""
        users, applying = packages.named_by_user(self.plan), distribution.needs("")
        for each in distribution.requirements:
            if (name := normal_name(each.name)) in self._wanted:
                is_met = each.specifier.contains(self._wanted[name].version, prereleases=True) and not each.url
                yield str(each) if is_met else name + (f"; {each.marker}" if each.marker else "")
            elif name in users or each not in applying:
                yield str(each)
