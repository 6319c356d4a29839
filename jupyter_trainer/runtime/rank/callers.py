"""Tells the calls that the user's own code makes from those of a library."""

import sys
import traceback

from ..variables import own_modules


def is_users_call(*, may_be_indirect: bool) -> bool:
    """Whether the user's code has called the function that asks; if `may_be_indirect`, through the standard library."""
    for frame, _ in traceback.walk_stack(sys._getframe(2)):
        module = str(frame.f_globals.get("__name__"))
        is_between = module.partition(".")[0] in sys.stdlib_module_names and may_be_indirect
        # Several of our own wrappers may lie around one method.
        if not is_between and frame.f_code.co_name != "start_and_note":
            return own_modules.is_users(module)
    return False
