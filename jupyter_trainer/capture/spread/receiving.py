"""Takes in the ranks' answers: makes their changes to what was scattered, and joins what is gathered."""

import ast
from collections.abc import Container, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ...runtime.folder.layout import Layout, load
from ...runtime.folder.plan import Plan
from ...runtime.imports import loaded
from ...runtime.session.counterparts import UnpackerForRanks
from ...runtime.variables import parts
from ...runtime.variables.bulk import without_collecting
from ...runtime.variables.ledger import Ledger
from ...runtime.variables.parts import Parts
from ...runtime.variables.patches import Patch
from ...runtime.variables.references import Walker
from ...runtime.variables.reply import PATCHES
from ...runtime.variables.store import Store
from ...runtime.variables.unpacking import Unpacker
from ..results.results import Results
from . import cutting, joining
from .changes import Changes, version_of
from .kinds import Kind, kind_of
from .sending import Sent

BY_RANK = "_by_rank"
"""The variable that keeps each rank's value of whatever could not be joined."""


@dataclass
class _Answer:
    rank: int
    values: dict[str, Any]
    patches: list[Patch]
    has_succeeded: bool


def receive(layout: Layout, namespace: dict[str, Any], results: Results, sent: Sent | None) -> None:
    """Add to the `results` of rank 0, if the job has scattered or gathered anything.

    Without the objects that were `sent`, each changed variable becomes a complete new value.
    """
    if not results.answers:
        return
    if sent := sent or _load_sent(layout, namespace, results):
        _Reception(layout, namespace, results, sent).take_all()


def _load_sent(layout: Layout, namespace: dict[str, Any], results: Results) -> Sent | None:
    about, store, sent = Parts.of(layout), Store(layout.data), Sent(is_a_copy=True)

    def load_after(chunks: list[str], ledger: Ledger) -> tuple[dict[str, Any], Ledger]:
        unpacker = UnpackerForRanks(parts.get(chunks, store), store, namespace, ledger)
        values = dict(unpacker.load())
        for name, value in values.items():
            if problem := unpacker.problem(value):
                results.failures.append(f'What was sent of "{name.strip("#")}" cannot be loaded here: {problem}.')
        return values, unpacker.ledger

    failures = len(results.failures)
    branch = parts.branch(results.ledger or Ledger(), *parts.get(about.base, store).about["branch"])
    sent.bases, branch = load_after(about.base, branch)
    del sent.bases[parts.SHARED]
    for chunks in about.packages:
        values, ledger = load_after(chunks, branch)
        sent.ledgers.append(ledger)
        for name, part in values.items():
            sent.parts.setdefault(name, []).append(part)
    if len(results.failures) > failures:
        return None
    # New keys belong after all the old ones, and only now are those known.
    sent.wholes = {name: joining.join(each) for name, each in sent.parts.items() if kind_of(each[0]) is Kind.DICT}
    return sent


def _assigned_from(tree: ast.Module, names: Container[str]) -> Iterator[str]:
    """Find the variables that the cell's outermost statements compute from those names, as in `best = max(xs)`."""
    for statement in tree.body:
        match statement:
            case ast.Assign([ast.Name(target)], value):
                if any(isinstance(node, ast.Name) and node.id in names for node in ast.walk(value)):
                    yield target


class _Reception:
    def __init__(self, layout: Layout, namespace: dict[str, Any], results: Results, sent: Sent) -> None:
        self._layout, self._namespace, self._results, self._sent = layout, namespace, results, sent
        self._about, self._plan = Parts.of(layout), load(layout.plan, Plan)
        self._changes, self._walker = Changes(), Walker(namespace)
        self._names = [
            name
            for name in dict.fromkeys(self._plan.scatter + self._plan.gather)
            if self._plan.only is None or name in self._plan.only
        ]
        self._new: dict[tuple[int, ...], Any] = {}

    @without_collecting()
    def take_all(self) -> None:
        # What a rank without items has made says nothing, and may have the wrong type or shape.
        ranks = [rank for rank in range(self._plan.world_size) if not all(self._about.emptiness(rank) or [False])]
        self._answers = list(filter(None, map(self._load, ranks)))
        self._unfinished = sorted(set(ranks) - {each.rank for each in self._answers if each.has_succeeded})
        bases = {name: self._versions_of(name) for name in self._sent.bases if self._is_made_anew(name)}
        stored_only = {id(self._sent.bases.get(name)) for name in self._about.stored_only}
        for name in bases:
            self._changes.leave_out(self._sent.bases[name])
        self._changes.make(stored_only, set(self._inside_whole_datasets()))
        self._report_refused()
        for name in self._names:
            try:
                self._take(name, bases.get(name))
            except joining.JoinError as error:
                self._set_aside(name, str(error), self._results.losses)
        self._show_last_expression()
        self._name_what_is_partial()

    def _load(self, rank: int) -> _Answer | None:
        results, store, chunks = self._results, Store(self._layout.data), self._results.answers[rank]
        if chunks is None:
            results.losses.append(f"Rank {rank} ended before it could send its part of {', '.join(self._names)}.")
            return None
        package, ledger = parts.get(chunks, store), self._sent.ledgers[rank].copy()
        known = self._namespace | results.values
        parts.enter_definitions(ledger, [known.get(name) for name in package.about["definitions"]])
        answer = Unpacker(package, store, self._namespace, ledger)
        values = dict(answer.load())
        results.losses += package.about["problems"]
        for name in [name for name, value in values.items() if answer.problem(value)]:
            label = "A change" if name == PATCHES else f'"{name}"'
            results.failures.append(f"{label} of rank {rank} cannot be loaded here: {answer.problem(values[name])}.")
            del values[name]
        patches = values.pop(PATCHES, [])
        self._changes.add(answer, patches)
        is_whole = not (package.about["problems"] or answer.broken)
        return _Answer(rank, values, patches, package.about["has_succeeded"] and is_whole)

    def _sent_to(self, rank: int, name: str) -> Any:
        return self._sent.parts[name][rank] if name in self._sent.parts else self._sent.bases.get(name, self)

    def _is_rebound(self, name: str) -> bool:
        return any(
            name in each.values and each.values[name] is not self._sent_to(each.rank, name) for each in self._answers
        )

    def _is_made_anew(self, name: str) -> bool:
        """Tell whether the ranks' values are joined, or set aside, and not merely changed in place."""
        # A list of what each rank had got to would have holes that nothing shows.
        has_holes = bool(self._unfinished) and isinstance(self._sent.bases.get(name), list)
        return has_holes or self._is_rebound(name)

    def _versions_of(self, name: str) -> list[Any]:
        """Give each rank's value of a gathered variable that they all began with."""
        base = self._sent.bases[name]
        answers = (each for each in self._answers if name in each.values)
        return [version_of(base, each.patches) if each.values[name] is base else each.values[name] for each in answers]

    def _inside_whole_datasets(self) -> Iterator[int]:
        """Find what is in a data set that every rank has got whole, and that is thus like any other input."""
        for first, *_ in self._sent.parts.values():
            if type(first) is loaded("torch.utils.data.Subset"):
                yield from (id(obj) for obj, _ in self._walker.walk(first.dataset))

    def _report_refused(self) -> None:
        variables = self._namespace | self._results.inputs | self._sent.bases
        for obj, reason in self._changes.refused[:3]:
            where = self._walker.locate({name: variables[name] for name in self._names if name in variables}, obj)
            where = where or self._walker.locate(self._namespace, obj) or f"a {type(obj).__name__}"
            self._results.losses.append(f"The changes to {where} did not come back, as {reason}.")
            if where in self._sent.bases:
                self._keep_by_rank(where)

    def _take(self, name: str, versions: list[Any] | None) -> None:
        results, sent = self._results, self._sent
        pieces = [each.values[name] for each in self._answers if name in each.values]
        if name in sent.parts or name in sent.bases:
            self._take_changes(name)
        if not pieces and not self._unfinished:
            if name in sent.parts or name in sent.bases:
                results.deleted.append(name)
            else:
                results.losses.append(f'--gather names "{name}", but no rank has such a variable.')
        elif self._is_made_anew(name) and self._unfinished:
            self._set_aside(name, f"rank {self._unfinished[0]} did not finish", results.warnings)
        elif versions:
            results.values[name] = joining.extend(
                sent.bases[name], versions, may_repeat=name in self._about.stored_only
            )
        elif self._is_rebound(name):
            results.values[name] = self._join(pieces, may_repeat=name in self._about.stored_only)

    def _join(self, pieces: list[Any], *, may_repeat: bool = False) -> Any:
        """Join them once, however many names they have."""
        key = tuple(map(id, pieces))
        if key not in self._new:
            self._new[key] = joining.join(pieces, may_repeat=may_repeat, has_own_labels=self._has_repeated_labels)
        return self._new[key]

    @property
    def _has_repeated_labels(self) -> bool:
        """Whether a scattered frame has the same label in several rows, so that its results may too."""
        indexes = (
            [part.index for part in each] for each in self._sent.parts.values() if kind_of(each[0]) is Kind.PANDAS
        )
        return any(not first.append(others).is_unique for first, *others in indexes)

    def _take_changes(self, name: str) -> None:
        results, sent, touched = self._results, self._sent, self._changes.touched
        own = sent.parts[name] if name in sent.parts else [sent.bases[name]]
        if not (touched and self._walker.reaching(enumerate(own), touched)):
            return
        if name in sent.wholes:
            cutting.put_back(sent.wholes[name], own)
        if not sent.is_a_copy:
            results.changed.append(name)
        elif name in sent.parts and name not in sent.wholes:
            results.values[name] = self._join(own)
        else:
            results.values[name] = (sent.wholes | sent.bases)[name]

    def _set_aside(self, name: str, reason: str, messages: list[str]) -> None:
        self._keep_by_rank(name)
        messages.append(f'{name} is not joined, as {reason}. {BY_RANK}["{name}"] has each rank\'s value.')

    def _keep_by_rank(self, name: str) -> None:
        values = {each.rank: each.values[name] for each in self._answers if name in each.values}
        if name in self._sent.bases:
            values = dict(zip(values, self._versions_of(name), strict=True))
        self._results.values.setdefault(BY_RANK, {})[name] = values

    def _show_last_expression(self) -> None:
        """A cell that ends in the name of such a variable shows the whole, and not rank 0's."""
        results = self._results
        match self._tree.body[-1:]:
            case [ast.Expr(ast.Name(name))] if name in self._names and self._plan.shows_value:
                whole = (self._sent.wholes | self._sent.bases | results.values).get(name)
                results.value, results.shown = whole, None

    @cached_property
    def _tree(self) -> ast.Module:
        return ast.parse(self._layout.cell.read_text(encoding="utf-8"))

    def _name_what_is_partial(self) -> None:
        """Name the other results that look as if they were made of rank 0's items alone."""
        results, about = self._results, self._about
        lengths = {first for first, *others in about.lengths.values() if any(others)}
        variables: dict[str, Any] = {name: self._namespace.get(name) for name in results.changed} | results.values
        derived = {getattr(node.target, "id", "") for node in ast.walk(self._tree) if isinstance(node, ast.AugAssign)}
        derived |= set(_assigned_from(self._tree, about.lengths.keys()))
        partial = [
            name
            for name, value in variables.items()
            if lengths and name not in self._names and not name.startswith("_")
            if name in derived or (not cutting.objection(value) and (name in results.changed or len(value) in lengths))
        ]
        if partial and not self._unfinished:
            is_all = variables.keys().isdisjoint(self._names)
            (results.warnings if is_all and not self._plan.session else results.notes).append(
                f"Only rank 0's {', '.join(partial)} came back, made of its part of {', '.join(about.lengths)}. "
                "--gather joins the lists, arrays and frames of all ranks."
            )
