"""Runs a cell in a job's `__main__`, on the notebook's variables."""

import ast
import os
import reprlib
import sys
import types
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...errors import TrainerError
from .. import libraries
from ..context import this_job
from ..folder import disk
from ..folder.cache import Cache
from ..folder.layout import Layout
from ..folder.plan import CHOICES, Plan, Project
from ..imports import search_path
from ..libraries import state, unlisted
from ..libraries.pytorch import compiler_cache
from ..protocol import event_files, messages
from ..variables import names, own_modules, paths, placement, singletons, small_values
from ..variables.bytecode import RELEASE, cannot_cross, remember_source
from ..variables.holders import Pins
from ..variables.ledger import Ledger
from ..variables.packing import Package
from ..variables.releasing import Releaser
from ..variables.reply import VALUE, Reply
from ..variables.store import Blob, Store
from ..variables.unpacking import Unpacker
from . import (
    children,
    displays,
    event_loop,
    freeing,
    hub_cache,
    left_running,
    link,
    live,
    lone_ranks,
    project_files,
    unfinished,
)
from .arrival import store_of_inputs
from .idle_gpus import IdleGpuWatch
from .process_state import ProcessState
from .shell import Shell

if TYPE_CHECKING:
    from ..studies.sharing import Studies
    from .part import Part


class Cell:
    def __init__(self, layout: Layout, plan: Plan) -> None:
        self._layout, self._plan = layout, plan
        self._cache = Cache(os.environ.get(link.CACHE))
        self._reply: Reply | None = None
        self._releaser: Releaser | None = None
        self._weakly_held: list[Any] = []
        self._value: Any = None
        self._is_finished = self._has_succeeded = False
        self._part: Part | None = None
        self._studies: Studies | None = None
        self._words: set[str] = set()
        self._code: list[types.CodeType] = []
        """That of the cell and of the notebook's functions."""
        self.filename = str(layout.cell)
        self.ledger = Ledger()
        self.is_portable = False
        self.namespace = vars(sys.modules["__main__"])

    def prepare(self) -> None:
        """Load the inputs. Raises `TrainerError` if one cannot be loaded."""
        with store_of_inputs(self._layout) as store:
            self._prepare_from(store)

    def _prepare_from(self, store: Store) -> None:
        plan, namespace = self._plan, self.namespace
        self._enter_job()
        self._set_up_process()
        package = self._read_inputs()
        placement.begin_job(package.about.get("devices", ()), this_job.local_rank if plan.world_size > 1 else None)
        inputs = Unpacker(package, store, namespace, Ledger(keeps_batches=True))
        state.restore(inputs.extras["ambient"], only_early=True)
        with own_modules.as_in_notebook(package.about.get("edited", {})):
            own_modules.import_all(inputs.extras["imports"])
        self._load(inputs)
        own_modules.apply(own_modules.take_from(namespace))
        self.ledger = inputs.ledger
        singletons.fasten(inputs.extras["anchors"], self.ledger)
        own_modules.settle()
        self.ledger.drop_temporaries()
        self._choices = namespace.pop(CHOICES, {})
        if link.rank == 0 and plan.only != []:
            only = plan.only and [name for name in plan.only if name not in (*plan.scatter, *plan.gather)]
            self._reply = Reply(namespace, self.ledger, inputs.built, only, self.is_portable)
        self._weakly_held = inputs.weakly_held
        if pins := package.about.get("pins"):
            self._releaser = self._new_releaser(pins)
        # Only now, so that they come back as if the cell had assigned them.
        namespace.update({name: self._choices[name][index] for name, index in plan.trial.items()})
        if blobs := inputs.extras["compiled"]:
            compiler_cache.load_when_needed(partial(_read_all, inputs.store, blobs))
        state.begin_cell(inputs.extras["ambient"])
        arrival = libraries.Arrival(True, plan.world_size > 1, asks_for_gpus=plan.asks_for_gpus)
        libraries.once_imported(partial(self._settle, arrival))
        self._helpers = [each.__code__ for each in inputs.built if isinstance(each, types.FunctionType)]
        self._process = ProcessState(plan.secret_env)

    def _new_releaser(self, pins: dict[str, Any] | None) -> Releaser:
        known = Pins(**pins) if pins else None
        if self._reply:
            releaser = self._reply.releaser(known, Store(self._layout.data, self._cache))
        else:
            releaser = Releaser(self.namespace, self.ledger, known)
        releaser.weakly_held = self._weakly_held
        return releaser

    def _enter_job(self) -> None:
        # A new list, as an import in another thread could miss an entry of one that changes.
        sys.path = search_path(self._plan.sys_path)
        paths.begin_job(self._layout, self._plan, os.environ[link.CHECKPOINTS])
        if self._layout.listing.exists():
            project = Project(**self._plan.project or {})
            project_files.watch(str(project.root_around(Path.cwd())), project.on_windows)
        if self._plan.hub_commits:
            hub_cache.watch(self._plan.hub_commits)
        shell = self._shell = Shell(self.namespace, self._plan.timed)
        self.namespace["get_ipython"] = lambda: shell
        live.begin()

    def _set_up_process(self) -> None:
        displays.is_for_kernel = self._plan.is_of_kernel
        displays.install()
        children.install(self.namespace)
        unfinished.install()
        left_running.install()
        event_files.on_new_writer(lambda folder: link.tell(messages.Writer(folder=folder)))
        own_modules.watch()
        libraries.once_imported(_adjust_to_job)

    def _read_inputs(self) -> Package:
        package = Package.from_bytes(self._layout.inputs.read_bytes())
        self.is_portable = package.about["python"] != RELEASE
        if self.is_portable and package.about["without_source"]:
            raise cannot_cross(package.about["without_source"], package.about["python"])
        if "parts" in package.about:
            from .part import Part

            self._part = Part(self._layout, self._plan, self.namespace, self.is_portable)
        return package

    def _settle(self, arrival: libraries.Arrival, library: libraries.Library) -> None:
        if library.settle:
            library.settle(list(self.ledger.objects.values()), arrival)

    def _load(self, inputs: Unpacker) -> None:
        self.namespace.update(dict.fromkeys(inputs.extras["placeholders"]))
        for name, value in inputs.load():
            if problem := inputs.problem(value):
                raise TrainerError(f'The job cannot load "{name}": {problem}. {advice_on_loading(problem)}')
            self.namespace[name] = value
            for note in inputs.notes_by_part[name] if link.rank == 0 else ():
                link.tell({"kind": "note", "text": f"{name}: {note}."})

    def run(self) -> None:
        path, source = self.filename, self._layout.cell.read_text(encoding="utf-8")
        remember_source(path, source)
        tree = ast.parse(source, path)
        last = tree.body[-1] if tree.body else None
        if self._plan.shows_value and isinstance(last, ast.Expr):
            tree.body[-1] = ast.copy_location(ast.Assign([ast.Name(VALUE, ast.Store())], last.value), last)
        if self._part:  # A releaser would take the names that stand for the parts for assigned.
            self._releaser = None
        if self._releaser:
            freeing.prepare(tree, self.namespace)
        code = self._compile(tree)
        self._words = names.words(code) | {text for text in names.literals(code) if text.startswith("__")}
        self._code = [code, *self._helpers]
        words, is_lasting = set().union(*map(names.words, self._code)), bool(self._plan.session)
        if self._part:
            self._part.enter(self.ledger)
        try:
            with (
                self._watching_gpus(),
                self._sharing_studies(words),
                freeing.during_cell(self._releaser),
                unfinished.awaited(is_lasting=is_lasting),
            ):
                if self._part and self._part.lacks_items:
                    # A session's later cells need what the other statements make.
                    for statement in tree.body:
                        with self._part.bearing_errors():
                            event_loop.run(self._compile(ast.Module([statement], [])), self.namespace, words)
                else:
                    event_loop.run(code, self.namespace, words)
            self._has_succeeded = True
        finally:
            self._value, self._releaser = self.namespace.pop(VALUE, None), None
            if not is_lasting:
                left_running.report(words)

    def _compile(self, tree: ast.Module) -> types.CodeType:
        flags = self._plan.future_flags | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        code: types.CodeType = compile(ast.fix_missing_locations(tree), self.filename, "exec", flags, dont_inherit=True)
        return code

    def _sharing_studies(self, words: set[str]) -> AbstractContextManager[None]:
        if self._plan.world_size == 1 or not sys.modules.get("optuna"):
            return nullcontext()
        from ..studies.sharing import Studies

        self._studies = Studies(self.ledger, words)
        return self._studies.shared()

    def _watching_gpus(self) -> AbstractContextManager[None]:
        is_watched = self._plan.idle_gpu_advice and link.rank == 0 and this_job.role == "worker"
        return IdleGpuWatch(self._plan.idle_gpu_advice) if is_watched else nullcontext()

    def finish(self, *, has_succeeded: bool) -> None:
        """Gather sharded models in rank 0. Only the first call that is not interrupted counts."""
        if not self._is_finished and self._plan.only != [] and sys.modules.get("torch"):
            from ..libraries.pytorch import sharding

            sharding.gather(self.namespace, has_succeeded)
        self._is_finished = True

    def leave_part(self) -> None:
        """Pack what this rank has to say of the scattered and gathered variables, if there are any."""
        if self._part:
            store = Store(self._layout.data, self._cache, write=self._writer())
            self._part.leave(store, has_succeeded=self._has_succeeded)

    def _writer(self) -> Callable[[Path, bytes | memoryview], None]:
        return disk.patient_writer(self._plan.disk_wait_s, lambda is_full: link.tell(messages.Disk(is_full=is_full)))

    def save(self) -> None:
        """Write `results`. Only rank 0 has any."""
        displays.show_figures(trailing=True)
        self.finish(has_succeeded=False)
        self.leave_part()
        if link.rank:
            return
        package, write = Package({"sizes": {}}, b""), self._writer()
        if self._reply:
            store = Store(self._layout.data, self._cache, write=write)
            artifacts = None if self._plan.session else compiler_cache.save()
            extras = {"random": state.changes(), "compiled": artifacts and store.put(artifacts)}
            package = self._reply.pack(store, self._value, self._words, **extras)
            self._describe_process(package.about)
            inside = [text for each in libraries.imported() for text in each.after_cell()]
            package.about["losses"] = [*package.about.get("losses", ()), *self._reply.lost_changes, *inside]
            package.about["stale"] = self._reply.stale | dict.fromkeys(unlisted.hidden_calls(), True)
            paths.hand_over(package.about, self.namespace)
        results = [*package.about["sizes"], *package.about.get("changed", ())]
        package.about["scalars"] = small_values.among({name: self.namespace.get(name) for name in results})
        if self._value is not None:
            # The notebook shows the value itself where it can; this is for where it cannot.
            travels = VALUE in package.about["sizes"]
            bundle = ({"text/plain": _brief(self._value)}, {}) if travels else displays.render(self._value)
            package.about["shown"] = displays.as_json(bundle)
        if self._part and self._plan.only != []:
            package.about["answers"] = self._part.answers()
        write(self._layout.results, package.to_bytes())
        if self._studies:
            self._studies.wait_for_guests()

    def _describe_process(self, about: dict[str, Any]) -> None:
        literals = {text for code in self._code for text in names.literals(code)}
        words = literals.union(*map(names.words, self._code))
        about["environment"] = (
            self._process.variables(literals | self._shell.variables_set) if self._plan.only is None else {}
        )
        if self._plan.only is None and (folder := self._process.new_folder()):
            about["folder"] = paths.in_notebook(folder)
            about["is_folder_in_project"] = about["folder"] != folder
        about["warnings"] += lone_ranks.warnings(self.namespace, about["changed"], words)


def _adjust_to_job(library: libraries.Library) -> None:
    if library.in_job:
        library.in_job()


def _read_all(store: Store, blobs: list[Blob]) -> list[bytes]:
    return [store.get(blob) for blob in blobs]


def advice_on_loading(problem: str) -> str:
    if problem.startswith("OutOfMemoryError"):
        return "Give the job a GPU with more free memory, or send the value from the CPU."
    return "Create the value inside the cell, or give the job the same libraries with --packages, --image or --python."


def _brief(value: Any) -> str:
    shortener = reprlib.Repr()
    shortener.maxother = shortener.maxstring = 10_000
    return shortener.repr(value)
