"""Carries the attributes that an object's own way of pickling leaves out, as a plain cell would still see them.

That pickling still runs, as it may reopen a file or make a handle anew. The attributes are set after it.
"""

from __future__ import annotations

import io
import re
from functools import lru_cache
from types import FunctionType
from typing import Any

from . import names, own_modules
from .ledger import SCALARS, TEXTS, Ledger
from .memory import Span
from .reducing import PICKLING_HOOKS, Outbound, Reduction
from .references import attributes

_OF_A_PROCESS = re.compile(r"(^|_)(fd|fileno|pid|handle|ptr|pointer|addr|address)$")
"""A number under such a name means nothing in another process."""
_ABSENT = object()


class _Trial(Outbound):
    """The sender of a pickle that is made only to see whether it can be."""

    def claim(self, span: Span) -> int:
        return 0


def reduce_whole(obj: Any, out: Outbound) -> Reduction | None:
    cls = type(obj)
    is_users = _has_users_hooks(cls)
    named = attributes(obj) if not isinstance(out, _Trial) else {}
    if not is_users:
        named = {name: value for name, value in named.items() if _is_apart_from_library(cls, name, value)}
    if not named or isinstance(reduction := obj.__reduce_ex__(5), str):
        return None
    make, arguments, state, items, pairs, setter = (*reduction, None, None, None, None)[:6]
    tables = [each for each in (state if type(state) is tuple else [state]) if type(each) is dict]
    left = {
        name: value
        for name, value in named.items()
        if not any(name in table and (table[name] is value or not is_users) for table in tables)
    }
    carried = {name: value for name, value in left.items() if _can_travel(name, value, out)}
    if not carried:
        return make, arguments, state, items, pairs, setter
    # Where something has to be made anew, what `__setstate__` sets may be about that, and so stands.
    is_exact = is_users and len(carried) == len(left)
    return make, arguments, (state, setter, cls.__name__, carried, is_exact), items, pairs, restore_whole


def restore_whole(obj: Any, content: tuple[Any, Any, str, dict[str, Any], bool]) -> None:
    from .reducers import restore_attributes  # It imports this module.

    (state, setter, name_of_class, carried, is_exact), before = content, attributes(obj)
    if state is not None:
        (setter or getattr(type(obj), "__setstate__", restore_attributes))(obj, state)
    if type(obj).__name__ != name_of_class:  # It has chosen to arrive as something else.
        return
    after = {} if is_exact else attributes(obj)
    spared = {name for name, value in after.items() if before.get(name, _ABSENT) is not value}
    restore_attributes(obj, {name: value for name, value in carried.items() if name not in spared})


def _has_users_hooks(cls: type) -> bool:
    owners = (base for base in cls.__mro__[:-1] if not vars(base).keys().isdisjoint(PICKLING_HOOKS))
    return all(map(own_modules.is_users_class, owners))


def _is_apart_from_library(cls: type, name: str, value: Any) -> bool:
    """Tell whether the library cannot have left it out on purpose: it is not the library's, or is a mere label."""
    is_label = type(value) in (str, int, float) and not name.startswith("_")
    return is_label or (not name.startswith("_") and name not in _names_in_library(cls))


@lru_cache(maxsize=1024)
def _names_in_library(cls: type) -> set[str]:
    members = [vars(base) for base in cls.__mro__ if not own_modules.is_users_class(base)]
    functions = (getattr(each, "fget", each) for table in members for each in table.values() if _is_code(each))
    codes = (each.__code__ for each in functions if type(each) is FunctionType)
    return set().union(*members, *map(names.words, codes))


def _is_code(member: Any) -> bool:
    return type(member) in (FunctionType, property)


def _can_travel(name: str, value: Any, out: Outbound) -> bool:
    from .reducers import Pickler

    if type(value) in SCALARS | TEXTS:
        return not (type(value) is int and _OF_A_PROCESS.search(name))
    trial = _Trial(out.namespace, is_reply=out.is_reply)
    try:
        Pickler(io.BytesIO(), trial, getattr(out, "ledger", Ledger())).dump(value)
    except Exception:
        return False
    return True
