"""The tests again, at the ends of the versions that the project claims."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from xml.etree import ElementTree

import pytest

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
TEST_NEEDS = PROJECT["optional-dependencies"]["test"]
(TORCH,) = (need for need in TEST_NEEDS if need.startswith("torch"))
PLAIN = "not (slow or browser or outside)"
NEED_TORCH_WITHOUT_SAYING = {
    "test_case_on_a_second_device[views_and_a_trained_model_on_the_device]",
    "test_case_on_a_simulated_gpu[notebook_without_a_gpu_trains_in_two_cells]",
    "test_rank_that_raises_is_the_one_shown[local---nodes 2]",
    "test_old_jobs_lose_their_data_and_keep_the_rest",
    "test_format_1_opens_whole",
}

pytestmark = [pytest.mark.thorough, pytest.mark.slow, pytest.mark.timeout(3600)]
needs_conda = pytest.mark.skipif(not shutil.which("micromamba"), reason="needs micromamba")


def conda_python(tmp_path, *packages):
    create = ["micromamba", "create", "--quiet", "--yes", "--channel", "conda-forge", "--prefix", tmp_path / "env"]
    subprocess.run([*create, "pip", *packages], check=True)
    subprocess.run([tmp_path / "env/bin/python", "--version"], check=True)
    return tmp_path / "env/bin/python"


def failures_in(python, tmp_path, packages, markers, processes):
    """The reports of the tests that fail. They run in a copy of the project, as installing builds into it."""
    copy, report = tmp_path / "project", tmp_path / "report.xml"
    subprocess.run(["git", "clone", "--quiet", ROOT, copy], check=True)
    needs = [need for need in TEST_NEEDS if need != TORCH and not need.startswith(PROJECT["name"])]
    install = [python, "-m", "pip", "install", "--quiet", "--editable", f"{copy}[quickstart]", *needs, *packages]
    subprocess.run(install, check=True)
    # The test beds' images and hosts are made for this Python.
    env = {name: value for name, value in os.environ.items() if not re.match("PYTEST|PYTHON|TEST|REQUIRE", name)}
    markers += " and not (docker or podman or kubernetes or ssh or slurm or thorough)"
    options = ["--continue-on-collection-errors", "--junit-xml", report, "--numprocesses", str(processes)]
    subprocess.run(
        [python, "-m", "pytest", "-q", "--tb=short", "-m", markers, *options], cwd=copy, env=env, check=False
    )
    cases = ElementTree.parse(report).findall(".//testcase")
    assert any(len(case) == 0 for case in cases), "no test has passed"
    return {case.get("name"): part.text for case in cases for part in case if part.tag in ("failure", "error")}


@needs_conda
def test_plain_tests_pass_on_the_newest_python_that_has_pytorch(tmp_path):
    python = conda_python(tmp_path, "python=3.14", "pytorch-cpu")
    assert not failures_in(python, tmp_path, [], PLAIN, processes=3)


@needs_conda
def test_plain_tests_that_need_no_pytorch_pass_on_the_newest_python(tmp_path):
    """PyTorch's CPU build comes months after a Python."""
    failures = failures_in(conda_python(tmp_path, "python"), tmp_path, [], PLAIN, processes=3)
    others = {name for name, report in failures.items() if not re.search(r"No module named \W+torch", report)}
    assert not others - NEED_TORCH_WITHOUT_SAYING


def test_browser_tests_pass_on_the_oldest_jupyterlab(tmp_path):
    (oldest,) = (need.replace(">=", "==") for need in PROJECT["dependencies"] if need.startswith("jupyterlab>="))
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    assert not failures_in(tmp_path / "env/bin/python", tmp_path, [oldest, TORCH], "browser", processes=0)
