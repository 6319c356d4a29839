"""The package's own messages: displays in a notebook, so that they never mix with a cell's stdout."""

import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from html import escape
from typing import Any

from humanize import naturaldelta, naturalsize

MARK = "jupyter_trainer"
"""The key in a display's metadata that tells it from the job's own."""
BAR = "▕"
"""The character that begins a progress bar."""
_SHUTDOWN_FOLLOWS_S = 0.3
_MEASURED_S, _LONG_S, _REDRAW_S = 2, 10, 0.1
_collector: ContextVar[list[str] | None] = ContextVar("collector", default=None)


def shell() -> Any:
    """The running IPython shell, or None."""
    ipython = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()


def in_kernel() -> bool:
    """Whether this is a Jupyter kernel, whose displays can change. IPython in a terminal is not."""
    return hasattr(shell(), "kernel")


def has_front_end() -> bool:
    """Whether a person is at a kernel's front end. Those that run a notebook headless take no input."""
    return bool(getattr(getattr(shell(), "kernel", None), "_allow_stdin", False))


def can_ask() -> bool:
    """Whether `input` reaches a person."""
    return has_front_end() if in_kernel() else bool(sys.stdin and sys.stdin.isatty())


def is_shutting_down() -> bool:
    """Tell whether an interrupt was the start of a kernel's restart, as in Jupyter it may be. This waits a moment."""
    deadline = time.monotonic() + _SHUTDOWN_FOLLOWS_S * in_kernel()
    while not (is_over := getattr(shell(), "exit_now", False)) and time.monotonic() < deadline:
        time.sleep(0.01)
    return is_over


@contextmanager
def collected() -> Iterator[list[str]]:
    """Keep the notes and warnings that would be shown, for a caller that has no cell."""
    token = _collector.set(said := list[str]())
    try:
        yield said
    finally:
        _collector.reset(token)


def start_thread(work: Callable[..., object], *arguments: object, name: str | None = None) -> threading.Thread:
    """Call `work` in a daemon thread whose displays stay with the cell that is running now."""
    thread = threading.Thread(target=copy_context().run, args=(work, *arguments), name=name, daemon=True)
    thread.start()
    return thread


def display(bundle: dict[str, Any], kind: str, **options: Any) -> None:
    """Publish a display of ours, unless messages are being collected. `bundle` must have a `text/plain` form."""
    if _collector.get() is None:
        shell().display_pub.publish(bundle, {MARK: {"kind": kind}}, **options)


def answer(text: str) -> None:
    """Show a command's output: as a display in IPython, and else on stdout."""
    if shell():
        display({"text/plain": text}, "answer")
    else:
        print(text)


def note(text: str, kind: str = "note") -> None:
    if (said := _collector.get()) is not None:
        said.append(text)
    elif shell():
        # As HTML too, since a front end breaks plain text in mid-word.
        display({"text/plain": text, "text/html": paragraph(text)}, kind)
    else:
        print(text, file=sys.stderr)


def paragraph(text: str) -> str:
    """One of our messages as HTML, with what is between backticks as code."""
    body = re.sub(r"`([^`\n]+)`", r"<code>\1</code>", escape(text))
    return f'<div class="mathjax_ignore tex2jax_ignore" style="white-space: pre-wrap">{body}</div>'


def warn(text: str) -> None:
    note(f"Warning: {text}", "warning")


def command(words: str) -> str:
    """Spell one of our commands as the user would type it here, in a notebook or in a shell."""
    return f"`%train {words}`" if shell() else f"`jupyter trainer {words}`"


def progress_bar(done: int, total: int) -> str:
    filled = 20 * done // max(total, 1)
    return f"{BAR}{'█' * filled}{'░' * (20 - filled)}▏ {naturalsize(done)} of {naturalsize(total)}"


class Transfer:
    """Words the progress of transfers, one after another, with the time that is left."""

    _speed = 10e6
    """In bytes a second: that of this process's last long transfer, or a guess."""

    def __init__(self) -> None:
        self._what, self._began, self._done_then = ("", 0), 0.0, 0
        self._due = 0.0

    def is_due(self, done: int, total: int) -> bool:
        """Tell whether it is time to show the progress again. That of a small transfer never is."""
        if total <= 1 << 20 or (done < total and time.monotonic() < self._due):
            return False
        self._due = time.monotonic() + _REDRAW_S
        return True

    def text(self, verb: str, done: int, total: int) -> str:
        if self._what != (verb, total):
            self._what, self._began, self._done_then = (verb, total), time.monotonic(), done
        if (took_s := time.monotonic() - self._began) > _MEASURED_S and done > self._done_then:
            Transfer._speed = (done - self._done_then) / took_s
        left_s, bar = (total - done) / self._speed, f"{verb} {progress_bar(done, total)}"
        return f"{bar}, {naturaldelta(left_s)} left at {naturalsize(self._speed)}/s" if left_s > _LONG_S else bar


@contextmanager
def progress_of(verb: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a function for the bytes done and the total. It shows them if the work takes more than a moment."""
    shown, due = LiveText("status"), time.monotonic() + 1

    def show(done: int, total: int) -> None:
        nonlocal due
        if time.monotonic() > due:
            due = time.monotonic() + _REDRAW_S
            shown.show_status(f"{verb} {progress_bar(done, total)}")

    try:
        yield show
    finally:
        shown.show("")


class LiveText:
    """One display that changes. Where displays cannot, as in a terminal, only lasting texts are shown."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._id = os.urandom(16).hex()
        self._shown: str | None = None
        self._erase = ""

    def show(self, text: str, html: str = "", *, lasting: bool = False) -> None:
        if in_kernel():
            if text != (self._shown or ""):
                bundle = {"text/plain": text} | ({"text/html": html} if html else {})
                display(bundle, self._kind, transient={"display_id": self._id}, update=self._shown is not None)
                self._shown = text
        elif lasting and text and text != self._shown:
            sys.stderr.write(self._erase)
            note(text)
            self._shown, self._erase = text, ""

    def show_status(self, text: str, html: str = "") -> None:
        """Show a status. A terminal prints each new text, but redraws one line for a progress bar."""
        if in_kernel() or BAR not in text:
            self.show(text, html, lasting=True)
        elif sys.stderr.isatty() and text != self._shown:
            print(f"\r\x1b[K{text}\r", end="", file=sys.stderr, flush=True)
            self._shown, self._erase = text, "\x1b[K"

    def was_cleared(self) -> None:
        """Note a `clear_output`, after which the next text needs a new display."""
        self._shown = None
