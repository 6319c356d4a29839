"""Tells the calls that the user's own code makes from those of a library."""

import functools
import sys
import traceback
from collections.abc import Callable
from typing import Any

from ..variables import own_modules

_WRAPPERS = (__name__, f"{__package__}.native_readers")
"""Several of our own wrappers may lie around one method."""


def watch(cls: type, method: str, note: Callable[[Any, Any], object], *, may_be_indirect: bool) -> None:
    """After each call of that method by the user's code, call `note` with the object and the result.

    With `may_be_indirect`, a call that the user's code makes through the standard library counts too.
    """
    original = getattr(cls, method)

    @functools.wraps(original)
    def call_and_note(self: Any, /, *arguments: Any, **options: Any) -> Any:
        result = original(self, *arguments, **options)
        if is_users_call(may_be_indirect):
            note(self, result)
        return result

    setattr(cls, method, call_and_note)


def is_users_call(may_be_indirect: bool, ours: tuple[str, ...] = _WRAPPERS) -> bool:
    """Tell whether the user's code has called, but for frames of the modules that begin as those of `ours` do."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = str(frame.f_globals.get("__name__"))
        is_between = module.partition(".")[0] in sys.stdlib_module_names and may_be_indirect
        if not is_between and not module.startswith(ours):
            return own_modules.is_users(module)
    return False
