"""Fills a Hugging Face cache on the job's machine from the notebook's. `rank/hub_cache.py` asks for that."""

import os
import re
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ....errors import TrainerError
from ...folder import archives
from ...folder.members import Member
from ...folder.plan import FROM_NOTEBOOK
from ...protocol import messages
from ...protocol.wire import Message
from .sources import Source

_filling = threading.Lock()


def fill(source: Source, post: Callable[[Message], None], request: messages.GetFromHub) -> bool:
    """Returns whether the notebook has any of it."""
    name = re.sub("^(model|dataset|space)s--", "", request.name).replace("--", "/").replace("___", "/")
    try:
        found = source.archives(replace(request, into=""))
        members = [member for archive in found for member in archive.members.values()]
        with _filling:
            # A revision is named only when all of its files are there.
            ordered = sorted(members, key=lambda each: ("/refs/" in each.name, each.is_link))
            new = [member for member in ordered if _put(member, Path(request.into, member.name))]
            if new:
                Path(request.into, new[0].name.partition("/")[0], FROM_NOTEBOOK).touch()
    except (TrainerError, OSError) as error:
        if request.patience_s is None:
            post({"kind": "note", "text": f"{name} could not be copied from the notebook: {error}."})
        return False
    if new:
        post({"kind": "note", "text": f"The job cannot download {name}, so that is from the notebook's cache."})
    return bool(members)


def _put(member: Member, path: Path) -> bool:
    """Returns whether it was lacking. Only a name of a revision ever changes."""
    if os.path.exists(path) and ("/refs/" not in member.name or member.is_at(path)):
        return False
    archives.make_link(path, os.fsdecode(member.read())) if member.is_link else member.extract(path)
    return True
