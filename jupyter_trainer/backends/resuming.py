"""Going on with a transfer after its link has been cut."""

import time
from collections.abc import Callable
from typing import TypeVar

from ..errors import TrainerError
from ..runtime.folder import disk
from ..runtime.protocol.sync import Progress
from ..runtime.protocol.wire import RefusedError

Result = TypeVar("Result")
_PATIENCE_S = 60
_PAUSE_S = 0.3


def resuming(attempt: Callable[[Progress], Result], progress: Progress) -> Result:
    """Repeat an attempt that has been cut off, until none has reported any `progress` for a minute.

    An error before the first report is raised at once, as nothing is under way yet. So is any error of `progress`.
    """
    deadline = 0.0

    def note(done: int, total: int) -> None:
        nonlocal deadline
        deadline = 0
        progress(done, total)
        deadline = time.monotonic() + _PATIENCE_S

    while True:
        try:
            return attempt(note)
        except (OSError, TrainerError) as error:
            is_lasting = disk.is_full(error) or isinstance(error, RefusedError) or getattr(error, "is_permanent", False)
            if is_lasting or time.monotonic() > deadline:
                raise
        time.sleep(_PAUSE_S)
