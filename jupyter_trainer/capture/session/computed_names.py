"""Recognises code that may reach any variable of the notebook, by a name that it computes."""

import dis
import inspect
from functools import lru_cache
from types import CodeType

from ...runtime.variables import names

_TABLES, _EVALUATORS = {"globals", "locals", "vars"}, {"eval", "exec"}
_OTHER_WAYS = {"user_ns", "user_global_ns", "f_globals", "f_locals", "__globals__", "__main__"}
_NEVER_REFUSED = {"type", "callable"}
_FILLERS = {"PUSH_NULL", "PRECALL", "EXTENDED_ARG", "NOP"}
_TAKE_A_KEY = {"BINARY_SUBSCR", "BINARY_OP", "STORE_SUBSCR", "DELETE_SUBSCR", "CALL"}
_READ_NO_VALUE = {"CONTAINS_OP", "GET_ITER"}
_PASS_IT_ON = {"DICT_MERGE", "KW_NAMES"}
"""As in `text.format(**locals())` or `timeit(text, globals=globals())`, where the text has the names."""


def asks_types(code: CodeType) -> bool:
    """Whether it may ask what a placeholder cannot refuse to answer."""
    return not _NEVER_REFUSED.isdisjoint(names.reads(code))


@lru_cache(maxsize=1024)
def reaches_any_variable(code: CodeType) -> bool:
    """Whether it has `globals()[name]`, `vars().items()`, `eval(text)` or the like."""
    if asks_types(code) and not _OTHER_WAYS.isdisjoint({*names.words(code), *names.literals(code)}):
        return True
    return any(map(_computes_a_name, names.nested(code)))


def _computes_a_name(scope: CodeType) -> bool:
    tables = {"globals"} if scope.co_flags & inspect.CO_OPTIMIZED else _TABLES  # A function has its own locals.
    if (tables | _EVALUATORS).isdisjoint(scope.co_names):
        return False
    steps = [step for step in dis.get_instructions(scope) if step.opname not in _FILLERS]
    for at, step in enumerate(steps):
        if step.opname in ("LOAD_NAME", "LOAD_GLOBAL"):
            following = steps[at + 1 : at + 6]
            if step.argval in _EVALUATORS and not _takes_a_constant(following):
                return True
            if step.argval in tables and following[0].opname == "CALL" and not _is_plain_use(following[1:]):
                return True
    return False


def _is_plain_use(steps: list[dis.Instruction]) -> bool:
    """Tell whether the steps that follow `globals()` read at most a variable whose name is in the code."""
    first = steps[0]
    if first.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return first.argval in ("update", "keys") or (first.argval in ("get", "pop") and _takes_a_constant(steps[1:]))
    return first.opname in _READ_NO_VALUE | _PASS_IT_ON or _takes_a_constant(steps)


def _takes_a_constant(steps: list[dis.Instruction]) -> bool:
    rest = [step for step in steps if step.opname != "LOAD_CONST"]
    if steps[0].opname != "LOAD_CONST" or not rest:
        return False
    return rest[0].opname in _TAKE_A_KEY and (rest[0].opname != "BINARY_OP" or rest[0].argrepr == "[]")
