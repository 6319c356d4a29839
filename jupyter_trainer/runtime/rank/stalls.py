"""Tells from the main thread's stack when a rank waits for something that may never come."""

import sys
import threading
import traceback
from types import FrameType
from typing import Any

from ..protocol.messages import Pickling
from . import link

CHECK_S = 3
_PICKLING_HOOKS = ("__getstate__", "__reduce__", "__reduce_ex__", "__getnewargs__", "__getnewargs_ex__")


class Stalls:
    """Reports a wait that two checks in a row have found. Call `check` every `CHECK_S`."""

    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self._checks_in_rendezvous = 0
        self._hook: FrameType | None = None
        self._reported = ""
        self.is_saving = False

    def check(self) -> None:
        innermost = sys._current_frames().get(threading.main_thread().ident or 0)
        stack = [frame for frame, _ in traceback.walk_stack(innermost)] if innermost else []
        self._check_rendezvous(stack)
        if self.is_saving:
            self._check_pickling(stack)

    def _check_rendezvous(self, stack: list[FrameType]) -> None:
        is_waiting = any(frame.f_code.co_name == "init_process_group" for frame in stack)
        self._checks_in_rendezvous = self._checks_in_rendezvous + 1 if is_waiting else 0
        if self._checks_in_rendezvous == 2:
            text = (
                f"Rank {link.rank} is waiting in init_process_group() for all {self._world_size} ranks to "
                "call it, and gives up at that call's timeout."
            )
            link.tell({"kind": "note", "text": text}, in_order=False)

    def _check_pickling(self, stack: list[FrameType]) -> None:
        hook = next((frame for frame in stack if frame.f_code.co_name in _PICKLING_HOOKS), None)
        what = _describe(hook, stack) if hook and hook is self._hook else ""
        self._hook = hook
        if what != self._reported:
            self._reported = what
            link.tell(Pickling(what), in_order=False)


def _describe(hook: FrameType, stack: list[FrameType]) -> str:
    """Name the object that `hook` is pickling, by its variable or else by the one that is being packed."""
    obj: Any = hook.f_locals.get(hook.f_code.co_varnames[0]) if hook.f_code.co_argcount else None
    namespace = dict(vars(sys.modules["__main__"]))
    own_names = [name for name, value in namespace.items() if value is obj]
    callers = stack[stack.index(hook) + 1 :]
    packed = [name for frame in callers if type(name := frame.f_locals.get("name")) is str and name in namespace]
    method = f"{type(obj).__name__}.{hook.f_code.co_name}"
    return f'"{names[0]}" (in {method})' if (names := own_names or packed) else f"an object in {method}"
