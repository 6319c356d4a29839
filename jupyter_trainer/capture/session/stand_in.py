"""Defines objects that are shown in the place of a value that is elsewhere, and that raise on any use."""

import sys
from collections.abc import Callable
from typing import Any, NoReturn

from ... import console

_DESCRIBERS = ("IPython.core.magics.namespace", "IPython.core.oinspect")
"""The modules of `%whos` and `name?`, which call `str` only to describe a variable."""
_INSPECTORS = {"jupyter_trainer", "IPython", "ipykernel", "jedi", "debugpy", "_pydevd_bundle", "unittest", "doctest"}
"""These look at every variable, to show it or to find some of another kind."""
_BINARY = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and xor or"
_OTHERS = (
    "call bytes bool int float complex index round eq ne lt le gt ge len iter next reversed contains getitem setitem "
    "delitem neg pos abs invert enter exit await aiter fspath array setattr delattr format hash reduce_ex"
)
_OPERATORS = (*_BINARY.split(), *(f"r{name}" for name in _BINARY.split()), *_OTHERS.split())
"""The special methods through which code uses a value, without their underscores."""


def _is_users_question() -> bool:
    """Whether the notebook's own code asks, directly or through a library, and not a tool that inspects variables."""
    shell, frame = console.shell(), sys._getframe(2)
    while shell and frame.f_globals is not shell.user_ns:
        if str(frame.f_globals.get("__name__")).partition(".")[0] in _INSPECTORS or not frame.f_back:
            return False
        frame = frame.f_back
    return bool(shell)


def _only_for_tools(answer: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda self: self._refuse() if _is_users_question() else answer(self)


class StandIn:
    """Any use of one raises. Only `type`, `callable` and `is` cannot be refused."""

    __slots__ = ()

    def _describe(self) -> str:
        raise NotImplementedError

    def _refuse(self) -> NoReturn:
        raise NotImplementedError

    # `isinstance` asks for this when the type itself does not fit.
    __class__ = property(_only_for_tools(type))
    __repr__ = _only_for_tools(lambda self: self._describe())
    __dir__ = _only_for_tools(object.__dir__)
    __sizeof__ = _only_for_tools(object.__sizeof__)

    def __str__(self) -> str:
        return self._describe() if sys._getframe(1).f_globals.get("__name__") in _DESCRIBERS else self._refuse()

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") and not _is_users_question():  # As when a front end looks for ways to show it.
            raise AttributeError(name)
        self._refuse()


for _operator in _OPERATORS:
    setattr(StandIn, f"__{_operator}__", lambda self, *arguments, **options: self._refuse())
