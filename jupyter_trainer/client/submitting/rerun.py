"""`rerun`: a new job with the cell, inputs and files that an earlier one has stored."""

import hashlib
import os
import re
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from ... import console
from ...backends import Backend, environment
from ...capture.inputs.helper_sources import digest_of
from ...errors import OptionError, TrainerError, did_you_mean
from ...jobs import home_size, summaries
from ...jobs.code import sources_of
from ...jobs.folder import JobFolder, Record
from ...jobs.summaries import InputSummary
from ...options import config
from ...options.spec import OPTIONS, JobSpec, all_options, checked_options, names_in
from ...runtime.folder.layout import load, write_atomically
from ...runtime.folder.members import Archive
from ...runtime.folder.plan import Plan
from ...runtime.variables.packing import Package
from ...workers import releases
from ...workers.choice import backend_for
from . import planning
from .starter import Starter

SETTLED = names_in("Files", "Variables") | {"sweep", "requirements", "background", "dry_run"}
"""The options that a rerun cannot be given, as they have decided what was stored."""
_OF_ONE_RUN = ("bind_as", "tensorboard", "debug", "debug_on_error", "sweep")
_READS_MODULE_FILES = re.compile(r"\b(spawn|forkserver|joblib|n_jobs|subprocess|system|reload|jit|getsource)\b")
"""Code with these words may read a module's file again, in a new process or for its source."""


def checked(options: dict[str, Any]) -> dict[str, Any]:
    """Check the options that a caller in Python has given for a rerun."""
    for name in options.keys() - all_options().keys():
        raise OptionError(
            f'There is no option "{name}".{did_you_mean(name, all_options()) or " See `%%train --help`."}'
        )
    return checked_options(**options)


class Rerun(Starter):
    """Make one from checked options, and `start` it. It needs no kernel, and may be in any working folder."""

    def __init__(self, earlier: JobFolder, given: dict[str, Any], *, is_of_sweep: bool = False) -> None:
        _require_inputs(earlier)
        self._earlier = earlier
        self.spec = replace(_changed(earlier, given), sweep=earlier.spec.sweep if is_of_sweep else {})
        if is_of_sweep and self.spec.keep_warm:
            self.spec = replace(self.spec, keep_warm=None)
        self.name = self.spec.name if "name" in given and self.spec.name else earlier.record.family
        self.backend = backend_for(self.spec, self.notebook_folder)
        _refuse_what_does_not_fit(earlier, backend_for(earlier.spec, self.notebook_folder), self.backend)
        is_in_place = not self.backend.is_remote or self.backend.layout.has_project
        self._stored_modules = _texts_of_changed_modules(earlier) if is_in_place else {}
        self.backend.review(also_noted=frozenset({"cpu", "memory"}) & earlier.spec.chosen().keys())
        self.variables = environment.capture(self.backend)
        self.plan = replace(load(earlier.plan, Plan), **planning.fields_for(self.backend), may_ask=False)
        self.plan.requirements += "".join(f"{package}\n" for package in given.get("packages", ()))
        self.plan.notebook_read_at = time.time()
        self.plan.asks_for_gpus = bool(self.spec.gpus)
        if not self.spec.gpus:
            self.plan.idle_gpu_advice = ""
        if self.spec.debug or self.spec.debug_on_error:
            self.plan.preload = []

    @property
    def notebook_folder(self) -> Path:
        return Path(self._earlier.record.folder)

    @property
    def has_fresh_name(self) -> bool:
        return False

    def write_inputs(self, folder: JobFolder) -> Record:
        folder.link_from(self._earlier, _inputs_of(self._earlier))
        if self._stored_modules:
            package = Package.from_bytes(folder.inputs.read_bytes())
            package.about["edited"] |= self._stored_modules
            write_atomically(folder.inputs, package.to_bytes())
            console.note(
                f"The rerun has the code of {', '.join(self._stored_modules)} that job {self._earlier.name} had. "
                "To use what has been edited since, run the cell again."
            )
        return replace(self._earlier.record, sweep=None)

    def summary(self) -> InputSummary | None:
        return summaries.inputs_of(self._earlier)


def _require_inputs(job: JobFolder) -> None:
    home_size.require_data(job)
    record, why = job.record, ""
    if job.spec.session:
        why = f"its inputs were those of session {job.spec.session}"
    elif record.is_loaded:
        why = "it came from a file, which does not have all that it was sent"
    elif record.is_adopted:
        why = "another machine has sent it, and has its inputs"
    elif not releases.is_ours(job):
        why = "another release of jupyter-trainer has stored it"
    elif job.storing.exists():
        why = "its inputs were not all stored"
    elif not os.path.isdir(record.folder):
        why = f"its notebook's folder, {record.folder}, is gone"
    if why:
        raise TrainerError(f"Job {job.name} cannot be run again from here, as {why}. Run its cell again.")


def _changed(earlier: JobFolder, given: dict[str, Any]) -> JobSpec:
    """Give the earlier job's options, with those of a `--profile` that is given, and then the `given` ones."""
    stored = {name: value for name, value in earlier.spec.chosen().items() if name not in _OF_ONE_RUN}
    layers = [config.Layer("the job", stored), *config.Files().profile(given.get("profile")), config.Layer("", given)]
    options = config.merge(layers)
    if fixed := [OPTIONS[name].flag for name in sorted(SETTLED) if options.get(name) != stored.get(name)]:
        raise OptionError(
            f"A rerun cannot be given {', '.join(fixed)}, as it takes what job {earlier.name} has stored. "
            "Run the cell again with that."
        )
    if "packages" in given:
        options["packages"] = (*earlier.spec.packages, *given["packages"])
    return JobSpec.of(options)


def _refuse_what_does_not_fit(earlier: JobFolder, before: Backend, now: Backend) -> None:
    """Raise if the stored inputs would mean something else in the new job."""
    record, name = earlier.record, earlier.name
    if _surroundings(before) != _surroundings(now):
        raise OptionError(
            f"The inputs and files of job {name} were packed for the {before.spec.backend} backend, and would not be "
            f"found on {now.spec.backend} with these options. Run the cell again with them."
        )
    ranks = [(each.spec.size, each.spec.processes_per_node) for each in (before, now)]
    if record.work == "cell" and ranks[0] != ranks[1]:
        raise OptionError(
            f"The inputs of job {name} were packed for its own nodes and processes. Run the cell again to have others."
        )
    if not now.layout.inherits_environment:
        return
    if record.python and os.path.realpath(sys.prefix) != record.python:
        raise TrainerError(f"Job {name} ran in the Python of {record.python}, not in this one. Rerun it from there.")
    if lacking := [each for each in record.variables if each not in os.environ and each not in now.spec.env]:
        raise TrainerError(
            f"The notebook of job {name} had set the environment variable {', '.join(lacking)}, which this process "
            "lacks. Rerun it from that notebook, or give the value with --env."
        )


def _texts_of_changed_modules(job: JobFolder) -> dict[str, str]:
    """Give the job's text of each of the user's modules whose file has changed, with a character for each byte.

    Raises where a new job would import the changed file all the same.
    """
    summary = summaries.inputs_of(job) or InputSummary()
    now = {name: digest_of(Path(path)) for name, (path, _) in summary.module_files.items()}
    changed = {name: file for name, file in summary.module_files.items() if now[name] != file[1]}
    given = Package.from_bytes(job.inputs.read_bytes()).about["edited"] if changed else {}
    texts, reads_files = {}, changed and any(map(_READS_MODULE_FILES.search, sources_of(job, summary).values()))
    for name, (path, digest) in changed.items():
        text = summary.helpers.get(f"module {name}", "").encode()
        is_stored = name in given or hashlib.sha256(text).hexdigest() == digest
        if reads_files or not (now[name] and is_stored and name in summary.imported):
            raise TrainerError(
                f"Module {name} has {'changed' if now[name] else 'been removed'} since job {job.name} was submitted, "
                f"so a rerun would not run the same code. Put {path} back as it was, or run the cell again."
            )
        texts[name] = given.get(name, text.decode("latin-1"))
    return texts


def _surroundings(backend: Backend) -> tuple[object, ...]:
    layout = backend.layout
    return layout.shares_files, layout.has_project, layout.is_on_users_disk, layout.working_dir


def _inputs_of(job: JobFolder) -> set[str]:
    """Name the files of the job's payload, without the chunks that only its results have."""
    names = set(job.payload_names()) - {job.notice.name}
    given = _chunks_of(job, [job.path / name for name in names if "/" not in name])
    return names - (_chunks_of(job, [job.results, *job.returned_archives.values()]) - given)


def _chunks_of(job: JobFolder, files: list[Path]) -> set[str]:
    found = set()
    for path in filter(Path.exists, files):
        if path.suffix == ".zip":
            found |= {f"{job.packs.name}/{chunk}" for chunk in Archive(path, job.packs).chunks}
        else:
            found |= {f"{job.data.name}/{chunk}" for chunk in re.findall("[0-9a-f]{64}", path.read_text("latin-1"))}
    return found
