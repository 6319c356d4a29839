"""Defines the placeholder that the notebook has for a value that stays in a session."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from humanize import naturalsize

from ... import console
from ...errors import TrainerError
from ...jobs.sessions import SessionFolder
from ...runtime.session.kept import KeptValue
from .stand_in import StandIn


def describe(facts: KeptValue) -> str:
    return f"{facts.type}, {naturalsize(facts.bytes)}" if facts.bytes else facts.type


@dataclass
class Whereabouts:
    name: str
    """That of the variable in the session."""
    session: str
    folder: Path
    backend: str
    facts: KeptValue
    loss: str = ""
    """Why the value is gone, if that is known."""
    holders: list[Any] = field(default_factory=list, repr=False)
    """The lists and dicts in which a cell is about to meet the placeholder."""

    @property
    def description(self) -> str:
        return describe(self.facts)

    @property
    def known_loss(self) -> str:
        """Why the value is gone, also if another process has removed its session."""
        return self.loss or ("" if SessionFolder(self.folder).exists else f"Session {self.session} has been removed.")

    def lost(self, why: str) -> TrainerError:
        session = SessionFolder(self.folder)
        is_name_refused = session.about.is_lost and session.about.kept
        run = f"After `%train end {self.session}`, run" if is_name_refused else "Run"
        return TrainerError(
            f'"{self.name}" ({self.description}), which job {self.facts.job} had made, is lost. {why} '
            f"{run} the cell that made it again."
        )


class Kept(StandIn):
    """Stands for a value that a session keeps. A cell that uses it gets the value; so does `%train fetch NAME`.

    It shows the value's type, size and place.
    """

    __slots__ = ("_whereabouts",)
    _whereabouts: Whereabouts

    def __init__(self, whereabouts: Whereabouts) -> None:
        object.__setattr__(self, "_whereabouts", whereabouts)

    def _describe(self) -> str:
        where = self._whereabouts
        fate = "lost with" if where.known_loss else "kept in"
        return f"<{where.description}, {fate} session {where.session} ({where.backend})>"

    def _refuse(self) -> NoReturn:
        where = self._whereabouts
        if loss := where.known_loss:
            raise where.lost(loss)
        obstacle = where.facts.obstacle
        fetch = f", as {obstacle}" if obstacle else f". `%train fetch {where.name}` brings it here"
        raise TrainerError(
            f'"{where.name}" ({where.description}) is kept in session {where.session}{fetch}. '
            f"A cell with `%%train --session {where.session}` uses it there."
        )


def whereabouts(placeholder: Kept) -> Whereabouts:
    return placeholder._whereabouts


def placeholders(namespace: dict[str, Any]) -> dict[str, Whereabouts]:
    """Return the notebook's placeholders by variable, but for those in IPython's record of outputs."""
    found = {name: whereabouts(value) for name, value in namespace.items() if type(value) is Kept}
    return {name: where for name, where in found.items() if name == where.name or not name.startswith("_")}


def replace_everywhere(pairs: Iterable[tuple[Any, Any]], folder: Path, namespace: dict[str, Any]) -> None:
    """For each pair of a placeholder of the session in `folder` and its value, put the value wherever the first is.

    After a cell that has only shown it, it is also in `_`, `Out` and IPython's own record of those.
    """
    found = {id(old): (old, new) for old, new in pairs if type(old) is Kept and whereabouts(old).folder == folder}
    shell = console.shell()
    records = [namespace.get("_oh", {}), shell.user_ns_hidden, vars(shell.displayhook)] if shell else []
    holders: list[Any] = [
        namespace,
        *records,
        *(each for old, _ in found.values() for each in whereabouts(old).holders),
    ]
    for holder in {id(each): each for each in holders}.values() if found else ():
        for key, member in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
            if id(member) in found:
                holder[key] = found[id(member)][1]
    for old, _ in found.values():
        whereabouts(old).holders.clear()
