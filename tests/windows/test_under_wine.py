"""Runs the tests of a notebook on Windows with the Python that `TEST_WINDOWS_PYTHON` starts, such as one under Wine."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.support.backends import IS_REQUIRED
from tests.support.tiers import read_cases

PYTHON = os.environ.get("TEST_WINDOWS_PYTHON")
ROOT = Path(__file__).parents[2]
CASES = " and not ".join(["sample", *(name for name, case in read_cases("parity.toml").items() if "needs" in case)])
"""The Python under Wine has no torch."""


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    "words",
    [
        pytest.param("tests/windows/test_from_windows.py -m 'not thorough'", id="core"),
        pytest.param("tests/windows/test_from_windows.py -m thorough", id="rest", marks=pytest.mark.thorough),
        pytest.param(
            f"tests/parity/test_parity.py -k '{CASES}' -m 'local or ssh'", id="cases", marks=pytest.mark.thorough
        ),
    ],
)
def test_windows(words):
    if not PYTHON:
        (pytest.fail if IS_REQUIRED else pytest.skip)("TEST_WINDOWS_PYTHON is not set")
    files = ("TEST_SSH_CONFIG", "TESTBED_NOTEBOOK_KUBECONFIG")
    # Wine has this machine's files on drive Z.
    env = os.environ | {name: f"Z:{os.environ[name]}" for name in files if name in os.environ} | {"PYTHONPATH": ""}
    env = {name: value for name, value in env.items() if not name.startswith(("PYTEST", "JUPYTER", "IPYTHON"))}
    command = [*shlex.split(PYTHON), "-m", "pytest", "-p", "no:cacheprovider", *shlex.split(words)]
    done = subprocess.run(command, cwd=ROOT, env=env, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    said = (done.stdout + done.stderr).decode(errors="replace")
    assert (done.returncode, "skipped" in said) == (0, False), said
