"""What the kernel's environment has and a bare image lacks."""

import os
import re
import sys
from collections.abc import Iterable, Mapping
from functools import lru_cache
from importlib import metadata

_SET_BY_LIBRARIES = re.compile(
    r"TERM|CLICOLOR.*|FORCE_COLOR|(GIT_)?PAGER|MPLBACKEND|LINES|COLUMNS|OLDPWD|PWD|LC_CTYPE|_.*"
    r"|(JPY|JUPYTER|PYDEVD|KMP|TORCHINDUCTOR|TF2|TPU_ML|PYTEST)_.*|ENABLE_RUNTIME_UPTIME_TELEMETRY|CUDA_MODULE_LOADING"
)


def distributions(modules: Iterable[str], requirements: str) -> list[str]:
    """Pins for the distributions that provide these modules here, other than those in `requirements`.

    One that was installed from a folder or a URL is left out, as an index would have a stranger's.
    """
    from packaging.utils import canonicalize_name

    needed = set(modules) - set(sys.stdlib_module_names) - {"__main__", "jupyter_trainer", "cloudpickle"}
    if not needed:
        return []
    chosen = {canonicalize_name(name) for name in re.findall(r"^[A-Za-z0-9][\w.-]*", requirements, re.MULTILINE)}
    providers = _providers(tuple((entry, os.path.getmtime(entry)) for entry in sys.path if os.path.exists(entry)))
    pins = set()
    for name in {name for module in needed for name in providers.get(module, ())}:
        found = metadata.distribution(name)
        if canonicalize_name(name) not in chosen and not _is_from_source(found):
            pins.add(f"{canonicalize_name(name)}=={found.version.partition('+')[0]}")
    return sorted(pins)


@lru_cache(1)
def _providers(path_as_changed: tuple[tuple[str, float], ...]) -> Mapping[str, list[str]]:
    """Reading all distributions takes longer than a warm job. Installing one changes its folder's time."""
    return metadata.packages_distributions()


def _is_from_source(found: metadata.Distribution) -> bool:
    # conda's packages record the folder that they were built in.
    is_from_conda = (found.read_text("INSTALLER") or "").strip() == "conda"
    return found.read_text("direct_url.json") is not None and not is_from_conda


def changed_variables() -> list[str]:
    """The environment variables that have been set since this process started, but for those of libraries."""
    import psutil

    try:
        at_start = psutil.Process().environ()
    except psutil.Error:
        return []
    return sorted(
        name
        for name, value in os.environ.items()
        if at_start.get(name) != value and not _SET_BY_LIBRARIES.fullmatch(name)
    )


def missing_module_advice(module: str) -> str:
    """Names the distribution if this Python has it, as that may differ from the module's name."""
    pins = distributions([module.partition(".")[0]], "")
    return f"Give the job that module with --packages {pins[0] if pins else 'PACKAGE'}, or with an --image that has it."
