"""Shares the kernel's hash seed with its jobs where it is known, so that their sets of strings have the same order."""

import os
import secrets
import sys
from collections.abc import Mapping
from functools import cache

VARIABLE = "PYTHONHASHSEED"


def for_job() -> str:
    """Return this process's hash seed. If Python has drawn that in secret, return one that all ranks and runs share."""
    if not sys.flags.hash_randomization:
        return "0"
    # Seeding functions often set the variable later, which does not change this process's seed.
    candidates = (_at_start(), os.environ.get(VARIABLE, ""))
    return next(filter(str.isdigit, candidates), "1")


@cache
def _at_start() -> str:
    import psutil

    return str(psutil.Process().environ().get(VARIABLE, ""))


def with_known_seed(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the environment for a new kernel, with a random hash seed unless it has a fixed one."""
    is_fixed = environment.get(VARIABLE, "").isdigit()
    return {**environment} if is_fixed else {**environment, VARIABLE: str(1 + secrets.randbelow(2**32 - 1))}
