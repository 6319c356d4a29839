"""Pickles code objects. Bytecode never crosses Python releases: the other side compiles the source instead."""

from __future__ import annotations
import __future__

import ast
import linecache
import marshal
import sys
from collections.abc import Callable
from functools import lru_cache
from types import CodeType
from typing import TYPE_CHECKING, Any

from ...errors import TrainerError
from . import names
from .reducing import THE_UNPACKER, Outbound, Reduction

if TYPE_CHECKING:
    from .unpacking import Unpacker

RELEASE = "{}.{}".format(*sys.version_info)
_HAS_SLICE_CONSTANTS = sys.version_info >= (3, 14)


def remember_source(filename: str, source: str) -> None:
    """Make a cell's source known to tracebacks. An entry without a time is never checked against disk."""
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)


def reduce_code(code: CodeType, out: Outbound) -> Reduction:
    """Reduce code with its file's name, which cloudpickle drops and `inspect.getsource` needs."""
    filename = code.co_filename
    entry: Any = linecache.cache.get(filename, ())
    # IPython 7 gives its cells a time, and keeps a table of them.
    is_cell = (len(entry) == 4 and entry[1] is None) or filename in getattr(linecache, "_ipython_cache", ())
    if filename not in out.sources and (is_cell or out.is_portable) and (lines := linecache.getlines(filename)):
        out.sources[filename] = "".join(lines)
    flags, ordinal = code.co_flags & __future__.annotations.compiler_flag, 0
    if filename not in out.sources:
        out.without_source.append(code.co_name)
    elif code.co_name == "<lambda>" and out.is_portable:
        # One line may have several.
        candidates = _defined_at(out.sources[filename], filename, flags, code.co_name, code.co_firstlineno)
        ordinal = next((i for i, candidate in enumerate(candidates) if _likeness(candidate) == _likeness(code)), 0)
    where = (filename, flags, code.co_name, code.co_firstlineno)
    return rebuild_code, (THE_UNPACKER, _marshalled(code), where, ordinal, code.co_freevars)


def _marshalled(code: CodeType) -> bytes:
    """Marshal in format 2, as later ones may give different bytes for the same code.

    That format lacks slices, which are constants from Python 3.14. They go as lists, which no constant is.
    """
    if _HAS_SLICE_CONSTANTS:
        code = _converted(code, slice, lambda each: [each.start, each.stop, each.step])
    return marshal.dumps(code, 2)


def _unmarshalled(bytecode: bytes) -> CodeType:
    code: CodeType = marshal.loads(bytecode)
    return _converted(code, list, lambda each: slice(*each)) if _HAS_SLICE_CONSTANTS else code


def _converted(constant: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    if isinstance(constant, CodeType):
        return constant.replace(co_consts=_converted(constant.co_consts, kind, convert))
    if isinstance(constant, tuple):
        return tuple(_converted(each, kind, convert) for each in constant)
    return convert(constant) if isinstance(constant, kind) else constant


def _likeness(code: CodeType) -> Any:
    return (code.co_code, code.co_names, [_likeness(c) if isinstance(c, CodeType) else c for c in code.co_consts])


def rebuild_code(
    unpacker: Unpacker, bytecode: bytes, where: tuple[str, int, str, int], ordinal: int, free: tuple[str, ...]
) -> CodeType:
    if unpacker.release == RELEASE:
        return _unmarshalled(bytecode)
    candidates = _defined_at(unpacker.sources.get(where[0], ""), *where)[ordinal:]
    if not candidates or candidates[0].co_freevars != free:
        raise cannot_cross([where[2]], unpacker.release)
    return candidates[0]


def cannot_cross(functions: list[str], packed_with: str) -> TrainerError:
    return TrainerError(
        f"{', '.join(dict.fromkeys(functions))}() was compiled by Python {packed_with}, and has no source from "
        f"which Python {RELEASE} can rebuild it. Use the same Python for the notebook and the job; "
        "--image or --python chooses the job's."
    )


def _defined_at(source: str, filename: str, flags: int, name: str, line: int) -> list[CodeType]:
    return [code for code in _compiled(source, filename, flags) if (code.co_name, code.co_firstlineno) == (name, line)]


@lru_cache(maxsize=32)
def _compiled(source: str, filename: str, flags: int) -> list[CodeType]:
    try:
        module = compile(source, filename, "exec", flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except SyntaxError:
        return []
    return list(names.nested(module))
