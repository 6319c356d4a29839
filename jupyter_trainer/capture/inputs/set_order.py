"""Refuses a cell that would number the strings of one of the notebook's sets, whose order cannot travel."""

import ast
from collections.abc import Callable, Collection
from typing import Any

from ...errors import TrainerError
from ...runtime.variables.references import Walker
from .builtin_calls import Use, builtin_calls

_ORDERING = ("enumerate", "zip", "list")


def refuse_numbering(
    tree: ast.Module, namespace: dict[str, Any], objects: Collection[Any], is_sent: Callable[[Any], bool]
) -> None:
    """Raises `TrainerError` if a set of strings that `is_sent` goes straight to `enumerate`, `zip` or `list`.

    `objects` are all that the job gets.
    """
    for use in builtin_calls(tree, namespace, objects, _ORDERING):
        if _has_texts_without_order(use.value) and is_sent(use.value):
            raise _refusal(use, {name: value for name, value in namespace.items() if is_sent(value)}, namespace)


def _has_texts_without_order(value: Any) -> bool:
    return issubclass(type(value), (set, frozenset)) and len(value) > 1 and any(map(_has_text, value))


def _has_text(item: Any) -> bool:
    return isinstance(item, (str, bytes)) or (isinstance(item, (tuple, frozenset)) and any(map(_has_text, item)))


def _refusal(use: Use, sent: dict[str, Any], namespace: dict[str, Any]) -> TrainerError:
    expression = ast.unparse(use.argument)
    path = Walker(namespace, into_classes=True).locate(sent, use.value)
    named = expression if path in (None, expression) else f"{path}, as {expression},"
    return TrainerError(
        f"{use.place} passes the set {named} to {use.function}(). A set of strings has another order in a job, so the "
        f"result would not be this notebook's. Use sorted({expression}), there and wherever else its order matters."
    )
