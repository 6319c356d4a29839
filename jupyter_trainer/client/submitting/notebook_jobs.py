"""`submit FILE.ipynb`: a whole notebook as one job, which runs in that notebook's folder."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from dataclasses import replace
from pathlib import Path

from ...backends import backend_for
from ...capture.environment.pip_lines import with_packages_of
from ...capture.inputs.notebook_files import RUNS_WITH, NotebookFile
from ...errors import OptionError
from ...options.spec import JobSpec
from .submission import Submission, what_is_not_given


@contextmanager
def submission_of(path: Path, spec: JobSpec, parameters: list[str], output: str | None) -> Iterator[Submission]:
    """Yield one that is ready to start. The working folder is the notebook's meanwhile."""
    if spec.sweep:
        raise OptionError("--sweep sets the variables of a %%train cell. Submit a notebook once for each --param.")
    path, target = _absolute(path), output and _absolute(output)
    if target and (target.is_dir() or not target.parent.is_dir()):
        raise OptionError(f"-o {output} needs the name of a file, in a folder that exists.")
    backend = backend_for(spec)
    notebook = NotebookFile(path, parameters, is_remote=backend.is_remote)
    spec = replace(spec if path.parent == Path.cwd() else _from_anywhere(spec), no_return=True, outputs=())
    if backend.is_remote and not what_is_not_given(backend):
        spec = replace(spec, packages=(*spec.packages, *RUNS_WITH))
    with chdir(path.parent):
        stem = re.sub(r"[^a-z0-9]+", "-", path.stem.lower())[:30].strip("-0123456789") or "run"
        submission = Submission(with_packages_of(notebook.pip_lines, spec), stem)
        submission.take_cell(notebook.payload(is_portable=backend.is_remote))
        plan, name = submission.plan, submission.name
        plan.preload, plan.cold_reason, plan.may_ask = [], "", False  # They would be imported in the wrong process.
        plan.notebook_output = str(target or path.with_name(f"{path.stem}.{name.removeprefix(f'{stem}-')}.ipynb"))
        plan.notebook_read_at = time.time()
        yield submission


def _absolute(path: str | Path) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def _from_anywhere(spec: JobSpec) -> JobSpec:
    """Make the options' paths absolute, as they were given from another folder than the notebook's."""

    def if_relative(text: str) -> str:
        return os.path.join(os.getcwd(), text) if text.startswith(".") else text

    names = ("requirements", "root", "kubeconfig", "pod_patch")
    paths = {name: str(_absolute(value)) for name in names if (value := getattr(spec, name))}
    config = {key: str(_absolute(spec.extra[key])) for key in spec.extra.keys() & {"ssh_config"}}
    return replace(
        spec,
        **paths,  # type: ignore[arg-type]
        include=tuple(str(_absolute(each)) for each in spec.include),
        packages=tuple(map(if_relative, spec.packages)),
        data=tuple(map(if_relative, spec.data)),
        extra={**spec.extra, **config},
    )
