"""Finds the global names that compiled code uses."""

import dis
import re
import sys
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import CodeType, ModuleType
from typing import Any

_READS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_LOOKS_UP_TEXT = {"eval", "exec", "globals", "locals", "vars", "query", "sql", "get_ipython"}
_IDENTIFIER = re.compile(r"[^\W\d]\w*")


def nested(code: CodeType) -> Iterator[CodeType]:
    """`code` and the code of every scope inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def operands(code: CodeType, *operations: str) -> list[str]:
    """Return the names that these instructions take in `code` itself, in order."""
    return [name for operation, name in _named_instructions(code) if operation in operations]


@lru_cache(maxsize=1024)
def _named_instructions(code: CodeType) -> list[tuple[str, str]]:
    """Disassembling is slow, and each piece of code is asked about several times."""
    return [(op.opname, op.argval) for op in dis.get_instructions(code) if op.opcode in dis.hasname]


def reads(code: CodeType) -> list[str]:
    return list(dict.fromkeys(name for scope in nested(code) for name in operands(scope, *_READS)))


def deletes(code: CodeType) -> list[str]:
    inner = [name for scope in nested(code) for name in operands(scope, "DELETE_GLOBAL")]
    return operands(code, "DELETE_NAME") + inner


def words(code: CodeType) -> set[str]:
    """Every global, attribute and imported name, with dotted ones split."""
    return {word for scope in nested(code) for name in scope.co_names for word in name.split(".")}


def literals(code: CodeType) -> Iterator[str]:
    pending = [constant for scope in nested(code) for constant in scope.co_consts]
    for constant in pending:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, (tuple, frozenset)):
            pending.extend(constant)


def looks_up_text(code: CodeType) -> bool:
    """Tell whether the code may find variables by text: `eval`, `globals()`, a frame's `query`, a `!` line."""
    return not _LOOKS_UP_TEXT.isdisjoint(words(code))


def identifiers(texts: Iterable[str]) -> list[str]:
    return [name for text in texts for name in _IDENTIFIER.findall(text)]


def submodules(values: Iterable[Any], used: set[str]) -> list[str]:
    """Return the imported submodules of the modules among `values` that the `used` words can spell.

    `import xml.dom.minidom` binds only `xml`, so sending that name alone would lose the rest.
    """
    prefixes = {value.__name__ + "." for value in values if isinstance(value, ModuleType)}
    return [
        name
        for prefix in prefixes
        for name in list(sys.modules)
        if name.startswith(prefix) and used.issuperset(name[len(prefix) :].split("."))
    ]
