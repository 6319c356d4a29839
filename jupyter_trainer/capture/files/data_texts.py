"""Tells the texts that are data, as a vocabulary's are, from those that may be paths.

A text's looks do not say which it is: "data", ".." and "/usr" are all tokens. The texts that it is kept with do. So
texts are judged by *column*: the items of a list, the keys of a dict, or one field of many records.
"""

import ast
import gc
import os
from collections import defaultdict, deque
from collections.abc import Collection, Container, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice, zip_longest
from pathlib import Path, PurePath
from typing import Any

from ...runtime.imports import loaded
from ...runtime.libraries import datasets
from ...runtime.variables.bulk import of_classes, without_collecting
from ...runtime.variables.references import LEAVES, Walker, attributes
from .path_expressions import LONGEST_PATH

_FEW = 64
"""A column of up to this many texts may be a choice of names, such as splits, of which only some exist."""
_MOST_FIELDS = 1000
"""A dict with more keys is a table, and no record."""
_AMONG_PATHS = {"", ".", "..", "./", "../", "-", "--"}


@dataclass
class HeldTexts:
    """The texts that some values hold. One that is held twice may be in two of these sets."""

    names: set[str] = field(default_factory=set)
    """The strings that may be paths."""
    data: set[str] = field(default_factory=set)
    """The strings that are data, if they have a dot or a separator."""
    paths: set[str] = field(default_factory=set)
    """The `Path` objects."""

    def add(self, column: Iterable[Any], *, are_keys: bool = False) -> None:
        texts = dict.fromkeys([each for each in column if type(each) is str and len(each) < LONGEST_PATH])
        is_all_data = is_data(texts)
        # Other keys are field names, and an attribute called `data` does not ask for that folder.
        kept = (
            [each for each in texts if "." in each or "/" in each or os.sep in each]
            if is_all_data or are_keys
            else texts
        )
        (self.data if is_all_data else self.names).update(kept)


def is_data(texts: Collection[str]) -> bool:
    """Say whether a column's distinct texts are data: they are many or include punctuation, and few of them exist."""
    if len(texts) < 2:
        return False
    sample = list(islice(texts, 0, None, len(texts) // _FEW + 1))
    is_command_line = len(texts) <= _FEW and any(text[:2] == "--" and text[2:3].isalpha() for text in texts)
    if not is_command_line and any(text not in _AMONG_PATHS and not _has_a_name(text) for text in sample):
        return sum(map(_is_place, sample)) <= len(sample) / 2
    return len(texts) > _FEW and sum(map(_is_place, sample)) <= len(sample) / 20


def is_specific(text: str) -> bool:
    """Say whether a text is unlikely to match a file by chance, as "cat.png" and "images/cat" are, but not "images"."""
    inner = text.strip("./" + os.sep)
    return ("." in inner or "/" in inner or os.sep in inner) and inner[0] != "*"


def _has_a_name(text: str) -> bool:
    return any(map(str.isalnum, text))


def _is_place(text: str) -> bool:
    """Say whether it exists, or is an absolute path near the notebook, where the job may be about to write."""
    if not os.path.isabs(text):
        return _has_a_name(text) and os.path.lexists(text)
    parts = PurePath(text).parts
    return len(parts) > 2 and (parts[:2] == Path.cwd().parts[:2] or os.path.lexists(text))


def in_values(values: Iterable[Any], namespace: dict[str, Any]) -> HeldTexts:
    """Sort the texts that those values reach."""
    found, walker = HeldTexts(), Walker(namespace, into_classes=True)
    seen: dict[int, Any] = {id(namespace): namespace}
    pending: list[Collection[Any]] = [[value] for value in values]
    with without_collecting():
        while pending:
            column = pending.pop()
            classes = set(map(type, column))
            if str in classes:
                found.add(column)
            for cls, objects in _unseen_by_class(column, seen).items() if classes - LEAVES else ():
                seen |= objects
                if issubclass(cls, PurePath):
                    found.paths.update(map(str, objects.values()))
                elif issubclass(cls, loaded("datasets.table.TableBlock")):
                    found.data.update(chain.from_iterable(map(datasets.media_files, objects.values())))
                elif issubclass(cls, dict):
                    found.add(chain.from_iterable(map(dict.keys, objects.values())), are_keys=True)
                    pending += _columns_of_dicts(objects.values())
                elif cls in (list, set, frozenset, deque):
                    pending.append(gc.get_referents(*objects.values()))
                else:
                    pending += _columns_of_records(
                        objects.values() if cls is tuple else map(walker.children, objects.values())
                    )
    return found


def _unseen_by_class(column: Iterable[Any], seen: Container[int]) -> dict[type, dict[int, Any]]:
    found: dict[type, dict[int, Any]] = defaultdict(dict)
    for each in column:
        if type(each) not in LEAVES and id(each) not in seen:
            found[type(each)][id(each)] = each
    return found


def _columns_of_dicts(dicts: Collection[dict[Any, Any]]) -> Iterator[Collection[Any]]:
    fields: dict[str | None, list[Any]] = defaultdict(list)
    for each in dicts:
        is_record = dict.__len__(each) <= _MOST_FIELDS
        for key, value in dict.items(each):
            fields[key if is_record and type(key) is str else None].append(value)
    yield from fields.values()
    yield of_classes(list(chain.from_iterable(map(dict.keys, dicts))), lambda cls: cls not in LEAVES)
    subclassed = [each for each in dicts if type(each) is not dict]
    yield [attributes(each) for each in subclassed] + [type(each) for each in subclassed]


def _columns_of_records(records: Iterable[Collection[Any]]) -> Iterator[Collection[Any]]:
    """Give each position a column. What is long, or is just a run of texts, is a sequence instead."""
    short, items = [], list[Any]()
    for each in records:
        if len(each) > _FEW or (len(each) > 4 and set(map(type, each)) == {str}):
            items += each
        else:
            short.append(each)
    yield items
    yield from zip_longest(*short)


def in_code(trees: Iterable[ast.AST]) -> set[str]:
    """Find the literals that the code has only as data: in such a column, or as the key in `batch["data"]`."""
    nodes, data = [node for tree in trees for node in ast.walk(tree)], set[ast.AST]()
    for node in nodes:
        match node:
            case ast.Subscript(slice=key):
                data.add(key)
            case ast.List(elts=column) | ast.Set(elts=column) | ast.Tuple(elts=column) if _is_data_in(column):
                data.update(column)
            case ast.Dict(keys=own, values=values):
                is_table = _is_data_in(own)
                data.update(key for key in own if key and (is_table or _literal(key).isidentifier()))
                if not any(map(_literal, own)) and _is_data_in(values):
                    data.update(values)
    return set(map(_literal, data)) - {_literal(node) for node in nodes if node not in data}


def _is_data_in(column: Iterable[ast.AST | None]) -> bool:
    return is_data(dict.fromkeys(filter(None, map(_literal, column))))


def _literal(node: ast.AST | None) -> str:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""
