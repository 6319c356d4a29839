"""Finds where the notebook has settled on the CPU, as `device = "cuda" if available else "cpu"` does on a laptop."""

import re
from collections.abc import Iterator
from typing import Any

from ...runtime import libraries
from ...runtime.imports import loaded
from ...runtime.variables.definitions import is_definition
from ...runtime.variables.references import attributes
from .payload import Payload

_NAMES_A_DEVICE = re.compile(r"device|accelerator", re.IGNORECASE)
_SWITCHES_GPUS_ON = re.compile(r"(use|has|on)?_?(cuda|gpu)(_available)?", re.IGNORECASE)
_OTHER_DEVICE = re.compile(r"(cuda|gpu|xpu|mps|xla|lazy)(:\d*)?")
_STARTS_PROGRAMS = {"system", "getoutput", "subprocess", "Popen"}
_DEPTH = 2
_MOST_ENTRIES = 500
"""The most entries of a dict or an object to search. A larger one is data, not configuration."""


def choices_of_the_cpu(payload: Payload) -> list[str]:
    """Describe up to three such choices, as in 'cfg.device is "cpu"'. The variables themselves come first."""
    found = [each for name, value in payload.values.items() for each in _choices_in(name, name, value, _DEPTH)]
    return sorted(found, key=len)[:3]


def _choices_in(path: str, name: str, value: Any, depth: int) -> Iterator[str]:
    if issubclass(type(value), loaded("torch.device")):
        if value.type == "cpu":
            yield f'{path} is "cpu"'
    elif type(value) is str:
        if value == "cpu" and (path == name or _NAMES_A_DEVICE.search(name)):
            yield f'{path} is "cpu"'
    elif value is False:
        if _SWITCHES_GPUS_ON.fullmatch(name):
            yield f"{path} is False"
    elif depth and not is_definition(value) and not _chooses_again(value):
        is_dict = type(value) is dict
        entries = value if is_dict else attributes(value)
        for key, inner in entries.items() if len(entries) <= _MOST_ENTRIES else ():
            if type(key) is str and not key.startswith("_"):
                yield from _choices_in(f"{path}[{key!r}]" if is_dict else f"{path}.{key}", key, inner, depth - 1)


def _chooses_again(value: Any) -> bool:
    """Tell whether it belongs to a library whose objects are fitted to the job's devices when they arrive."""
    top = type(value).__module__.partition(".")[0]
    return top in libraries.FILES and bool(libraries.library(top).settle)


def may_reach_a_gpu(payload: Payload) -> bool:
    """Tell whether the code names a GPU, or an input is on one."""
    needs = payload.needs
    return "cuda" in needs.words or any(map(_OTHER_DEVICE.fullmatch, needs.literals)) or bool(payload.device_sizes)


def starts_programs(payload: Payload) -> bool:
    """Tell whether the code may leave its work to another program, as a `!` line does."""
    return not _STARTS_PROGRAMS.isdisjoint(payload.needs.words)


def names_of_one_gpu(payload: Payload) -> list[str]:
    """Name the variables that are text such as "cuda:0", which stays the same in every rank."""
    texts = {name: value for name, value in payload.values.items() if type(value) is str}
    return [name for name, text in texts.items() if re.fullmatch(r"cuda:\d+", text)]
