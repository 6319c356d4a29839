"""What the notebook's names meant when each job was sent, so that `pull` can tell what has been rebound.

This must keep no value alive. One that cannot be referred to weakly, such as a list, is let go of by `release`.
"""

import weakref
from collections.abc import Iterator, MutableMapping
from pathlib import Path
from typing import Any

from ...runtime.variables import holders
from ...runtime.variables.ledger import SCALARS


class _Bindings(MutableMapping[str, Any]):
    def __init__(self) -> None:
        self.weak: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self.strong: dict[str, Any] = {}

    def __setitem__(self, name: str, value: Any) -> None:
        del self[name]
        (self.weak if type(value).__weakrefoffset__ else self.strong)[name] = value

    def __getitem__(self, name: str) -> Any:
        return self.strong[name] if name in self.strong else self.weak[name]

    def __delitem__(self, name: str) -> None:
        self.strong.pop(name, None)
        self.weak.pop(name, None)

    def __iter__(self) -> Iterator[str]:
        return iter([*self.strong, *self.weak])

    def __len__(self) -> int:
        return len(self.strong) + len(self.weak)


_at_sending: dict[Path, _Bindings] = {}
holders.own_tables.append(_at_sending)


def remember(job: Path, namespace: dict[str, Any]) -> None:
    _at_sending[job] = _Bindings()
    _at_sending[job].update(dict(namespace))


def of(job: Path) -> MutableMapping[str, Any] | None:
    """The names that have kept their values since. None for a job of another kernel."""
    return _at_sending.get(job)


def forget(job: Path) -> None:
    _at_sending.pop(job, None)


def held_names() -> set[str]:
    """Give the names whose values may be large, and are freed only by `release`."""
    return {name for each in _at_sending.values() for name, value in each.strong.items() if type(value) not in SCALARS}


def release(namespace: dict[str, Any]) -> None:
    """Let go of the values whose names have moved on."""
    for strong in (each.strong for each in _at_sending.values()):
        for name in [name for name, value in strong.items() if namespace.get(name, strong) is not value]:
            del strong[name]
