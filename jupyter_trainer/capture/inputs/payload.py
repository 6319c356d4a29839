"""Packs a cell or a function call with all that it needs from the notebook."""

import ast
import inspect
import os
import site
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import asdict
from functools import cached_property
from itertools import filterfalse
from pathlib import Path
from typing import Any

from humanize import naturalsize

from ...errors import OptionError, TrainerError, did_you_mean
from ...jobs.summaries import InputSummary, without_secrets
from ...options.spec import JobSpec
from ...runtime import limits
from ...runtime.folder.layout import Layout, write_atomically
from ...runtime.folder.plan import CHOICES, OUTSIDE_MODULES, SITE, STDLIB
from ...runtime.imports import loaded
from ...runtime.libraries import state
from ...runtime.variables import holders, inputs, names, own_modules, singletons, small_values, tensors
from ...runtime.variables.bulk import of_classes
from ...runtime.variables.definitions import is_importable
from ...runtime.variables.inputs import Needs
from ...runtime.variables.ledger import SCALARS, Ledger
from ...runtime.variables.packing import Package, Packer
from ...runtime.variables.store import Store
from ..files.modules import name_in_job
from ..results import compile_cache
from ..session.computed_names import reaches_any_variable
from ..spread.sending import Spread, sent_beside
from . import autoreload, history, origins, set_order
from .helper_sources import function_sources, module_digests, module_files, module_sources
from .module_state import ModuleState
from .scope import needs_of, surely_assigned
from .source import Source

RESULT, _FUNCTION, _ARGUMENTS = "__result__", "__func__", "__func_args__"
_WORTH_FREEING_BYTES = 1 << 20


class Payload:
    """Pickles the inputs when it is made, and raises `TrainerError` if one cannot travel."""

    _session: Path | None = None
    """The folder of the session that is to run it."""

    def __init__(
        self,
        source: Source,
        namespace: dict[str, Any],
        also: Iterable[str] = (),
        extra: dict[str, Any] | None = None,
        *,
        is_portable: bool = False,
        spec: JobSpec | None = None,
    ) -> None:
        """The `spec` says what is to be scattered and gathered."""
        self.source, self.namespace = source, namespace
        is_spread = spec and spec.world_size > 1 and (spec.scatter or spec.gather)
        self.spread = Spread(spec, namespace) if spec and is_spread else None
        self.needs = needs_of(source.tree)
        for name in also:
            if name not in namespace and name not in (extra or {}):
                advice = did_you_mean(name, namespace) or " Define it first."
                raise OptionError(f'--in names "{name}", but the notebook has no such variable.{advice}')
            self.needs.certain.append(name)
        if _goes_through_variables(source, self.needs):
            self.needs.possible += _users_variables(namespace)
        self._widen(self.needs)
        self.packer = Packer(namespace, Ledger(keeps_batches=True), is_portable=is_portable)
        done = self._there_already().union(self.spread.scatter + self.spread.gather if self.spread else ())
        self.sent, self.left_behind = inputs.pack(self.packer, self.needs, extra=extra, done=done)
        self.values = {name: (extra or {}).get(name, namespace.get(name)) for name in self.sent}
        if self.spread:
            self.values |= self.spread.pack_beside(self.packer, self.needs, source.tree, done.union(self.sent))
            self.sent = list(self.values)
        self._module_state = ModuleState(self.packer, self.needs, source.tree, self._session)
        objects = self.packer.ledger.objects.values()
        if of_classes(objects, lambda cls: issubclass(cls, (set, frozenset))):
            set_order.refuse_numbering(source.tree, namespace | (extra or {}), objects, self._arrives_from_notebook)
        edited = filterfalse(autoreload.has_followed, own_modules.edited(self._module_state.imports))
        self._edited = {name: own_modules.imported_text(name) for name in edited}
        self._unedited: dict[str, bytes] = {}
        self.sizes = self.packer.sizes() | (self.spread.sizes if self.spread else {})
        self.size = sum(self.sizes.values())
        if self.size > limits.VARIABLES_BYTES:
            raise TrainerError(
                f"A job's inputs may have at most {naturalsize(limits.VARIABLES_BYTES)}, and these have more: "
                f"{self.largest()}. Load them inside the cell, from --data."
            )
        self.device_sizes = self.packer.device_sizes()
        self.values |= self._module_state.sent
        if self.spread:
            self.device_sizes = dict(Counter(self.device_sizes) + self.spread.device_sizes)
            self.values |= self.spread.values
        self.submodules = names.submodules(self.values.values(), self.needs.words)
        self._ambient: state.States = {}

    def _widen(self, needs: Needs) -> None:
        """Add what the job may need that its code does not show."""

    def _there_already(self) -> set[str]:
        """Return the variables that the job has without being sent them."""
        return set()

    def _arrives_from_notebook(self, obj: Any) -> bool:
        """Tell whether the job's object is made from this one, and not the other way round."""
        return self.packer.ledger.number_of(obj) is not None

    @property
    def libraries(self) -> set[str]:
        """The top-level modules that the job is known to use."""
        return {name.partition(".")[0] for name in self.packer.modules | self.needs.imports}

    def warnings(self) -> list[str]:
        """Say in which ways the job may differ from the plain cell, as far as that can be told now."""
        return self._module_state.warnings

    def notes(self) -> list[str]:
        return [
            f"{name} has been edited since this kernel imported it. The job runs the old code, as a plain cell would; "
            f"importlib.reload({name}) or %autoreload brings the new."
            for name in self._edited
        ]

    def pin_modules(self) -> None:
        """Send the text of the user's imported modules, for a job that would read their files only once it begins."""
        names = own_modules.imported().keys() & self._module_state.imports
        self._unedited = {name: own_modules.source_of(sys.modules[name]) for name in sorted(names)}

    def replaces_unread(self, name: str) -> bool:
        """Tell whether the cell surely assigns that variable before it, or a function that it calls, can read it."""
        body = self.source.tree.body
        for index, statement in enumerate(body):
            if name in surely_assigned(statement):
                needs = needs_of(ast.Module(body[: index + 1], []))
                sent, left_behind = inputs.pack(Packer(self.namespace), needs, strict=False)
                return name not in (*sent, *left_behind)
        return False

    def largest(self) -> str:
        sizes = sorted(self.sizes.items(), key=lambda item: -item[1])[:3]
        return ", ".join(f"{name} ({naturalsize(size)})" for name, size in sizes)

    @property
    def mentions_ranks(self) -> bool:
        return "init_process_group" in self.needs.words or any("LOCAL_RANK" in text for text in self.needs.literals)

    @property
    def _may_compile(self) -> bool:
        """Whether it mentions `torch.compile`, an option such as `torch_compile`, or has something compiled."""
        texts = (*self.needs.words, *self.needs.literals, *self.packer.modules)
        return any("compile" in text for text in texts)

    def _left_on_the_cpu(self) -> list[str]:
        """The variables that are ordinary CPU tensors, if others are there only for want of their device."""
        if not any(block.is_displaced for block in self.packer.ledger.blocks.values()):
            return []
        found = {name: value for name, value in self.values.items() if issubclass(type(value), loaded("torch.Tensor"))}
        return [name for name, tensor in found.items() if tensors.device_of(tensor) == "cpu"]

    def summary(self, trial: dict[str, int]) -> InputSummary:
        """Describe the inputs for `compare`. `trial` has the index of each value that a sweep chooses."""
        values: dict[str, Any] = {**self.values, **(self.values.get(_ARGUMENTS) or {})}
        chosen = {name: values[CHOICES][name][index] for name, index in trial.items()}
        params = small_values.among({name: value for name, value in values.items() if name not in chosen})
        for name, value in chosen.items():
            params |= small_values.among({name: value}) or {name: small_values.label(value)}
        return InputSummary(without_secrets(params), self._helpers, self._module_digests, self._module_state.imports)

    @cached_property
    def _module_files(self) -> dict[str, Path]:
        return module_files(self.libraries)

    @cached_property
    def _module_digests(self) -> dict[str, list[str]]:
        return module_digests(self._module_files)

    @cached_property
    def _helpers(self) -> dict[str, str]:
        classes = origins.class_sources(self.packer.definitions, self.namespace.get("In"))
        modules = module_sources(self._module_files, self._edited)
        return function_sources(self.packer.definitions, self.packer.sources) | classes | modules

    def begin_writing(self, layout: Layout) -> None:
        """Do the quick part of `write` ahead of a launch, whose imports in another thread could change the settings."""
        self._write_cell(layout)
        self._ambient = state.capture(history.of(self.namespace).text)

    def write(self, layout: Layout, store: Store) -> int:
        """Put the cell and its inputs in a job's folder. Returns their size in bytes."""
        ambient = self._ambient or state.capture(history.of(self.namespace).text)
        return self._store(self._finish(self.packer, store, ambient=ambient), layout)

    def _finish(self, packer: Packer, store: Store, **extras: Any) -> Package:
        # `del big` needs the name, not the value.
        missed = self.left_behind.keys() - self.needs.assigned
        placeholders = sorted(self.needs.deleted.intersection(self.namespace) - set(self.sent) - missed)
        package = packer.finish(
            store,
            imports=self._module_state.imports,
            submodules=self.submodules,
            anchors=singletons.anchors(packer.ledger, os.getcwd()),
            placeholders=placeholders,
            compiled=[store.put(each) for each in compile_cache.kept()] if self._may_compile else [],
            **extras,
        )
        if self.spread:
            package.about["parts"] = asdict(self.spread.write(packer.ledger, store, packer.is_portable))
            package.about["devices"] = dict(Counter(package.about["devices"]) + self.spread.device_sizes)
            sent_beside[packer.ledger] = self.spread.sent
        elif self._may_free(packer.ledger):
            cell = (self._jobs_names(), self.needs.deleted, self.needs.assigned)
            package.about["pins"] = asdict(holders.pins_of(packer.ledger, self.namespace, self, *cell))
        texts = self._unedited | self._edited
        package.about["edited"] = {name: text.decode("latin-1") for name, text in texts.items()}
        package.about.update(left_behind=self.left_behind, of_helpers=sorted(self.needs.of_helpers))
        package.about.update(on_the_cpu=self._left_on_the_cpu())
        classes = origins.class_sources(self.packer.ledger.objects.values(), self.namespace.get("In"))
        package.about.update(classes=classes, imports=origins.import_lines(self.namespace))
        return package

    def _may_free(self, ledger: Ledger) -> bool:
        """Tell whether it is worth finding out which inputs the job may free as soon as its cell drops them."""
        is_large = self.size + sum(block.size for block in ledger.blocks.values()) >= _WORTH_FREEING_BYTES
        return is_large or not (self.needs.deleted | self.needs.assigned).isdisjoint(self._not_scalars())

    def _not_scalars(self) -> list[str]:
        return [name for name in self._jobs_names() if type(self.namespace.get(name)) not in (*SCALARS, str)]

    def _jobs_names(self) -> Collection[str]:
        """Give the variables that have the same value in the job."""
        return self.sent

    def _write_cell(self, layout: Layout) -> None:
        write_atomically(layout.cell, self.source.text.encode())

    def _store(self, package: Package, layout: Layout) -> int:
        self._write_cell(layout)
        write_atomically(layout.inputs, package.to_bytes())
        return int(sum(package.about["sizes"].values()) + (self.spread.sizes.total() if self.spread else 0))


def _goes_through_variables(source: Source, needs: Needs) -> bool:
    """Tell whether it has `globals().items()` or the like, which passes over a missing variable in silence."""
    if not needs.looks_up_text or needs.words.isdisjoint({"items", "values", "get"}):
        return False
    return reaches_any_variable(compile(source.tree, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT))


def _users_variables(namespace: dict[str, Any]) -> list[str]:
    return [name for name in namespace if not name.startswith("_") and name not in ("In", "Out")]


def call_payload(function: Callable[..., Any], arguments: dict[str, Any], *, is_portable: bool) -> Payload:
    """Pack a function call. A function that cannot be imported takes the globals that it needs with it."""
    namespace = vars(sys.modules["__main__"])
    if not is_importable(function):
        namespace = getattr(inspect.unwrap(function), "__globals__", namespace)
    text = f"{RESULT} = {_FUNCTION}(**{_ARGUMENTS})\n"
    if inspect.iscoroutinefunction(function):
        text = text.replace("= ", "= await ")
    return Payload(
        Source(text, ast.parse(text), {}),
        namespace,
        extra={_FUNCTION: function, _ARGUMENTS: arguments},
        is_portable=is_portable,
    )


def portable_path(root: Path | None, also: Iterable[str] = ()) -> list[str]:
    """Return `sys.path`, with markers in place of this Python's own entries.

    With a `root`, the others are cut down to those in it, made relative, and followed by `also`.
    """
    sites = {*site.getsitepackages(), site.getusersitepackages()}
    stdlib = Path(os.__file__).parent

    def portable(entry: str) -> str:
        if entry in sites:
            return SITE
        is_standard = (
            Path(entry) == stdlib or Path(entry).name in ("lib-dynload", "DLLs") or Path(entry).match("python3*.zip")
        )
        return STDLIB if is_standard else os.path.abspath(entry)

    entries = list(dict.fromkeys(portable(os.fspath(entry)) for entry in sys.path))
    if root is None:
        return entries
    kept = [entry for entry in entries if entry in (STDLIB, SITE) or Path(entry).is_relative_to(root)]
    relative = [entry if entry in (STDLIB, SITE) else name_in_job(Path(entry), Path.cwd()) for entry in kept]
    return list(dict.fromkeys([*relative, ".", *also, OUTSIDE_MODULES]))
