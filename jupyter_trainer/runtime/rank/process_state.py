"""Finds what a cell has done to its process: to the environment's variables and the working folder."""

import os
import re
from contextlib import suppress

_OF_THE_JOB = re.compile(r"MASTER_.*|.*RANK|.*WORLD_SIZE|.*_VISIBLE_DEVICES|TF_CONFIG|PATH|PYTHONPATH|LD_.*")


class ProcessState:
    """The variables and the working folder as they were before the cell."""

    def __init__(self, secrets: list[str]) -> None:
        self._variables, self._folder, self._secrets = dict(os.environ), os.getcwd(), secrets

    def variables(self, literals: set[str]) -> dict[str, str | None]:
        """Return the changed variables that the code names, with None if removed. Libraries set others for the job."""
        return {
            name: os.environ.get(name)
            for name in literals & (os.environ.keys() | self._variables.keys())
            if os.environ.get(name) != self._variables.get(name)
            if name not in self._secrets and not _OF_THE_JOB.fullmatch(name)
        }

    def new_folder(self) -> str | None:
        """Give the working folder, if the cell has changed it."""
        with suppress(FileNotFoundError):  # The cell has removed it.
            return None if os.getcwd() == self._folder else os.getcwd()
        return None
