"""Splits a magic's line into words, and fills in `$name` and `{expression}` from the notebook.

`shlex` cannot do this: it forgets which text was in single quotes, and splits `{a + b}`.
"""

import os
import re
from typing import Any

from ..errors import OptionError

_OPEN = f"\ue000{os.urandom(8).hex()}:"
"""Begins a marker. No text of the user's has it."""
_MARKER = re.compile(f"{_OPEN}([0-9]+)\ue001")
_SIMPLE_PLACE = re.compile(r"\$\$|\{\{|\}\}|\$[^\W\d]\w*|\$\{[^\W\d]\w*\}")
_STRING = re.compile(r"""'[^']*'|"[^"]*\"""")


class Line:
    """`words` hold a marker for each place to fill, so that no value can become an option or two words."""

    def __init__(self, text: str, namespace: dict[str, Any]) -> None:
        self._text, self._namespace = text, namespace
        self._at = 0
        self._places: list[str] = []
        self.words: list[str] = []
        while (rest := text[self._at :].lstrip()) and not rest.startswith("#"):
            self._at = len(text) - len(rest)
            is_python = rest.startswith("--sweep=") or (self.words[-1:] == ["--sweep"] and rest[0] not in "'\"")
            self.words.append(self._python_word() if is_python else self._word())

    def expand(self, word: str) -> str:
        return _MARKER.sub(lambda match: self._value(self._places[int(match[1])]), word)

    def verbatim(self, word: str) -> str:
        return _MARKER.sub(lambda match: self._places[int(match[1])].replace('\\"', '"'), word)

    def _word(self) -> str:
        text, word, quote = self._text, "", ""
        while self._at < len(text) and (quote or not text[self._at].isspace()):
            char, end = text[self._at], self._at + 1
            if char == quote or (not quote and char in "'\""):
                quote = "" if quote else char
            elif quote == '"' and text.startswith('\\"', self._at):
                word, end = word + '"', end + 1
            elif quote != "'" and (place_end := self._end_of_place()):
                word, end = f"{word}{_OPEN}{len(self._places)}\ue001", place_end
                self._places.append(text[self._at : end])
            else:
                word += char
            self._at = end
        if quote:
            raise OptionError(f"The line has a {quote} that is never closed.")
        return word

    def _python_word(self) -> str:
        start, text = self._at, self._text
        while self._at < len(text) and not text[self._at].isspace():
            self._at = (text[self._at] in "[({" and self._end_of_brackets()) or self._at + 1
        return text[start : self._at]

    def _end_of_place(self) -> int | None:
        if match := _SIMPLE_PLACE.match(self._text, self._at):
            return match.end()
        return self._end_of_brackets() if self._text[self._at] == "{" else None

    def _end_of_brackets(self) -> int | None:
        at, depth = self._at, 0
        while at < len(self._text):
            string = _STRING.match(self._text, at)
            depth += (self._text[at] in "[({") - (self._text[at] in "])}")
            at = string.end() if string else at + 1
            if not depth:
                return at
        return None

    def _value(self, place: str) -> str:
        if place in ("$$", "{{", "}}"):
            return place[0]
        expression = place.removeprefix("$")
        expression = expression[1:-1] if expression.startswith("{") else expression
        try:
            return str(eval(expression.strip(), dict(self._namespace)))
        except Exception as error:
            raise OptionError(
                f"{place} cannot be filled in from the notebook: {type(error).__name__}: {error}. "
                "Define it first, or put the text in single quotes to keep it as it is."
            ) from None
