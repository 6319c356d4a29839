"""What the libraries that a job uses have to say before it starts."""

import os

from ... import console
from ...capture.inputs.payload import Payload
from ...errors import TrainerError
from ...runtime import libraries
from ...runtime.variables.references import Walker


def refuse_unfit_for_ranks(payload: Payload) -> None:
    objects = list(payload.packer.ledger.objects.values())
    for library in libraries.imported():
        unfit = library.unfit_for_ranks(objects) if library.unfit_for_ranks else []
        holders = Walker(payload.namespace).reaching(payload.values.items(), set(map(id, unfit))) if unfit else []
        if names := [name for name in holders if not payload.replaces_unread(name)]:
            raise TrainerError(
                f"{', '.join(names)} cannot go to several ranks: prepared for one process, each would train alone. "
                f"{library.advice_for_ranks}"
            )


def note_missing_secrets(payload: Payload, passed: list[str]) -> None:
    """Name the credentials that a remote job's libraries will lack, as it gets only the `passed` variables."""
    for library in map(libraries.library, sorted(payload.libraries & libraries.FILES.keys())):
        is_needed = not library.secrets_matter_to or not payload.needs.words.isdisjoint(library.secrets_matter_to)
        missing = [name for name in library.secrets if name in os.environ and name not in passed]
        if missing and is_needed:
            options = " ".join(f"--secret-env {name}" for name in missing)
            console.note(f"Credentials stay on this machine. If the job needs them, give {options}.")
