"""Finds the source of the notebook's classes and imports, which `export` needs and a pickle does not have."""

import ast
import sys
from collections.abc import Collection
from contextlib import suppress
from types import ModuleType
from typing import Any

from ...runtime.variables.bulk import of_classes
from ...runtime.variables.definitions import is_definition, is_importable

_OF_OBJECTS = ("typing", "os", "random", "numpy.random", "math", "time")
"""Modules from which notebooks import things other than plain functions and classes."""


def import_line(name: str, value: Any) -> str | None:
    """Return the statement that binds `name` to a module, or to something of one."""
    if isinstance(value, ModuleType):
        return f"import {name}" if value.__name__ == name else f"import {value.__name__} as {name}"
    is_plain = isinstance(value, (int, float, str, type(None)))
    if type(value).__name__ == "ThisJob":
        module, inner = "jupyter_trainer", "this_job"
    elif is_definition(value) and is_importable(value) and "." not in value.__qualname__:
        module, inner = value.__module__, value.__qualname__
    elif homes := [each for each in _OF_OBJECTS if getattr(sys.modules.get(each), name, ast) is value and not is_plain]:
        module, inner = homes[0], name
    else:
        return None
    return f"from {module} import {inner}" + (f" as {name}" if inner != name else "")


def import_lines(namespace: dict[str, Any]) -> dict[str, str]:
    lines = {}
    for name, value in list(namespace.items()):
        with suppress(Exception):  # A lazy object may do anything when it is looked at.
            if type(name) is str and not name.startswith("_") and (line := import_line(name, value)):
                lines[name] = line
    return lines


def statements(source: str) -> list[tuple[str, range, str]]:
    """Return the name, lines and text of each top-level `def`, `class` and assigned lambda."""
    found, lines = [], source.split("\n")
    with suppress(SyntaxError, ValueError):  # A cell that could not be parsed has defined nothing.
        for node in ast.parse(source).body:
            match node:
                case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
                    first = min(each.lineno for each in (node, *node.decorator_list))
                    text = "\n".join(lines[first - 1 : node.end_lineno])
                case ast.Assign(targets=[ast.Name(id=name)], value=ast.Lambda()):
                    first, text = node.lineno, ast.get_source_segment(source, node) or ""
                case _:
                    continue
            found.append((name, range(first, (node.end_lineno or first) + 1), text))
    return found


def class_sources(sent: Collection[Any], history: Any) -> dict[str, str]:
    """Return the latest statement in IPython's `In` for each of the notebook's classes among `sent`."""
    sources: dict[str, str] = {}
    classes = of_classes(sent, lambda cls: issubclass(cls, type))
    names = {each.__name__ for each in classes if each.__module__ == "__main__"}
    for cell in reversed(history if type(history) is list else []):
        if names <= sources.keys():
            break
        if any(f"class {name}" in cell for name in names - sources.keys()):
            sources = {name: text for name, _, text in statements(cell) if name in names} | sources
    return sources
