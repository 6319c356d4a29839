"""The package's own messages: displays in a notebook, so that they never mix with a cell's stdout."""

import os
import sys
from typing import Any

MARK = "jupyter_trainer"
"""The key in a display's metadata that tells it from the job's own."""


def shell() -> Any:
    """The running IPython shell, or None."""
    ipython = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()


def _display(text: str, kind: str, **options: Any) -> None:
    shell().display_pub.publish({"text/plain": text}, {MARK: {"kind": kind}}, **options)


def answer(text: str) -> None:
    """What a command was asked for."""
    if shell():
        _display(text, "answer")
    else:
        print(text)


def note(text: str, kind: str = "note") -> None:
    if shell():
        _display(text, kind)
    else:
        print(text, file=sys.stderr)


def warn(text: str) -> None:
    note(f"Warning: {text}", "warning")


def command(words: str) -> str:
    """A command as the user would type it here."""
    return f"`%train {words}`" if shell() else f"`jupyter trainer {words}`"


class LiveText:
    """One display that changes. Where displays cannot, as in a terminal, only lasting texts are shown."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._id = os.urandom(16).hex()
        self._shown: str | None = None

    def show(self, text: str, *, lasting: bool = False) -> None:
        if hasattr(shell(), "kernel"):
            if text != (self._shown or ""):
                _display(text, self._kind, transient={"display_id": self._id}, update=self._shown is not None)
                self._shown = text
        elif lasting and text:
            note(text)

    def was_cleared(self) -> None:
        """After `clear_output`, the next text needs a new display."""
        self._shown = None
