"""Chooses the files that come along with one that a job has opened, as each request costs round trips."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator, Mapping

from ...folder import databases
from ...folder.listings import FOLDER, Entries

_SMALL_BYTES = 4 << 20
_FIRST_COUNT, _MOST_COUNT, _FIRST_BYTES, _MOST_BYTES = 1000, 20_000, 32 << 20, 256 << 20
"""A request grows with those before it, from the first of these to the most."""
_WITHOUT_SUFFIX = 4
"""Files without a suffix are less alike, so that many are read before others follow."""
_FOLDERS_OF_A_SET = 3
"""Once the job has read in that many folders side by side, it is taken to read those beside them too."""
_MARKS_OF_A_MODEL = (".safetensors", "tokenizer.json")
_OF_A_MODEL = (".safetensors", ".json", ".model", ".txt", ".jinja")
"""Hugging Face's libraries read some of these in compiled code, after a `config.json` beside them."""


class Neighbours:
    """`settled` names what is not to be fetched. No neighbour lies in a folder that `holds_notebook`."""

    def __init__(
        self, listed: Mapping[str, Entries], settled: Container[str], holds_notebook: Callable[[str], bool]
    ) -> None:
        self._listed, self._settled, self._holds_notebook = listed, settled, holds_notebook
        self._reads = Counter[str]()
        """By suffix."""
        self._read_in: dict[tuple[str, str], set[str]] = defaultdict(set)
        """The folders in which files have been read, by their parent and the files' suffix."""
        self._count, self._bytes = _FIRST_COUNT, _FIRST_BYTES

    def of(self, name: str) -> Iterator[str]:
        """Name the files that are likely to be read next."""
        (folder, last), suffix = posixpath.split(name), posixpath.splitext(name)[1]
        entries = self._listed[folder]
        if f"{last}{databases.LOG}" in entries:
            yield f"{name}{databases.LOG}"
        if self._holds_notebook(folder):
            return
        if last.endswith("config.json") and any(each.endswith(_MARKS_OF_A_MODEL) for each in entries):
            yield from (path for path, _ in self._files_in(folder, _OF_A_MODEL))
        self._reads[suffix] += 1
        (begun := self._read_in[parent := posixpath.dirname(folder), suffix]).add(folder)
        if self._reads[suffix] > (1 if suffix else _WITHOUT_SUFFIX) and suffix != ".py":
            is_set = len(begun) >= _FOLDERS_OF_A_SET and not self._holds_notebook(parent)
            beside = (
                posixpath.join(parent, each) for each, entry in self._listed.get(parent, {}).items() if entry == FOLDER
            )
            yield from self._series([folder, *(sorted(set(beside) - {folder}) if is_set else ())], suffix)

    def _series(self, folders: list[str], suffix: str) -> Iterator[str]:
        count, room = self._count, self._bytes
        for path, size in (each for folder in folders for each in self._files_in(folder, (suffix,))):
            if size > _SMALL_BYTES:
                continue
            if not count or size > room:
                self._count, self._bytes = min(3 * self._count, _MOST_COUNT), min(3 * self._bytes, _MOST_BYTES)
                return
            count, room = count - 1, room - size
            yield path

    def _files_in(self, folder: str, suffixes: tuple[str, ...]) -> Iterator[tuple[str, int]]:
        """Go by the order of their names, as then another job's request has the same packs."""
        for name, entry in sorted(self._listed.get(folder, {}).items()):
            is_wanted = name.endswith(suffixes) and (path := f"{folder}/{name}") not in self._settled
            if is_wanted and entry and not isinstance(entry, str):
                yield path, entry[0]
