"""What a backend must do. Payloads, logs and results are handled above it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from ..errors import OptionError
from ..jobs.folder import JobFolder
from ..options.spec import OPTIONS, JobSpec, names_in
from ..runtime.wire import Stream

_NEED_NO_BACKEND = names_in("Variables") | {
    *("backend", "profile", "name", "nodes", "nproc", "packages", "requirements", "env", "secret_env"),
    *("background", "bind_as", "dry_run", "timeout", "start_timeout", "hold"),
}
_ONLY_NOTED = names_in("Where", "Placement") | {"image", "worker_image", "ps_image", "gpu_resource"}
MASK = "********"


@dataclass(frozen=True)
class Finding:
    """One line of `doctor`. It is a fault if it has a remedy."""

    text: str
    remedy: str = ""


class Backend(ABC):
    """One backend, set up for one job's options."""

    honours: ClassVar[frozenset[str]]
    """The options that it acts on, by field name."""

    def __init__(self, spec: JobSpec) -> None:
        self.spec = spec

    def review(self, also_noted: frozenset[str] = frozenset()) -> list[str]:
        """Refuse the options that cannot be honoured, but only note those about placement and images."""
        ignored = [name for name in self.spec.chosen() if name not in self.honours | _NEED_NO_BACKEND]
        refused = [OPTIONS[name].flag for name in ignored if name not in _ONLY_NOTED | also_noted]
        if refused:
            raise OptionError(
                f"The {self.spec.backend} backend does not support {', '.join(refused)}. "
                f"Remove {'them' if refused[1:] else 'it'} from the line or from the config."
            )
        flags = ", ".join(OPTIONS[name].flag for name in ignored)
        return [f"The {self.spec.backend} backend ignores {flags}."] if ignored else []

    @abstractmethod
    def working_dir(self) -> str:
        """Where the job's code runs."""

    @abstractmethod
    def render(self, name: str) -> list[dict[str, Any]]:
        """What `start` would create, with secrets masked. Changes nothing."""

    @abstractmethod
    def start(self, folder: JobFolder, secrets: dict[str, str]) -> None:
        """Start the agents and return without waiting for them. `secrets` are for their environment only."""

    @abstractmethod
    def trouble(self, folder: JobFolder) -> str | None:
        """Why the job's lead is gone, or None while it is there."""

    @abstractmethod
    def connect(self, folder: JobFolder) -> Stream:
        """A new byte stream to the lead agent. Raises `OSError` if it cannot be reached now."""

    @abstractmethod
    def remove(self, folder: JobFolder) -> None:
        """End and remove whatever `start` made. May be repeated."""

    @abstractmethod
    def check(self) -> list[Finding]:
        """Whether jobs can run here."""
