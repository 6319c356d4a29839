"""Turns what a test or a case says about its tier into pytest's markers. CONTRIBUTING.md explains the tiers."""

import tomllib
from functools import reduce
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.backends import HOSTS, REMOTE

CASES = Path(__file__).parents[1] / "cases"
WITHOUT_A_BED = ("local", "folders")
EVERY_BACKEND = (*WITHOUT_A_BED, *REMOTE, *HOSTS)
IN_THE_TEST_EXTRA = {"torch", "pandas", "matplotlib", "tensorboard", "sklearn", "tqdm", "ipywidgets"}
_MARKS_OF_TIER = {"plain": [], "ci": [pytest.mark.slow], "thorough": [pytest.mark.slow, pytest.mark.thorough]}


def read_cases(*patterns):
    """Return the cases of those files in `tests/cases`, by name."""
    paths = [path for pattern in patterns for path in sorted(CASES.glob(pattern))]
    return {name: case for path in paths for name, case in tomllib.loads(path.read_text(encoding="utf-8")).items()}


def marks_for(needs, tier="ci"):
    """Return the markers of a test of that tier which needs those packages."""
    modules = {package.partition("-")[0] for package in needs.split()}
    if modules <= IN_THE_TEST_EXTRA:
        return [*_MARKS_OF_TIER[tier]]
    absent = sorted(name for name in modules if not find_spec(name))
    skip = pytest.mark.skipif(bool(absent), reason=f"{', '.join(absent)} is not installed")
    return [*_MARKS_OF_TIER[tier], pytest.mark.outside, skip]


def marks_of(case):
    """Return the markers that a case's keys `needs` and `tier` ask for."""
    return marks_for(case.get("needs", ""), case.get("tier", "ci"))


def needs(packages, tier="ci"):
    """Decorate a test with the markers of `marks_for`."""
    return lambda test: reduce(lambda marked, mark: mark(marked), marks_for(packages, tier), test)


def backends_of(mark):
    """Return the backends that a `backends` marker stands for."""
    names = mark.args or ("local", *REMOTE)
    # What holds both without an engine and on a cluster is the behaviour of all backends.
    if "kubernetes" in names and set(WITHOUT_A_BED) & set(names) and mark.kwargs.get("on_hosts", True):
        return (*names, *HOSTS)
    return names


def apply(item):
    """Add `slow` and `thorough` to a test as its backend, `plain_on` and `ci_on` ask."""
    backend = next((mark.name for mark in item.iter_markers() if mark.name in EVERY_BACKEND), "local")
    if (mark := item.get_closest_marker("backends")) and backend not in _named(item, "ci_on", _usually_in_ci(mark)):
        item.add_marker(pytest.mark.thorough)
    if item.get_closest_marker("thorough") or backend not in _named(item, "plain_on", WITHOUT_A_BED):
        item.add_marker(pytest.mark.slow)


def _usually_in_ci(mark):
    return [*WITHOUT_A_BED, *[name for name in backends_of(mark) if name not in WITHOUT_A_BED][:1]]


def _named(item, marker, default):
    """Return the backends that a test's markers of that name agree on."""
    lists = [mark.args for mark in item.iter_markers(marker)] or [default]
    assert all(name in EVERY_BACKEND for names in lists for name in names), f"{item.nodeid}: unknown backend"
    return set(EVERY_BACKEND).intersection(*lists)
