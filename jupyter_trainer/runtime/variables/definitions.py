"""Tells the functions and classes that can be imported from those that must travel, and knows them again."""

from __future__ import annotations

import functools
import os
import sys
import weakref
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

# A definition that comes back to a process that still has it is that same object again.
THIS_PROCESS = os.urandom(8).hex()
tokens: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
by_token: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def token_of(definition: Any) -> str:
    if definition not in tokens:
        remember(definition, THIS_PROCESS + os.urandom(8).hex())
    return tokens[definition]


def remember(definition: Any, token: str) -> None:
    tokens.setdefault(definition, token)
    by_token[token] = definition


def is_definition(obj: Any) -> bool:
    return issubclass(type(obj), (type, FunctionType, ModuleType, functools._lru_cache_wrapper))


def is_importable(definition: Any) -> bool:
    module = getattr(definition, "__module__", None)
    found: Any = None if module in (None, "__main__") else sys.modules.get(module)
    for name in getattr(definition, "__qualname__", "?").split("."):
        found = getattr(found, name, None)
    return found is definition


def is_import(value: Any) -> bool:
    """Tell whether the value is a module, or a function or class that can be imported."""
    is_code = is_definition(value) or type(value) is BuiltinFunctionType
    return issubclass(type(value), ModuleType) or (is_code and is_importable(value))


def is_shells_own(name: str, value: Any) -> bool:
    """Tell whether IPython, not the user, put this in the namespace. A job has its own of each."""
    if name == "open":
        return getattr(getattr(value, "__code__", None), "co_name", None) == "_modified_open"
    return name in ("get_ipython", "__builtins__", "__name__") or type(value).__module__ == "IPython.core.autocall"
