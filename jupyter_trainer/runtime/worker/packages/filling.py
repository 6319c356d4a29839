"""Fills a new environment: with pip, from the index of the job's machine; and failing that, from the notebook.

It is pip there, since that is what sites set up with their mirrors, and since unlike uv it counts the packages of the
Python underneath as installed. The notebook uses uv, which can resolve for a machine other than its own.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from ....errors import TrainerError
from ...folder.plan import Distribution, Plan
from ...protocol.messages import GetDistributions
from ..files.sources import NO_NOTEBOOK, Source
from . import builds, copies, folders
from .builds import Build
from .machines import Machine
from .pip_runs import Pip

_BRIEFLY_S = 15
"""How long a job waits for its notebook, if it has another way."""
_LACKS_TORCH = re.compile(r"(found for|no version of|Because) torch(vision|audio)?\b|cannot reach its index")
_COULD_NOT_LOOK = re.compile(rf"{NO_NOTEBOOK}|Failed to fetch|network was disabled")
_HAS_NO_SUCH = re.compile(r"was not found in (?!.*could not be queried)", re.DOTALL)


@dataclass
class _Failure:
    there: str = ""
    """What pip has said on the job's machine."""
    here: str = ""
    """What the notebook has said."""

    def __str__(self) -> str:
        sides = (("With pip, where the job runs", self.there), ("From the notebook", self.here))
        return "".join(f"{side}: {text}" for side, text in sides if text)

    @property
    def may_lack_torch(self) -> bool:
        """Whether another build of torch might fare better."""
        has_looked = self.here and not _COULD_NOT_LOOK.search(self.here)
        return bool(_LACKS_TORCH.search(self.here if has_looked else self.there + self.here))


@dataclass
class Filling:
    folder: Path
    plan: Plan
    machine: Machine
    pip: Pip
    notebook: Source
    log: Callable[[str], None]

    def __post_init__(self) -> None:
        self._wanted = [Distribution(**fields) for fields in self.plan.distributions]
        self._is_notebook_away = self._has_new_sources = False

    def run(self) -> None:
        releases = builds.releases_in(self.plan)
        if any(each.source is not None for each in self._wanted):
            self._get("own")
        if releases and not self.pip.exists:  # They are large, and the job's own index is likely the nearer.
            self._try_to_get("pip", patience_s=_BRIEFLY_S)
        self._install_best(releases)
        if torch := self._unfit_torch():  # Another package has brought it, or its release was not known.
            self._install_best(releases | {"torch": torch.version.partition("+")[0]})
        if torch := self._unfit_torch():
            raise TrainerError(self._no_build(torch.version, builds.cuda_of_installed(torch)))
        if self._has_new_sources:
            self.pip.compile_all()

    def _unfit_torch(self) -> metadata.Distribution | None:
        return None if builds.is_chosen_by_user(self.plan) else unfit_torch(self.folder, self.machine)

    def _install_best(self, releases: dict[str, str]) -> None:
        own = next((each.version for each in self._wanted if each.name == "torch"), "")
        if "jax" in releases and self.machine.has_gpu and (why := builds.why_unfit(12.8, self.machine)):
            raise TrainerError(f"No JAX suits the job's GPUs: {why}. Update the driver, or give --gpus 0.")
        choices = builds.choices(releases, self.machine, own, self._flavour_to_keep(releases))
        failure = _Failure()
        for build in choices:
            if not (found := self._install(build, is_last=build is choices[-1])):
                return
            if not (failure := found).may_lack_torch:
                break
        if self.machine.has_gpu and "torch" in releases and (not choices or failure.may_lack_torch):
            cuda = builds.cuda_of("", releases["torch"], self.machine)
            if builds.why_unfit(cuda, self.machine):
                raise TrainerError(f"{self._no_build(releases['torch'], cuda)}\n{failure}".strip())
        raise TrainerError(f"The job's packages could not be installed.\n{failure}Check --packages and -r.")

    def _flavour_to_keep(self, releases: dict[str, str]) -> str | None:
        """Find the flavour of the torch that the job has already, if that will do."""
        torch = folders.distributions(self.folder, also_underneath=True).get("torch")
        if not torch or releases.get("torch") not in ("", torch.version.partition("+")[0]):
            return None
        cuda = builds.cuda_of_installed(torch)
        if self.machine.has_gpu and builds.why_unfit(cuda, self.machine):
            return None
        return torch.version.partition("+")[2]

    def _no_build(self, release: str, cuda: float) -> str:
        return (
            f"The torch {release} that can be had does not suit the job's GPUs: "
            f"{builds.why_unfit(cuda, self.machine)}. PyTorch's own index has other builds, but gave none, to the job "
            f"or to the notebook. Name a mirror of it in {builds.INDEX_VARIABLE}, use another release of torch, or "
            "give --gpus 0."
        )

    def _install(self, build: Build, *, is_last: bool) -> _Failure | None:
        choice = [*(f"--find-links {page}" for page in builds.pages(build)), *build.lines]
        everything = [*choice, *self.plan.requirements.splitlines(), *self._lines_of_own()]
        if self.plan.has_private_indexes:
            # The job's index may have a stranger's package of the same name, so it is asked only for the large ones.
            if choice:
                self._with_pip(choice)
            if not (here := self._try_to_get("all", build, _BRIEFLY_S)):
                return None
            if not (self._is_notebook_away or _HAS_NO_SUCH.search(here)):
                return _Failure(here=here)
            return _Failure(there, here) if (there := self._with_pip(everything)) else None
        if not (there := self._with_pip(everything)):
            return None
        if not self.plan.remote:
            return _Failure(there)
        here = self._try_to_get("all", build, None if is_last else _BRIEFLY_S)
        return _Failure(there, here) if here else None

    def _lines_of_own(self) -> list[str]:
        """Name the notebook's distributions that are from no index, or say where to get those that it has not sent."""
        own = [each for each in self._wanted if each.source is not None]
        copied = folders.distributions(self.folder) if own else {}
        return [each.name if each.name in copied else each.requirement for each in own]

    def _with_pip(self, lines: list[str]) -> str:
        problem = self.pip.install(lines, pins := builds.constraints(self._wanted))
        if pins and "ResolutionImpossible" in problem:
            problem = self.pip.install(lines)
        self._has_new_sources |= not problem
        return problem

    def _get(self, part: str, build: Build | None = None, patience_s: float | None = None) -> None:
        present = folders.distributions(self.folder, also_underneath=part != "own")
        request = GetDistributions(
            part,
            vars(self.machine),
            {name: [each.version, *(each.requires or ())] for name, each in present.items()},
            vars(build) if build else None,
            patience_s,
        )
        archives = self.notebook.archives(request)
        copies.unpack(self.folder, archives, self.log)
        self._has_new_sources |= any(map(copies.lacks_bytecode, archives))

    def _try_to_get(self, part: str, build: Build | None = None, patience_s: float | None = None) -> str:
        if self._is_notebook_away and patience_s:
            return f"{NO_NOTEBOOK}\n"
        try:
            self._get(part, build, patience_s)
        except TrainerError as error:
            self._is_notebook_away = NO_NOTEBOOK in str(error)
            self.log(f"The notebook has sent no packages: {error}\n")
            return f"{error}\n"
        return ""


def unfit_torch(environment: Path, machine: Machine) -> metadata.Distribution | None:
    """Find the environment's own torch, if that could not use the machine's GPUs."""
    if machine.has_gpu and machine.system == "linux":
        for folder in folders.site_of(environment).glob("torch-*.dist-info"):
            if builds.why_unfit(builds.cuda_of_installed(torch := metadata.PathDistribution(folder)), machine):
                return torch
    return None
