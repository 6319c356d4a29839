"""For backends that start lost instances again themselves. Kubernetes has a controller for that."""

import os

from ..errors import TrainerError
from ..jobs.folder import JobFolder
from ..options.spec import JobSpec


def take_turn(folder: JobFolder) -> bool:
    """Count one more restart, if `--retries` has room. The lead counts attempts; this ends a loop of failed starts."""
    spec, tally = folder.spec, folder.path / "restarts"
    if not spec.retries or (tally.stat().st_size if tally.exists() else 0) >= (spec.retries + 1) * spec.size:
        return False
    with tally.open("a") as marks:
        marks.write("|")
    return True


class NoSecretError(TrainerError):
    """This process cannot start an instance of the job."""


def secrets_again(spec: JobSpec) -> dict[str, str]:
    """They are stored nowhere, so they must be in this process's environment too."""
    if missing := [name for name in spec.secret_env if name not in os.environ]:
        raise NoSecretError(
            f"It cannot be started again without --secret-env {missing[0]}, which is not set here. "
            "Run it again; its checkpoints are in its folder."
        )
    return {name: os.environ[name] for name in spec.secret_env}
