"""Adds one configuration to VS Code's launch.json, and leaves every other character of it as it is."""

import codecs
import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...errors import TrainerError

ENTRY = "Attach to jupyter-trainer"
_EMPTY = '{\n    "version": "0.2.0",\n    "configurations": []\n}\n'
_TOKEN = re.compile(r'//[^\r\n]*|/\*.*?\*/|("(?:\\.|[^"\\])*"|[][{}])', re.DOTALL)


def workspace(folder: Path) -> Path:
    """Find the nearest folder with `.vscode` or `.git`, but not the user's home, where `.vscode` holds extensions."""
    above = [each for each in (folder, *folder.parents) if each not in (Path.home(), *Path.home().parents)]
    return next((each for each in above if (each / ".vscode").is_dir() or (each / ".git").exists()), folder)


def add(folder: Path, entry: dict[str, Any]) -> Path:
    """Add the entry to the folder's `launch.json`, in place of any of the same name. Returns that file."""
    path = folder / ".vscode/launch.json"
    try:
        target = path.resolve()
        before = target.read_bytes() if target.exists() else b""
        encoding = "utf-16" if before.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8"
        after = _with_entry(before.decode(encoding), entry).encode(encoding)
        target.parent.mkdir(exist_ok=True)
        (partial := target.with_name(f"{target.name}.partial")).write_bytes(after)
        if before:
            shutil.copymode(target, partial)
        partial.replace(target)
    except OSError as error:
        raise TrainerError(f"{path} cannot be written: {error.strerror}. Add the configuration by hand.") from None
    except ValueError as error:
        raise TrainerError(f"{path} is left as it is: {error}. Mend it, or add the configuration by hand.") from None
    return path


def _with_entry(text: str, entry: dict[str, Any]) -> str:
    import json5

    newline = "\r\n" if "\r\n" in text else "\n"
    if not any(_tokens(text)) and not _TOKEN.sub("", text).strip("\ufeff \t\r\n"):
        text += (newline if text.strip("\ufeff") else "") + _EMPTY.replace("\n", newline)
    whole = json5.loads(text.removeprefix("\ufeff"))
    if not isinstance(whole, dict) or not isinstance(listed := whole.get("configurations", []), list):
        raise ValueError('it has no list of "configurations"')
    step = match[0] if (match := re.search(r'^[ \t]+(?="(version|configurations)")', text, re.MULTILINE)) else "    "
    ours = json.dumps(entry, indent=step).replace("\n", newline + 2 * step)
    if "configurations" not in whole:
        at = next(_tokens(text))[0].end()
        text = f'{text[:at]}{newline}{step}"configurations": []{"," * bool(whole)}{text[at:]}'
    opening, spans = _configurations(text)
    for start, end in spans:
        if json5.loads(text[start:end]).get("name") == entry["name"]:
            return text[:start] + ours + text[end:]
    return f"{text[:opening]}{newline}{2 * step}{ours}{',' if listed else newline + step}{text[opening:]}"


def _tokens(text: str) -> Iterator[tuple[re.Match[str], int]]:
    """Yield the strings and brackets outside comments, each with the number of brackets around it."""
    depth = 0
    for token in (each for each in _TOKEN.finditer(text) if each[1]):
        depth -= token[1] in "]}"
        yield token, depth
        depth += token[1] in "[{"


def _configurations(text: str) -> tuple[int, list[tuple[int, int]]]:
    """Find where the inside of the list "configurations" begins, and the spans of its objects."""
    tokens, previous = _tokens(text), ""
    for token, depth in tokens:
        if (previous, token[1], depth) == ('"configurations"', "[", 1):
            break
        previous = token[1]
    else:
        raise ValueError('its "configurations" are not written as JSON')
    edges = []
    for inner, depth in tokens:
        if depth < 2:
            break
        edges += [inner.start()] if (inner[1], depth) == ("{", 2) else [inner.end()] * ((inner[1], depth) == ("}", 2))
    return token.end(), list(zip(edges[::2], edges[1::2], strict=True))
