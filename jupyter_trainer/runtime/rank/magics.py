"""Implements the magics that work in a job, besides `%time`."""

import io
import math
import os
import re
import shlex
import subprocess
import sys
import timeit
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from importlib.util import find_spec
from typing import Any

from ...errors import TrainerError
from ..protocol.wire import Message
from . import displays

LINE_MAGICS = ("time", "timeit", "env", "set_env", "pip", "matplotlib")
CELL_MAGICS = ("time", "timeit", "capture")
_TIMEIT_OPTION = re.compile(r"\s*-(?:([nrp])\s*(\d+)|([qotc]+)(?=\s|$))")
_SECRET_NAME = re.compile("key|token|secret", re.IGNORECASE)


def refusal(magic: str) -> TrainerError:
    return TrainerError(
        f"{magic} cannot run in a job; only `!` lines, %time, %timeit, %env, %pip, %matplotlib inline and %%capture "
        "can. Move it to a cell of its own."
    )


def span(seconds: float) -> str:
    if seconds >= 60:
        return f"{seconds // 60:.0f}min {seconds % 60:.0f}s"
    for unit, scale in (("s", 1), ("ms", 1e3), ("μs", 1e6)):
        if seconds * scale >= 1:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds * 1e9:.3g} ns"


def env(line: str, on_set: Callable[[str], None]) -> Any:
    """Show all variables, or one, or set one."""
    if not line.strip():
        return {name: "<hidden>" if _SECRET_NAME.search(name) else value for name, value in os.environ.items()}
    name, *value = (part.strip() for part in line.split("=" if "=" in line else None, 1))
    if not value:
        if name not in os.environ:
            raise TrainerError(f"%env: the job's environment has no {name}. Pass it with --env or --secret-env.")
        return os.environ[name]
    os.environ[name] = value[0]
    on_set(name)
    return print(f"env: {name}={value[0]}")


def pip(line: str) -> None:
    """Run pip, except for `install`, whose packages have been installed with the job's others."""
    if (words := shlex.split(line, comments=True))[:1] != ["install"]:
        sys.stdout.flush()
        subprocess.run([sys.executable, "-m", "pip", *words], check=False)


def timeit_options(line: str) -> tuple[dict[str, int], str]:
    """Return the options of `%timeit` by letter, and the code after them."""
    options: dict[str, int] = {}
    while found := _TIMEIT_OPTION.match(line):
        options |= {found[1]: int(found[2])} if found[1] else dict.fromkeys(found[3], 1)
        line = line[found.end() :]
    return options, line.strip()


def time_repeatedly(options: dict[str, int], setup: str, code: str, scope: dict[str, Any]) -> Any:
    timer, runs = timeit.Timer(code, setup or "pass", globals=scope), options.get("r", 7)
    loops = options.get("n") or next(10**power for power in range(10) if timer.timeit(10**power) >= 0.2 or power == 9)
    totals = timer.repeat(runs, loops)
    times = [total / loops for total in totals]
    mean = math.fsum(times) / runs
    spread = math.sqrt(math.fsum((each - mean) ** 2 for each in times) / runs)
    if "q" not in options:
        counts = f"{runs} run{'s' if runs > 1 else ''}, {loops:,} loop{'s' if loops > 1 else ''} each"
        print(f"{span(mean)} ± {span(spread)} per loop (mean ± std. dev. of {counts})")
    if "o" not in options:
        return None
    _require_ipython("%timeit -o")
    from IPython.core.magics.execution import TimeitResult

    return TimeitResult(loops, runs, min(times), max(times), totals, 0, options.get("p", 3))


@contextmanager
def capturing(line: str, namespace: dict[str, Any]) -> Iterator[None]:
    """Keep the block's output from the notebook, and bind it to the name in the line."""
    stdout, stderr, records = io.StringIO(), io.StringIO(), list[Message]()
    name = next((word for word in line.split() if not word.startswith("-")), None)
    if name:
        _require_ipython(f"%%capture {name}")
    with ExitStack() as stack:
        if "--no-stdout" not in line:
            stack.enter_context(redirect_stdout(stdout))
        if "--no-stderr" not in line:
            stack.enter_context(redirect_stderr(stderr))
        if "--no-display" not in line:
            stack.enter_context(displays.redirected(records.append))
        yield
    if name:
        from IPython.utils.capture import CapturedIO

        shown = [{"data": each["data"], "metadata": each["metadata"]} for each in records if each["kind"] == "display"]
        namespace[name] = CapturedIO(stdout, stderr, shown)


def _require_ipython(magic: str) -> None:
    if not find_spec("IPython"):
        raise TrainerError(f"{magic} gives an object of IPython's, which the job lacks. Add --packages ipython.")
