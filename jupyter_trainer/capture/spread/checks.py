"""Refuses, before a job starts, the uses of `--scatter` and `--gather` that cannot give the plain cell's result."""

import ast
import re
from collections.abc import Iterator
from itertools import combinations
from typing import Any

from ...errors import OptionError, did_you_mean
from ...options.spec import JobSpec
from ...runtime.variables.inputs import Needs
from . import cutting
from .kinds import Kind, kind_of, type_name

_GROW_IN_PLACE = (Kind.LIST, Kind.DICT, Kind.SET, Kind.PANDAS, Kind.POLARS)
_SHOWS = re.compile(r"print|display|report|debug|info|warn|warning|error|exception|set_description|set_postfix\w*")
"""The names of the functions that only show their arguments."""


def check_options(spec: JobSpec, namespace: dict[str, Any]) -> None:
    if spec.has_roles:
        raise OptionError("--scatter and --gather need ranks that all do the same work. Drop --ps and --chief.")
    for name in (*spec.scatter, *spec.gather):
        if name in spec.sweep:
            raise OptionError(f"--sweep sets {name}, so it cannot be scattered or gathered. Use another variable.")
    for name in spec.gather:
        if spec.no_return or (spec.outputs and name not in spec.outputs):
            way = "Drop --no-return" if spec.no_return else "Add it to --out"
            raise OptionError(f'--gather names "{name}", which is not to come back. {way}.')
    for name in spec.scatter:
        if name not in namespace:
            advice = did_you_mean(name, namespace) or " Define it in an earlier cell."
            raise OptionError(f'--scatter names "{name}", but the notebook has no such variable.{advice}')
        if what := cutting.objection(namespace[name]):
            raise OptionError(
                f'--scatter cannot cut "{name}", which is {what}. '
                "It takes a list, tuple, dict, array, tensor, data frame, series or Dataset."
            )


def check_gathered(bases: dict[str, Any], tree: ast.Module, needs: Needs) -> None:
    """`bases` are the gathered variables that the cell reads, and that are not scattered."""
    augmented = {id(node.target) for node in ast.walk(tree) if isinstance(node, ast.AugAssign)}
    stores = [node for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    for name, value in bases.items():
        kind, is_rebound = kind_of(value), any(node.id == name and id(node) not in augmented for node in stores)
        if is_rebound or kind in (*_GROW_IN_PLACE, Kind.TUPLE, Kind.TEXT) or name in needs.of_helpers:
            continue
        way = (
            "To fill it item by item, give it to --scatter instead."
            if kind
            else "Collect the items in a list, gather that, and combine it in the next cell."
        )
        raise OptionError(f'--gather cannot join "{name}": it is {type_name(value)} that every rank begins with. {way}')


def check_pairings(tree: ast.Module, scattered: dict[str, Any], others: dict[str, Any]) -> None:
    """Refuse a cell that pairs items by position, where a rank's positions would not match. `others` go whole."""
    lengths = {name: len(value) for name, value in (others | scattered).items() if not cutting.objection(value)}
    for one, other in _paired(tree):
        if one in scattered and other in scattered and lengths[one] != lengths[other]:
            raise OptionError(
                f"The cell pairs the items of {one} ({lengths[one]}) and {other} ({lengths[other]}), whose parts "
                "would not match. Give them the same length."
            )
        for part, whole in ((one, other), (other, one)):
            if part in scattered and whole in others and lengths.get(whole, -1) >= lengths[part] > 1:
                raise OptionError(
                    f"The cell pairs the items of {part} and {whole} by position, but each rank would have a part of "
                    f"{part} and all of {whole}. Give --scatter {','.join([*scattered, whole])}."
                )


def _paired(tree: ast.Module) -> Iterator[tuple[str, str]]:
    """Find the names in `zip(a, b)`, and in `b[i]` within a loop over `enumerate(a)` or `range(len(a))`."""
    for node in ast.walk(tree):
        match node:
            case ast.Call(func=ast.Name(id="zip"), args=arguments):
                yield from combinations([each.id for each in arguments if isinstance(each, ast.Name)], 2)
        for loop in [node] if isinstance(node, ast.For) else getattr(node, "generators", ()):
            for counter, counted in _counters(loop):
                yield from ((counted, name) for name in _indexed_by(counter, node))


def _counters(loop: ast.For | ast.comprehension) -> Iterator[tuple[str, str]]:
    """Find the name that counts a loop's steps, with the variable whose items it counts."""
    for call in ast.walk(loop.iter):
        match loop.target, call:
            case ast.Tuple([ast.Name(counter), _]), ast.Call(ast.Name("enumerate"), [items]):
                yield from ((counter, each.id) for each in ast.walk(items) if isinstance(each, ast.Name))
            case ast.Name(counter), ast.Call(ast.Name("range" | "trange"), [limit] | [_, limit, *_]):
                match limit:
                    case ast.Call(ast.Name("len"), [ast.Name(name)]) | ast.Subscript(ast.Attribute(ast.Name(name))):
                        yield counter, name


def _indexed_by(counter: str, loop: ast.AST) -> Iterator[str]:
    for node in ast.walk(loop):
        match node:
            case ast.Subscript(ast.Name(name) | ast.Attribute(ast.Name(name), "iloc"), index):
                match index.elts[0] if isinstance(index, ast.Tuple) and index.elts else index:
                    case ast.Name(used) | ast.Slice(ast.Name(used)) if used == counter:
                        yield name


def check_positions(tree: ast.Module, scattered: list[str]) -> None:
    """Refuse a cell that puts the numbers from `enumerate` into its results or file names, as each rank begins at 0."""
    for node in ast.walk(tree):
        for loop in [node] if isinstance(node, ast.For) else getattr(node, "generators", ()):
            match loop.target, loop.iter:
                case ast.Tuple([ast.Name(counter), _]), ast.Call(
                    ast.Name("enumerate"), [ast.Name(name) | ast.Call(ast.Name("tqdm"), [ast.Name(name)])], []
                ) if name in scattered and _is_kept(counter, node):
                    raise OptionError(
                        f"Line {loop.iter.lineno} numbers the items of {name}, but each rank would count its part from "
                        f"0. Make `numbers = range(len({name}))` in an earlier cell, give --scatter "
                        f"{','.join(scattered)},numbers, and use zip(numbers, {name})."
                    )


def _is_kept(counter: str, node: ast.AST, *, is_stored: bool = False) -> bool:
    """Tell whether the name goes into a collection or a text, other than as an index or in a message."""
    children = list(ast.iter_child_nodes(node))
    match node:
        case ast.Name(name, ast.Load()):
            return is_stored and name == counter
        case ast.Call(ast.Name(called) | ast.Attribute(attr=called)) if _SHOWS.fullmatch(called):
            return False
        case ast.Raise() | ast.Assert():
            return False
        case ast.Subscript(value):
            children = [value]
        case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp() | ast.JoinedStr():
            is_stored = True
        case ast.Call(ast.Attribute(attr="append" | "add" | "extend" | "format")):
            is_stored = True
    return any(_is_kept(counter, child, is_stored=is_stored) for child in children)


def is_only_stored_in(name: str, tree: ast.Module, needs: Needs) -> bool:
    """Tell whether the cell only sets that dict's values, so that none is built up from several items."""
    harmless: set[int] = set()
    for node in ast.walk(tree):
        match node:
            case ast.Assign([ast.Subscript(value=use)]) | ast.Compare(_, [ast.In() | ast.NotIn()], [use]):
                harmless.add(id(use))
            case ast.Assign([use], ast.Dict(keys=[]) | ast.DictComp() | ast.Call(ast.Name("dict"))):
                harmless.add(id(use))
            case ast.Call(ast.Name("len" | "print"), [use]) | ast.Expr(use):
                harmless.add(id(use))
    uses = (node for node in ast.walk(tree) if isinstance(node, ast.Name) and node.id == name)
    return name not in needs.of_helpers and harmless.issuperset(map(id, uses))
