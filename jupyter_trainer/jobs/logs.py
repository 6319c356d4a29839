"""A job's output as text."""

import re
from collections.abc import Container, Iterable, Iterator
from typing import Any

from ..runtime.protocol.wire import Message

_LINE_START = re.compile(r"(?:(?<=\n)|(?<=\r)(?!\n))(?=[^\r])", re.DOTALL)


class Interleaver:
    """Merges several writers into one stream, in which no two share a line."""

    def __init__(self) -> None:
        self._open_line: Any = None
        self._at_margin = True
        self._redraws = False

    def add(self, writer: Any, text: str, prefix: str) -> str:
        """`text` as it is to be written. A carriage return starts the line, and so the prefix, again."""
        lead = ""
        if self._open_line not in (None, writer):
            # A progress bar redraws its line anyway, so the bars of several writers can share one.
            lead, self._at_margin = "" if text.startswith("\r") and self._redraws else "\n", True
        self._open_line = None if text.endswith("\n") else writer
        self._redraws = "\r" in text.rpartition("\n")[2]
        if prefix:
            start = prefix if self._at_margin and not text.startswith("\r") else ""
            text = start + _LINE_START.sub(prefix, text)
        self._at_margin = text.endswith(("\n", "\r"))
        return lead + text


def rank_prefix(record: Message) -> str:
    return f"[rank {record['rank']}] " if "rank" in record else ""


def log_text(records: Iterable[Message], ranks: Container[int], *, prefixed: bool) -> Iterator[str]:
    """Yield what those ranks wrote, their tracebacks, and what pip said on the first node."""
    merged = Interleaver()
    for record in records:
        if record["kind"] in ("output", "traceback") and record["rank"] in ranks:
            writer = (record["rank"], record.get("stream"))
            yield merged.add(writer, record["text"], rank_prefix(record) if prefixed else "")
        elif record["kind"] == "setup" and record["node"] == 0:
            yield merged.add("setup", record["text"], "")


def lines(pieces: Iterable[str], *, keep_ends: bool = False) -> Iterator[str]:
    start: list[str] = []
    for piece in pieces:
        *whole, rest = piece.split("\n")
        for line in whole:
            yield ("".join(start) + line).removesuffix("\r") + "\n" * keep_ends
            start.clear()
        start.append(rest)
    if any(start):
        yield "".join(start)
