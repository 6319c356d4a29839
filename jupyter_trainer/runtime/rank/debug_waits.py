"""Has a rank wait for a debugger: before the cell, at `breakpoint()`, and after an exception.

It tells the lead of each `DebugEvent`. Its orders are `debug`, which brings debugpy; `pdb`, which says that someone is
there to prompt; `answer`; `release`; and `stay`, which stops and starts the clock of a hold.
"""

import _thread
import functools
import inspect
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from types import FrameType
from typing import TYPE_CHECKING, Any

from .. import system
from ..folder.plan import Plan
from ..imports import when_imported
from ..processes import unseen_thread
from ..protocol import messages
from ..protocol.wire import Message
from . import link
from .failures import is_lost_peer
from .questions import Questions

if TYPE_CHECKING:
    from .debuggee import Debuggee
    from .pdb_prompt import PdbPrompt

_LOOK_S = 0.05
_PATIENCE = timedelta(days=1)


class DebugWaits:
    def __init__(self, plan: Plan, cell: str, earlier: "DebugWaits | None" = None) -> None:
        """`earlier` are those of a session's last cell. debugpy can be started only once in a process."""
        self._started: Debuggee | None = earlier._started if earlier else None
        self._is_closed = False
        self._plan, self._places = plan, {"cell": cell, "work": os.getcwd()}
        self._debuggee: Debuggee | None = None
        self._is_released, self._holding = threading.Event(), threading.Lock()
        self._has_waited_in_vain = self._stays = False
        self._passed_over: set[str] = set()
        self._may_prompt = self._has_had_debugger = False
        self._pdb: PdbPrompt | None = None
        self._place = ("", "")
        """The reason and the place of the rank's last stop."""
        self._questions = Questions(plan)
        self._questions.install()
        sys.breakpointhook = self._at_breakpoint
        signal.signal(system.NUDGE, lambda *_: self._debuggee.trace_this_thread() if self._debuggee else None)
        if plan.debug or plan.debug_on_error:
            when_imported("torch.distributed.distributed_c10d", _make_patient)

    def obey(self, order: Message) -> None:
        if order["kind"] == "release":
            if "where" in order:  # The rank may not have got there yet.
                self._passed_over.add(order["where"])
            self._is_released.set()
        elif order["kind"] == "answer":
            self._questions.take(order)
        elif order["kind"] == "pdb":
            self._may_prompt = True
        elif order["kind"] == "stay":
            self._stays = order["is_on"]
        elif order["kind"] == "debug" and not self._debuggee:
            self._listen(order)

    def close(self) -> None:
        self._is_closed = True

    @contextmanager
    def around(self, namespace: dict[str, Any]) -> Iterator[None]:
        """Wait for a debugger before the cell's code and after its exception, as the options say."""
        try:
            if self._plan.debug:
                self._hold("start")
            yield
        except Exception as error:
            # An interrupt ends the wait, and the error is still the one to report.
            with suppress(KeyboardInterrupt):
                self._after_error(error)
            raise
        finally:
            if self._pdb:
                self._pdb.leave()
            if self._debuggee:
                self._debuggee.finish(namespace)

    def _after_error(self, error: Exception) -> None:
        plan = self._plan
        if os.getpid() != link.process or (plan.world_size > 1 and is_lost_peer(error)):
            return
        if plan.debug_on_error and self._hold("error", type(error).__name__, lambda: self._may_prompt):
            self._prompt().examine(error.__traceback__)
        if debuggee := self._attached():
            link.tell(messages.ShowsError())
            debuggee.show(error, plan.debug_timeout_s, only_if_asked=not plan.debug_on_error)

    def _at_breakpoint(self, *arguments: Any, **options: Any) -> None:
        caller = sys._getframe(1)
        if os.environ.get("PYTHONBREAKPOINT") == "0":
            return
        if os.getpid() != link.process:
            print("breakpoint() is passed over in a child process. Try it with num_workers=0.", file=sys.stderr)
            return
        where = f"line {caller.f_lineno} of {self._name(caller.f_code)}"
        if self._hold("breakpoint", where, lambda: self._may_prompt and not self._has_had_debugger):
            self._prompt().stop_at(caller)
        elif debuggee := self._attached():
            debuggee.stop_at(caller)

    def _prompt(self) -> "PdbPrompt":
        from .pdb_prompt import PdbPrompt

        if self._debuggee:
            self._debuggee.allow_pdb()
        self._pdb = self._pdb or PdbPrompt(self._places["cell"], self._read_command, self._after_pdb)
        return self._pdb

    def _read_command(self) -> str | None:
        """pdb's prompt is a hold too, which a debugger, a release and the time limit all end."""
        from .pdb_prompt import PROMPT

        with self._held(*self._place, is_in_pdb=True) as is_over:
            return self._questions.ask_for_pdb(PROMPT, is_over)

    def _after_pdb(self, frame: FrameType) -> None:
        if debuggee := self._attached():
            debuggee.stop_at(frame)
        elif self._debuggee:
            self._debuggee.trace_this_thread()

    def _name(self, code: Any) -> str:
        if code.co_name != "<module>":
            return f"{code.co_name}()"
        return "the cell" if code.co_filename == self._places["cell"] else os.path.basename(code.co_filename)

    def _attached(self) -> "Debuggee | None":
        return self._debuggee if self._debuggee and self._debuggee.is_attached else None

    def _hold(self, why: str, where: str = "", may_prompt: Callable[[], bool] = bool) -> bool:
        """Wait until a debugger is attached, the rank is released or the time is up. Returns whether to prompt."""
        # A breakpoint in a loop would wait again in each round.
        if self._attached() or where in self._passed_over or (why == "breakpoint" and self._has_waited_in_vain):
            return False
        self._place = (why, where)
        with self._held(why, where) as is_over:
            while not is_over():
                if may_prompt():
                    return True
                self._is_released.wait(_LOOK_S)
        return False

    @contextmanager
    def _held(self, why: str, where: str, *, is_in_pdb: bool = False) -> Iterator[Callable[[], bool]]:
        """Tell the lead of a hold. Gives the function that says whether it is over."""
        deadline = time.monotonic() + self._plan.debug_timeout_s

        def is_late() -> bool:
            return time.monotonic() > deadline and not self._stays

        def is_over() -> bool:
            return bool(self._attached()) or self._is_released.is_set() or where in self._passed_over or is_late()

        with self._holding:
            self._is_released.clear()
            link.tell(messages.Held(why, where, is_in_pdb))
            try:
                yield is_over
            finally:
                self._has_had_debugger |= bool(self._attached())
                was_in_vain = is_late() and not self._attached()
                self._has_waited_in_vain |= was_in_vain
                if self._is_released.is_set():
                    self._passed_over.add(where)
                link.tell(messages.Unheld(was_in_vain))

    def _listen(self, order: Message) -> None:
        from .debuggee import Debuggee

        try:
            self._debuggee = self._started = self._started or Debuggee(order)
            self._debuggee.cell = self._places["cell"]
        except Exception as error:
            facts: Message = {"problem": f"{type(error).__name__}: {error}"}
        else:
            facts = {"port": self._debuggee.port, **self._places}
            _thread.interrupt_main(system.NUDGE)
            unseen_thread(self._report_clients).start()
        link.tell(messages.Listening(facts), in_order=False)

    def _report_clients(self) -> None:
        was_attached = False
        while not self._is_closed:
            time.sleep(_LOOK_S)
            if bool(self._attached()) != was_attached:
                was_attached = not was_attached
                link.tell(messages.Attached() if was_attached else messages.Detached(), in_order=False)


def _make_patient(c10d: Any) -> None:
    """The other ranks wait in a collective while one is being debugged."""
    os.environ.setdefault("TORCH_NCCL_ENABLE_MONITORING", "0")
    for name in ("init_process_group", "new_group"):
        setattr(c10d, name, _with_long_timeout(getattr(c10d, name)))


def _with_long_timeout(function: Any) -> Any:
    @functools.wraps(function)
    def patient(*arguments: Any, **options: Any) -> Any:
        call = inspect.signature(function).bind(*arguments, **options)
        call.arguments["timeout"] = _PATIENCE
        return function(*call.args, **call.kwargs)

    return patient
