"""Finds the packages and environment variables that the kernel has and a bare image lacks."""

import inspect
import os
import re
import sys
from collections.abc import Iterable
from functools import cache
from types import FunctionType, ModuleType

from ...runtime import libraries
from ...runtime.folder.plan import AS_IN_NOTEBOOK, Plan, normal_name
from ...runtime.worker.packages.builds import users_lines
from . import installed

_NOT_PACKAGES = {*sys.stdlib_module_names, "__main__", "jupyter_trainer"}
_LARGE_LIBRARIES = {
    *("accelerate", "datasets", "jax", "keras", "lightgbm", "lightning", "matplotlib", "mlflow", "optuna", "pandas"),
    *("peft", "scipy", "seaborn", "sklearn", "tensorflow", "torch", "torchvision", "tqdm", "transformers", "wandb"),
    *("xgboost", "jupyter_trainer"),
}
_SET_BY_LIBRARIES = re.compile(
    r"TERM|CLICOLOR.*|FORCE_COLOR|(GIT_)?PAGER|MPLBACKEND|LINES|COLUMNS|OLDPWD|PWD|LC_CTYPE|_.*"
    r"|(JPY|JUPYTER|PYDEVD|KMP|TORCHINDUCTOR|TF2|TPU_ML|PYTEST)_.*|ENABLE_RUNTIME_UPTIME_TELEMETRY|CUDA_MODULE_LOADING"
    r"|TF_CPP_MIN_LOG_LEVEL|TF_FORCE_GPU_ALLOW_GROWTH|TPU_SKIP_MDS_QUERY|PYTORCH_NVML_BASED_CUDA_CHECK"
)


def distributions(modules: Iterable[str], requirements: str) -> list[str]:
    """Pins for the distributions that provide these modules here, other than those in `requirements`.

    One that was installed from a folder or a URL is left out, as an index would have a stranger's.
    """
    found = (installed.by_name()[name] for name in _providing(modules) - named_in(requirements))
    return sorted(each.described.requirement for each in found if not each.origin)


def _providing(modules: Iterable[str]) -> set[str]:
    needed = set(modules) - _NOT_PACKAGES - {"cloudpickle"}
    return installed.providers(needed) & installed.by_name().keys() if needed else set()


def named_in(requirements: str) -> set[str]:
    return set(map(normal_name, re.findall(r"^[A-Za-z0-9][\w.-]*", requirements, re.MULTILINE)))


def named_by_user(plan: Plan) -> set[str]:
    return named_in("\n".join(users_lines(plan.requirements)))


def add_to(plan: Plan, modules: Iterable[str], pickled: Iterable[str] = ()) -> list[str]:
    """Have a job get the notebook's distributions for those modules. Returns those that the plan did not name yet.

    `pickled` has the full names of the modules that its inputs are loaded with.

    They become lines of its requirements, which a session's later cells begin with. For a distribution that no index
    has, the line is only a comment.
    """
    lines = plan.requirements.splitlines()
    earlier = {line.rpartition(AS_IN_NOTEBOOK)[2] for line in lines if AS_IN_NOTEBOOK in line}
    users = named_by_user(plan)
    if not (names := (_providing(modules) | earlier) - users):
        return []
    names |= installed.used_with(names) - users
    if undeclared := _providing(name for module in pickled for name in _always_imported_by(module)) - names - users:
        names |= undeclared - {each.name for each in installed.with_dependencies(names, but=users)}
    everything = [each for each in installed.with_dependencies(names, but=users) if not each.editable_folder]
    plan.distributions = [vars(each.described) for each in everything]
    new = [each.described for each in everything if each.name in names - earlier]
    plan.requirements += "".join(
        f"{'' if each.source is not None else each.requirement}{AS_IN_NOTEBOOK}{each.name}\n" for each in new
    )
    return [f"{each.name}=={each.version.partition('+')[0]}" for each in new]


@cache
def _always_imported_by(module: str) -> set[str]:
    """Name what a module cannot be imported without, whatever its distribution declares.

    The table of progress in a Trainer from a notebook needs IPython in that way.
    """
    try:
        source = inspect.getsource(sys.modules[module])
    except (KeyError, OSError, TypeError):  # It is compiled, or has no file.
        return set()
    top_level = re.sub(r'""".*?"""', "", source, flags=re.DOTALL)
    return set(re.findall(r"^(?:import|from) (\w+)", top_level, re.MULTILINE)) & sys.modules.keys()


def modules_in_use(namespace: dict[str, object]) -> set[str]:
    """Name the top-level modules of a notebook's variables, for a guess at what its jobs will need."""
    values = (value for name, value in list(namespace.items()) if not name.startswith("_"))
    owners = (each if isinstance(each, (ModuleType, type, FunctionType)) else type(each) for each in values)
    names = (each.__name__ if isinstance(each, ModuleType) else each.__module__ for each in owners)
    return {str(name).partition(".")[0] for name in names} - {"IPython", "ipykernel"}


def without_marks(requirements: str) -> str:
    """Leave only what any installer can get."""
    return "".join(f"{text}\n" for line in requirements.splitlines() if (text := line.partition(AS_IN_NOTEBOOK)[0]))


def extends(module: str, libraries: set[str]) -> bool:
    """Tell whether a top-level module is a plug-in for one of the libraries: its distribution requires theirs.

    Nearly everything names NumPy, so that does not count; nor is a well-known library a plug-in.
    """
    hosts = libraries - _NOT_PACKAGES - {"numpy"}
    return bool(hosts) and module not in _LARGE_LIBRARIES and _requires({module}, hosts)


def is_required_by(module: str, libraries: set[str]) -> bool:
    """Tell whether the distribution of one of those names that top-level module's, if only for an extra."""
    users = libraries - _NOT_PACKAGES
    return bool(users) and _requires(users, {module})


def _requires(modules: set[str], others: set[str]) -> bool:
    wanted, known = installed.providers(others), installed.by_name()
    required = (each for name in installed.providers(modules) & known.keys() for each in known[name].requirements)
    return any(normal_name(each.name) in wanted for each in required)


def changed_variables() -> list[str]:
    """Return the environment variables that have been set since this process started, but for those of libraries."""
    import psutil

    try:
        at_start = psutil.Process().environ()
    except psutil.Error:
        return []
    changed = {name for name, value in os.environ.items() if at_start.get(name) != value}
    return sorted(name for name in changed - libraries.environment().keys() if not _SET_BY_LIBRARIES.fullmatch(name))


def missing_module_advice(module: str) -> str:
    """Say how to give a job that module, naming its distribution if this Python has it, as the two names may differ."""
    pins = distributions([module.partition(".")[0]], "")
    package = pins[0] if pins else "PACKAGE"
    return f"Give the job that module with --packages {package}, or with an --image or a --python that has it."
