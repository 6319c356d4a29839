"""debugpy, in a rank's process. It is loaded only when the notebook sends it."""

import base64
import builtins
import importlib.util
import io
import linecache
import os
import sys
import threading
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from traceback import walk_tb
from types import FrameType
from typing import Any

from .. import system
from ..processes import unseen_thread
from ..protocol.wire import Message
from . import link

_OURS = str(Path(__file__).parents[2])
_DEBUGGERS_NAMES = ("__pydevd", "__exception__")
_REPLY_S = 0.25


class Debuggee:
    """Listens on a loopback `port` from when it is made. `order` has debugpy's `path` here, or its `archive`."""

    def __init__(self, order: Message) -> None:
        # It concerns breakpoints in the standard library's frozen modules alone.
        os.environ.setdefault("PYDEVD_DISABLE_FILE_VALIDATION", "1")
        if "archive" in order:
            os.environ["PYDEVD_LOAD_NATIVE_LIB"] = "0"
        with _keeping_breakpoint():
            self._debugpy = sys.modules.get("debugpy") or _load(order.get("path") or _unpack(order["archive"]))
            self._debugpy.configure(subProcess=False)
            self.port: int = self._debugpy.listen(("127.0.0.1", 0))[1]
        self._pydevd = sys.modules["pydevd"]
        self._engine = self._pydevd.get_global_debugger()
        self._api = sys.modules["_pydevd_bundle.pydevd_api"].PyDevdAPI()
        self._hide_the_runtime()
        self._let_interrupts_end_stops()
        self.cell = ""
        """The file of the cell that is being debugged."""
        _know_cells(sys.modules["pydevd_file_utils"], lambda: self.cell)
        self._engine.add_dap_messages_listener(self)
        self.heard_at = time.monotonic()
        system.after_fork(self._forget_breakpoints)

    @property
    def is_attached(self) -> bool:
        return bool(self._debugpy.is_client_connected())

    def trace_this_thread(self) -> None:
        """Before Python 3.12, a thread that was there before the debugger must ask for this itself."""
        self._debugpy.debug_this_thread()
        if self._pydevd.PYDEVD_USE_SYS_MONITORING:  # There, that does not undo the `finish` of a session's last cell.
            self._engine.enable_tracing()

    def allow_pdb(self) -> None:
        """pydevd complains when anyone else sets a trace function."""
        sys.modules["pydevd_tracing"].restore_sys_set_trace_func()

    def stop_at(self, frame: FrameType) -> None:
        """Stop now. `debugpy.breakpoint` waits for the frame's next line, which it may not have."""
        with self._untraced() as (thread, _):
            self._engine.set_suspend(thread, self._pydevd.CMD_SET_BREAK)
            self._engine.do_wait_suspend(thread, frame, "line", None)

    @contextmanager
    def _untraced(self) -> Iterator[tuple[threading.Thread, Any]]:
        """Keep what the client evaluates in a stop from being traced. Gives the thread, and pydevd's facts on it."""
        thread, monitoring = threading.current_thread(), self._pydevd.PYDEVD_USE_SYS_MONITORING
        self.trace_this_thread()
        about = self._engine.set_additional_thread_info(thread)
        if monitoring:
            self._pydevd.pydevd_sys_monitoring.stop_monitoring(all_threads=False)
        about.is_tracing += 1
        try:
            yield thread, about
        finally:
            about.is_tracing -= 1
            if monitoring:
                self._pydevd.pydevd_sys_monitoring.start_monitoring(all_threads=False)

    def show(self, error: BaseException, idle_s: float, *, only_if_asked: bool = False) -> None:
        """Stop where it was raised, until the client goes on, detaches, or has asked nothing for `idle_s`.

        With `only_if_asked`, the client must have a breakpoint on uncaught exceptions.
        """
        is_over, self.heard_at = threading.Event(), time.monotonic()

        def resume_when_idle() -> None:
            while not is_over.wait(0.2):
                if time.monotonic() - self.heard_at > idle_s:
                    self._api.request_resume_thread("*")

        unseen_thread(resume_when_idle).start()
        try:
            getattr(self._debugpy, "trigger_exception_handler", self._stop_for)(error, as_uncaught=only_if_asked)
        finally:
            is_over.set()

    def _stop_for(self, error: BaseException, *, as_uncaught: bool) -> None:
        """Stand in for `trigger_exception_handler`, which debugpy 1.8.15 lacks."""
        engine, facts = self._engine, (type(error), error, error.__traceback__)
        frames = [each for each, _ in walk_tb(error.__traceback__) if engine.get_file_type(each) != engine.PYDEV_FILE]
        with self._untraced() as (thread, about):
            if as_uncaught:
                self._pydevd.stop_on_unhandled_exception(engine, thread, about, facts)
            elif frames:
                engine.do_stop_on_unhandled_exception(thread, frames[-1], None, facts)

    def finish(self, namespace: dict[str, Any]) -> None:
        """Saving the results runs the user's code too, and is no place to stop."""
        self._forget_breakpoints()
        for name in [name for name in namespace if str(name).startswith(_DEBUGGERS_NAMES)]:
            del namespace[name]
        # The reply to a last "continue" is still on its way, and the end of this process would cut it off.
        time.sleep(max(0, self.heard_at + _REPLY_S - time.monotonic()))

    def before_send(self, message: Message) -> None:
        """Do nothing. pydevd calls this and `after_receive` on its listeners."""

    def after_receive(self, message: Message) -> None:
        self.heard_at = time.monotonic()

    def _forget_breakpoints(self) -> None:
        """Stop tracing. In a forked child, nobody would hear of a stop."""
        self._engine.breakpoints.clear()
        self._engine.pydb_disposed = self._engine.pydb_disposed or os.getpid() != link.process
        self._engine.disable_tracing()

    def _let_interrupts_end_stops(self) -> None:
        """Have an interrupt resume the thread, which would otherwise stop again on its way out."""
        usual = self._engine.do_wait_suspend

        def wait(*details: Any, **options: Any) -> None:
            try:
                usual(*details, **options)
            except KeyboardInterrupt:
                self._api.request_resume_thread("*")
                raise

        self._engine.do_wait_suspend = wait

    def _hide_the_runtime(self) -> None:
        engine, usual = self._engine, self._engine.get_file_type
        self._api.set_dont_trace_start_end_patterns(engine, (_OURS, *self._debugpy.__path__), ())

        def file_type(frame: FrameType, *details: Any) -> Any:
            is_command_line = frame.f_code.co_filename == "<string>" and not getattr(frame, "f_back", None)
            return engine.PYDEV_FILE if is_command_line else usual(frame, *details)

        engine.get_file_type = file_type


@contextmanager
def _keeping_breakpoint() -> Iterator[None]:
    """pydevd takes over the hook halfway through its import, while the cell goes on in another thread."""
    usual, hook = builtins.breakpoint, sys.breakpointhook
    builtins.breakpoint = hook
    try:
        yield
    finally:
        sys.breakpointhook = hook
        builtins.breakpoint = usual


def _know_cells(files: Any, current_cell: Callable[[], str]) -> None:
    """Teach pydevd's `files` module about the job's cell, and about earlier cells, whose files only the kernel has."""
    exists, set_mappings = files.exists, files.setup_client_server_paths

    def is_cell(name: str) -> bool:
        return linecache.cache.get(name, ())[1:2] == (None,)

    def with_cells_first(mappings: list[tuple[str, str]]) -> None:
        """Set the mappings so that a file's own wins over that of its folder."""
        set_mappings(mappings)
        cell = current_cell()
        to_server, to_client = files.map_file_to_server, files.map_file_to_client
        copy = next((local for local, remote in mappings if remote == cell), None)
        files.map_file_to_server = lambda name: cell if name == copy else name if is_cell(name) else to_server(name)
        files.map_file_to_client = lambda name: (copy, True) if copy and name == cell else to_client(name)

    files.exists = lambda name: is_cell(name) or exists(name)
    files.setup_client_server_paths = with_cells_first
    # Its complaints about breakpoints in files that did not travel would land in the cell's output.
    files.error_once = lambda *complaint: None


def _unpack(archive: str) -> str:
    folder = Path(link.scratch(), f"debugger-{link.rank}")
    with zipfile.ZipFile(io.BytesIO(base64.b64decode(archive))) as files:
        files.extractall(folder / "debugpy")
    return str(folder / "debugpy")


def _load(folder: str) -> Any:
    """Import debugpy from that folder without `sys.path`, which is the cell's."""
    spec = importlib.util.spec_from_file_location("debugpy", os.path.join(folder, "__init__.py"))
    assert spec
    assert spec.loader
    module = sys.modules["debugpy"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
