"""The last lines of a job's log, or of those that match a search, as a terminal would show them.

The browser gets one such page, so its work does not grow with the job.
"""

import math
import re
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Container
from dataclasses import dataclass, field

from ..runtime.protocol.wire import Message
from .json_types import LogPage

LINES, LINE_CHARS = 500, 2000
_CURSOR_UP = "\x1b[A"
_MOVES = re.compile(r"(\r*\n|\r|\x08+|\x1b\[A)")
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_NESTED_BARS = 8

_Writer = tuple[int | None, str]
"""A rank, or None for pip, and its stream."""


@dataclass
class _Cursor:
    """One writer's unfinished lines: the one that it is on, and those that it has moved up from."""

    line: str = ""
    starts_over: bool = False
    below: list[str] = field(default_factory=list)


class LogWindow:
    """Give it a journal's records in order. With `until`, it ends at the line of that number."""

    def __init__(self, ranks: Container[int], search: str = "", until: float = math.inf, size: int = LINES) -> None:
        self._ranks, self._search, self._until = ranks, search.casefold(), until
        self._lines: deque[tuple[int, _Writer, str]] = deque(maxlen=size)
        self._latest: deque[tuple[_Writer, str]] = deque(maxlen=_NESTED_BARS)
        self._cursors: dict[_Writer, _Cursor] = defaultdict(_Cursor)
        self._total = self._matches = self._later = self._next_until = 0

    def add(self, record: Message) -> None:
        if record["kind"] in ("output", "traceback") and record["rank"] in self._ranks:
            self._write((record["rank"], record.get("stream", "stderr")), record["text"])
        elif record["kind"] == "setup" and record["node"] == 0:
            self._write((None, "stdout"), record["text"])

    def page(self) -> LogPage:
        unfinished = [
            (writer, text)
            for writer, cursor in self._cursors.items()
            for text in (cursor.line, *reversed(cursor.below))
            if text
        ]
        numbered = [(self._total + i, writer, text) for i, (writer, text) in enumerate(unfinished, 1)]
        shown = [line for line in numbered if line[0] <= self._until and self._is_match(line[2])]
        beyond = [number for number, _, text in numbered if number > self._until and self._is_match(text)]
        is_next_full = self._later >= (self._lines.maxlen or 0)
        return {
            "later": self._later + len(beyond),
            "next_until": self._next_until if is_next_full else self._total + len(unfinished),
            "lines": [(number, rank, _cut(text)) for number, (rank, _), text in (*self._lines, *shown)],
            "total": self._total + len(unfinished),
            "matches": self._matches + len(shown),
        }

    def _write(self, writer: _Writer, text: str) -> None:
        cursor, text = self._cursors[writer], text.replace("\x1b[1A", _CURSOR_UP)
        if not any(move in text for move in ("\r", "\b", _CURSOR_UP)) and not cursor.below and not cursor.starts_over:
            *whole, rest = (cursor.line + text).split("\n")
            self._finish(writer, whole)
            cursor.line = rest[: LINE_CHARS + 1]
            return
        for piece in filter(None, _MOVES.split(text)):
            if piece.endswith("\n"):
                self._finish(writer, [cursor.line])
                cursor.line, cursor.starts_over = cursor.below.pop() if cursor.below else "", True
            elif piece == "\r":
                cursor.starts_over = True
            elif piece[0] == "\b":
                cursor.line = cursor.line[: -len(piece)]
            elif piece == _CURSOR_UP:
                self._reopen(writer, cursor)
            else:
                cursor.line = (piece if cursor.starts_over else cursor.line + piece)[: LINE_CHARS + 1]
                cursor.starts_over = False

    def _finish(self, writer: _Writer, texts: list[str]) -> None:
        first, self._total = self._total + 1, self._total + len(texts)
        self._latest.extend((writer, text[: LINE_CHARS + 1]) for text in texts[-_NESTED_BARS:])
        # Most chunks of a flood are only counted.
        if self._search and not self._is_match("\n".join(texts)):
            return
        numbers: range | list[int] = range(first, self._total + 1)
        if self._search:
            numbers = [number for number in numbers if self._is_match(texts[number - first])]
        cut = bisect_right(numbers, self._until)
        numbers, later = numbers[:cut], numbers[cut:]
        if on_next_page := later[: max(0, (self._lines.maxlen or 0) - self._later)]:
            self._next_until = on_next_page[-1]
        self._later += len(later)
        self._matches += len(numbers)
        kept = numbers[-(self._lines.maxlen or 0) :]
        self._lines.extend((number, writer, texts[number - first][: LINE_CHARS + 1]) for number in kept)

    def _reopen(self, writer: _Writer, cursor: _Cursor) -> None:
        """Nested progress bars move up to the line before."""
        if self._latest and self._latest[-1][0] == writer:
            if self._lines and self._lines[-1][0] == self._total:
                self._lines.pop()
                self._matches -= 1
            elif self._total > self._until and self._is_match(self._latest[-1][1]):
                self._later -= 1
            self._total -= 1
            cursor.below.append(cursor.line)
            cursor.line = self._latest.pop()[1]

    def _is_match(self, text: str) -> bool:
        return not self._search or self._search in _ESCAPES.sub("", text).casefold()


def _cut(text: str) -> str:
    return text if len(text) <= LINE_CHARS else f"{text[:LINE_CHARS]}…"
