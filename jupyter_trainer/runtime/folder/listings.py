"""What a remote job is told of the project's files that it is not sent, and what it tells of them in return.

A listing names folders by their path from the root, with "/" between the parts. The root itself is "".
"""

import re
from dataclasses import dataclass, field

Entry = list[int] | str
"""A file's size, date in nanoseconds and mode; `FOLDER`; or the target of a link that stays in the root."""
Entries = dict[str, Entry]
"""A folder's, by name."""
FOLDER: Entry = []
CHANGES = "changes.json"
"""The member of a job's returned archive that has its `Changes`."""

_SECRET = re.compile(
    r"(^|/)("
    r"\.env(\.(?!example|sample|template)[^/]*|rc)?|[^/]*\.(env|pem|p12|pfx)|id_(rsa|dsa|ecdsa|ed25519)"
    r"|[._]netrc|\.(pypirc|npmrc|pgpass|git-credentials|ssh|aws|azure|gnupg|kube|docker|kaggle|huggingface|secrets)"
    r"|(kaggle|credentials|client_secret[^/]*|service[-_]account[^/]*)\.json|secrets?\.(toml|ya?ml|json)"
    r")(/|$)",
    re.IGNORECASE,
)


def is_secret(name: str) -> bool:
    """Tell whether such a file, or a folder on the way to it, usually holds credentials."""
    return bool(_SECRET.search(name))


@dataclass
class Listing:
    folders: dict[str, Entries] = field(default_factory=dict)
    """The job has to ask the notebook about any other folder that these have."""
    is_early: bool = False
    """Whether it was made while the job ahead in the session ran, and so still has what that job deletes."""


@dataclass
class Changes:
    """What a job has done to the project, besides writing files. Names go by the working folder."""

    deleted: list[str] = field(default_factory=list)
    """A folder's name ends in "/". The job may have put a folder in the place of a file, or the reverse."""
    fetched: dict[str, list[int]] = field(default_factory=dict)
    """The size and date of each file that it has asked for."""
    overwritten: list[str] = field(default_factory=list)
    """The files that it has written anew from their start, so that it had no need of them."""
    left: dict[str, list[int]] = field(default_factory=dict)
    """The size and date of each file that it has written, and that stays there for `--leave`."""
