"""Finds the packages and environment variables that the kernel has and a bare image lacks."""

import os
import re
import sys
from collections.abc import Iterable, Mapping
from functools import lru_cache
from importlib import metadata

from ...runtime import libraries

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
    from packaging.utils import canonicalize_name

    needed = set(modules) - _NOT_PACKAGES - {"cloudpickle"}
    if not needed:
        return []
    chosen = {canonicalize_name(name) for name in re.findall(r"^[A-Za-z0-9][\w.-]*", requirements, re.MULTILINE)}
    providers = _providers(_path_as_changed())
    pins = set()
    for name in {name for module in needed for name in providers.get(module, ())}:
        found = metadata.distribution(name)
        if canonicalize_name(name) not in chosen and not _is_from_source(found):
            pins.add(f"{canonicalize_name(name)}=={found.version.partition('+')[0]}")
    return sorted(pins)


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
    from packaging.utils import canonicalize_name

    providers = _providers(_path_as_changed())
    wanted = {canonicalize_name(name) for other in others for name in providers.get(other, ())}
    names = {name for module in modules for name in providers.get(module, ())}
    required = (text for name in names for text in metadata.requires(name) or ())
    return any(canonicalize_name(re.split(r"[^\w.-]", text)[0]) in wanted for text in required)


def _path_as_changed() -> tuple[tuple[str, float], ...]:
    return tuple((entry, os.path.getmtime(entry)) for entry in sys.path if os.path.exists(entry))


@lru_cache(1)
def _providers(path_as_changed: tuple[tuple[str, float], ...]) -> Mapping[str, list[str]]:
    """Reading all distributions takes longer than a warm job. Installing one changes its folder's time."""
    return metadata.packages_distributions()


def _is_from_source(found: metadata.Distribution) -> bool:
    # conda's packages record the folder that they were built in.
    is_from_conda = (found.read_text("INSTALLER") or "").strip() == "conda"
    return found.read_text("direct_url.json") is not None and not is_from_conda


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
    return f"Give the job that module with --packages {pins[0] if pins else 'PACKAGE'}, or with an --image that has it."
