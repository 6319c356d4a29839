"""Which build of torch or JAX a machine gets. The `slow` tests hold that against the metadata on PyPI."""

import re
from importlib.metadata import version

import pytest

from jupyter_trainer.capture.environment import indexes, preview
from jupyter_trainer.runtime.folder.plan import Plan
from jupyter_trainer.runtime.worker.packages import builds
from jupyter_trainer.runtime.worker.packages.machines import Machine
from tests.support.packages import wheel


def machine(driver=None, *capabilities, **others):
    return Machine("3.11.2", has_gpu=driver is not None, driver=driver or 0, capabilities=list(capabilities), **others)


def plan_of(*lines):
    return Plan("job", requirements="".join(f"{line}\n" for line in lines), remote={})


@pytest.mark.parametrize(
    ("notebooks", "there", "flavours"),
    [
        ("2.13.0", machine(), ["cpu", ""]),
        ("2.13.0+cu130", machine(), ["cpu", "cu130", ""]),
        ("2.13.0+rocm7.1", machine(), ["rocm7.1", "cpu", ""]),
        ("2.13.0+cpu", machine(580, 9.0), ["", "cu132", "cu130", "cu129", "cu128", "cu126", "cu124", "cu121", "cu118"]),
        ("2.13.0+cu126", machine(550, 8.0), ["cu126", "cu129", "cu128", "cu124", "cu121", "cu118"]),
        ("2.13.0", machine(580, 12.0), ["", "cu132", "cu130", "cu129", "cu128"]),
        ("2.13.0", machine(580, 7.0), ["cu126", "cu128", "cu124", "cu121", "cu118", "cu129"]),
        ("2.13.0", machine(470, 8.0), ["cu118"]),
        ("2.13.0", machine(418), []),
        ("2.9.1", machine(535, 10.0), ["", "cu129", "cu128"]),
        ("2.9.1", machine(580, 10.0, architecture="aarch64"), ["cu132", "cu130", "cu129", "cu128"]),
        ("2.13.0", machine(0), ["cu126", "cu128", "cu124", "cu121", "cu118", "cu129", "", "cu132", "cu130"]),
    ],
)
def test_flavours_suit_the_driver_and_the_gpu(notebooks, there, flavours):
    choices = builds.choices({"torch": notebooks.partition("+")[0]}, there, notebooks, None)
    assert [each.flavour for each in choices] == flavours


def test_torchs_companions_and_jax_follow_its_build():
    releases = builds.releases_in(plan_of("torch==2.13.0", "torchvision==0.28.0 # why", "jax", "torchmetrics"))
    plain, _, older = builds.choices(releases, machine(580, 9.0), "", None)[:5:2]
    assert plain.lines == ["torch==2.13.0,!=2.13.0+cpu", "torchvision==0.28.0,!=0.28.0+cpu", "jax[cuda13]"]
    assert older.lines == ["torch==2.13.0+cu128", "torchvision==0.28.0+cu128", "jax[cuda12]"]


@pytest.mark.parametrize(
    "line", ["torch==2.13.0+cu126", "--extra-index-url https://example.org/whl/cu126", "nvidia-cublas==13.1 ; os_name"]
)
def test_build_that_the_user_has_chosen_is_left_alone(line):
    assert builds.releases_in(plan_of("torch==2.13.0", "nvidia-ml-py"))
    assert not builds.releases_in(plan_of("torch==2.13.0", line))


@pytest.fixture
def _only_pypi(monkeypatch, tmp_path):
    monkeypatch.setenv("PIP_CONFIG_FILE", "/dev/null")
    monkeypatch.setenv("PIP_FIND_LINKS", "")
    monkeypatch.setenv(builds.INDEX_VARIABLE, (tmp_path / "nowhere").as_uri())


def cuda_in(packages):
    """The CUDA of the runtime library among those, if any."""
    runtimes = [each for each in packages if re.fullmatch(r"nvidia-cuda-runtime(-cu\d+)?", each.name)]
    return [float(".".join(each.version.split(".")[:2])) for each in runtimes]


@pytest.mark.slow
@pytest.mark.usefixtures("_only_pypi")
def test_table_of_pypis_builds_agrees_with_their_metadata(tmp_path):
    releases = ["2.0.1", "2.1.2", "2.4.1", "2.5.1", "2.6.0", "2.7.1", "2.8.0", "2.10.0", "2.11.0"]
    for release in [*releases, version("torch").partition("+")[0]]:
        found = preview.of(plan_of(f"torch=={release}", "nvidia-cublas; os_name == 'chosen by the user'"), machine(0))
        assert cuda_in(found) == [builds.cuda_of("", release)], release


@pytest.mark.slow
@pytest.mark.usefixtures("_only_pypi")
def test_real_packages_suit_the_machine(tmp_path, monkeypatch):
    def chosen(there, *lines):
        found = preview.of(plan_of(*lines), there)
        return {each.name: each for each in found}, cuda_in(found)

    found, cuda = chosen(machine(580, 9.0), "torch==2.13.0", "jax==0.10.2")
    assert (cuda, "jax-cuda13-plugin" in found, found["torch"].size > 10**8) == ([13.0], True, True)
    found, cuda = chosen(machine(535, 8.0), "jax==0.10.2")
    assert (int(*cuda), "jax-cuda12-plugin" in found) == (12, True)
    assert chosen(machine(535, 8.0), "torch==2.9.1")[1] == [12.8]
    with pytest.raises(indexes.UvError, match=r"torch==2\.13\.0\+cu"):
        chosen(machine(535, 8.0), "torch==2.13.0")
    wheel(tmp_path / "own/cpu/torch", "torch", "2.13.0+cpu", None, requires=["filelock"])
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "own/cpu/torch"))
    found, _ = chosen(machine(), "torch==2.13.0", "jax==0.10.2")
    assert not [name for name in found if builds.FOR_CUDA.fullmatch(name)]
    assert chosen(machine(580, 9.0), "torch==2.13.0")[0]["torch"].version == "2.13.0"
