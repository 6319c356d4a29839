"""Writes a job's output as the cell's own streams, within a bound."""

import re
import sys
import time
from collections import deque

from .. import console

HEAD_LINES, HEAD_CHARS = 2_000, 200_000
TAIL_LINES, TAIL_CHARS = 200, 20_000
_LIVE_LINES, _LIVE_EVERY_S = 10, 0.5
_REDRAWN = re.compile(r"\r[^\r\n]*(?=\r[^\r\n])")


def _write(stream: str, text: str) -> None:
    target = sys.stderr if stream == "stderr" else sys.stdout
    target.write(text)
    target.flush()


class BoundedStreams:
    """Shows the head as it comes, then only the latest lines, and at the end the tail."""

    def __init__(self, job: str) -> None:
        self._job = job
        self.start_over()

    def start_over(self) -> None:
        """Forget what has been shown, as the cell's output has been cleared."""
        self._lines = self._chars = self._line_chars = 0
        self._is_full = False
        self._tail: deque[tuple[str, str]] = deque()
        self._tail_chars = self._omitted_lines = self._omitted_chars = 0
        self._gap = console.LiveText("omitted")
        self._gap_shown_at = 0.0

    def write(self, stream: str, text: str) -> None:
        if len(text) > 4096:
            # Of a progress bar that is being replayed, only the last state matters.
            text = _REDRAWN.sub("", text)
        if not self._is_full:
            head = self._fitting(text)
            _write(stream, head)
            text = text[len(head) :]
            self._is_full = bool(text)
        if text:
            self._tail.append((stream, text))
            self._tail_chars += len(text)
            while self._tail_chars - len(self._tail[0][1]) >= TAIL_CHARS:
                self._omit(self._tail.popleft()[1])

    def _fitting(self, text: str) -> str:
        """Return the start of `text` that the head has room for. What a carriage return overwrites takes none."""
        end = 0
        for piece in re.finditer(r"\r\n|\r|\n|[^\r\n]+", text):
            if self._lines >= HEAD_LINES:
                break
            if piece[0] == "\r":
                self._line_chars = 0
            elif piece[0].endswith("\n"):
                self._lines, self._chars, self._line_chars = (self._lines + 1, self._chars + self._line_chars, 0)
            elif (room := HEAD_CHARS - self._chars - self._line_chars) < len(piece[0]):
                return text[: end + room]
            else:
                self._line_chars += len(piece[0])
            end = piece.end()
        return text[:end]

    def _omit(self, text: str) -> None:
        self._tail_chars -= len(text)
        self._omitted_lines += text.count("\n")
        self._omitted_chars += len(text)

    def refresh(self) -> None:
        if self._tail and time.monotonic() - self._gap_shown_at >= _LIVE_EVERY_S:
            self._gap_shown_at = time.monotonic()
            latest = "".join(text for _, text in self._tail)[-TAIL_CHARS:].rstrip().split("\n")[-_LIVE_LINES:]
            shown = "\n".join(line.rstrip("\r").rpartition("\r")[2][:200] for line in latest)
            self._gap.show(f"… {self._see_the_rest()} The latest lines:\n{shown}")

    def finish(self) -> None:
        whole = "".join(text for _, text in self._tail)
        kept = "".join(whole[-TAIL_CHARS:].splitlines(keepends=True)[-TAIL_LINES:])
        if len(whole) > len(kept) and whole[-len(kept) - 1] != "\n" and "\n" in kept[:-1]:
            kept = kept.partition("\n")[2]
        surplus = len(whole) - len(kept)
        self._omit(whole[:surplus])
        amount = f"{self._omitted_lines:,} lines" if self._omitted_lines > 1 else f"{self._omitted_chars:,} characters"
        self._gap.show(f"… {amount} are not shown. {self._see_the_rest()}" if self._omitted_chars else "", lasting=True)
        for stream, text in self._tail:
            if text[surplus:]:
                _write(stream, text[surplus:])
            surplus = max(0, surplus - len(text))

    def _see_the_rest(self) -> str:
        return f"{console.command(f'logs {self._job} -i all')} has the whole log."
