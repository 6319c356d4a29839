"""Reads the values that `--sweep` gives."""

import itertools
import math
from collections.abc import Iterable
from typing import Any

from ..errors import OptionError
from ..options import values
from ..options.spec import JobSpec
from ..runtime import limits


def choices_of(spec: JobSpec, namespace: dict[str, Any]) -> dict[str, list[Any]]:
    """Evaluate each `--sweep` in the notebook's namespace, and return its values by name."""
    choices = {}
    for name, text in spec.sweep.items():
        try:
            given = eval(text, dict(namespace))
            values.variable(name)
        except Exception as error:
            raise OptionError(f"--sweep {name}={text}: {error}. Write it like lr=[0.1, 0.01].") from None
        is_list = isinstance(given, Iterable) and not isinstance(given, (str, bytes, dict))
        choices[name] = list(itertools.islice(given, limits.TRIALS + 1)) if is_list else []
        if not choices[name]:
            raise OptionError(f"--sweep {name}={text} needs a list with at least one value, such as [0.1, 0.01].")
    if math.prod(map(len, choices.values())) > limits.TRIALS:
        longest = max(choices, key=lambda name: len(choices[name]))
        raise OptionError(f"A sweep may have at most {limits.TRIALS} trials. Give --sweep {longest} fewer values.")
    return choices


def combinations(choices: dict[str, list[Any]]) -> list[dict[str, int]]:
    """List the trials, each as the index of every variable's value."""
    indices = itertools.product(*(range(len(each)) for each in choices.values()))
    return [dict(zip(choices, combination, strict=True)) for combination in indices]
