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
# From pip-freeze.txt in https://github.com/googlecolab/backend-info, of August 2026: all that we need and it has.
COLAB = """
aiohttp==3.14.3 anyio==4.14.2 anywidget==0.9.21 babel==2.18.0 certifi==2026.7.22 cloudpickle==3.1.2 debugpy==1.8.15
filelock==3.32.3 google-auth==2.49.0 httpx==0.28.1 humanize==4.16.0 ipykernel==6.17.1 ipython==7.34.0
ipywidgets==7.7.1 Jinja2==3.1.6 jsonschema==4.26.0 jupyter_client==7.4.9 jupyter_core==5.9.1 jupyter_server==2.20.0
jupyterlab_widgets==3.0.16 matplotlib==3.10.0 nbclient==0.10.4 nbformat==5.11.1 notebook==6.5.7 oauthlib==3.3.1
packaging==26.3 platformdirs==4.11.3 psutil==5.9.5 pydantic==2.13.4 python-dateutil==2.9.0.post0 PyYAML==6.0.3
pyzmq==26.2.1 requests-oauthlib==2.0.0 requests==2.32.4 setuptools==75.2.0 six==1.17.0 tabulate==0.9.0
tensorboard==2.20.0 tornado==6.5.7 tqdm==4.67.3 traitlets==5.7.1 typing_extensions==4.16.0 urllib3==2.5.0
websocket-client==1.9.0 websockets==15.0.1 widgetsnbextension==3.6.10 xxhash==4.0.1
"""
IN_COLAB = [
    "tests/watching/test_cards.py::test_card_is_live_while_its_cell_waits",
    "tests/watching/test_debug.py::test_breakpoint_and_error_each_hold_the_job",
    "tests/watching/test_live_output.py",
    "tests/watching/test_prompts.py",
    "tests/watching/test_tensorboard.py",
    "tests/parity/test_errors.py::test_traceback_has_the_jobs_frames_and_none_of_ours",
]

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


@needs_conda
def test_install_changes_none_of_colabs_versions_and_jobs_and_sessions_run(tmp_path):
    python, copy = conda_python(tmp_path, "python=3.13"), tmp_path / "project"
    env = {name: value for name, value in os.environ.items() if not re.match("PYTEST|PYTHON|TEST|REQUIRE", name)}

    def run(*words):
        done = subprocess.run([python, "-m", *words], cwd=copy, env=env, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
        return set(done.stdout.splitlines())

    subprocess.run(["git", "clone", "--quiet", ROOT, copy], check=True)
    run("pip", "install", "--no-compile", *COLAB.split(), "pytest", "pytest-timeout")
    before = run("pip", "freeze")
    run("pip", "install", "--no-compile", "--editable", copy)
    assert before < run("pip", "freeze")
    run("pytest", "-m", "not (folders or docker or podman or kubernetes or ssh or slurm or outside)", *IN_COLAB)
