"""The promise: a `%%train` cell prints, displays and raises what the plain cell does."""

import json
import re

import pytest
from filelock import FileLock

from tests.support import devices
from tests.support.tiers import EVERY_BACKEND, marks_for, read_cases

PARITY, MORE = read_cases("parity.toml"), read_cases("more.toml")


def play(kernel, where, case, first_line):
    for name, text in case.get("files", {}).items():
        (where / name).parent.mkdir(exist_ok=True)
        (where / name).write_text(text)
    kernel.run(case["before"])
    return kernel.attempt(first_line + case["cell"]), kernel.attempt(case["after"])


def is_heavy(case):
    return bool(re.search("torch|sklearn", str(case)))


def shown(cells):
    return json.dumps([[cell.stdout, cell.stderr, cell.displays, cell.error] for cell in cells], indent=1)


@pytest.fixture
def compare(new_kernel, folder, tmp_path, tmp_path_factory, worker_id, request):
    """The plain cell runs once for all backends. A job gets a new kernel if it is to be `alone`."""
    shared = tmp_path_factory.getbasetemp()
    shared = shared if worker_id == "master" else shared.parent

    def check(name, case, alone, options="", **env):
        expected = shared / f"{name}.json"
        with FileLock(f"{expected}.lock"):
            if not expected.exists():
                (where := tmp_path / "plain").mkdir()
                plain, after = play(new_kernel(where, **env), where, case, "")
                assert not plain.error or "raise " in case["cell"], plain.traceback
                assert not after.error, after.traceback
                expected.write_text(shown([plain, after]))
        job, after = play(
            new_kernel(**env) if alone else request.getfixturevalue("kernel"), folder, case, f"%%train {options}\n"
        )
        assert shown([job, after]) == expected.read_text(), job.traceback + job.said()
        assert "Job train-" in job.said("status")
        if not (options and "warns" in case):  # A session keeps what a job must leave behind.
            assert case["warns"] in job.warnings if "warns" in case else not job.warnings

    return check


def sample_marks_of(case):
    """The cases of the plain run are the sample that CI runs on every backend."""
    if case.get("tier") == "plain":
        return [pytest.mark.ci_on(*EVERY_BACKEND)]
    return [*marks_for("", case.get("tier", "ci")), pytest.mark.ci_on("local")]


@pytest.mark.backends
@pytest.mark.parametrize("name", [pytest.param(name, marks=sample_marks_of(case)) for name, case in PARITY.items()])
def test_sample_of_the_promise(name, compare, backend, request):
    # Most run as a user's first cell would, in the default image.
    if "needs" in PARITY[name]:
        request.getfixturevalue("libraries")
    compare(name, PARITY[name], alone=backend == "local")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=marks_for("", case.get("tier", "ci"))) for name, case in MORE.items()]
)
def test_harder_case(name, compare):
    compare(name, MORE[name], alone="alone" in MORE[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", [*PARITY, *(pytest.param(name, marks=pytest.mark.thorough) for name in MORE)])
def test_case_in_a_session(name, compare):
    case = (PARITY | MORE)[name]
    compare(name, case, alone="alone" in case, options="--session s --keep-above 200")


ON_A_DEVICE = {name: case for name, case in (PARITY | MORE).items() if "import torch" in case["before"]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "device"),
    # Also in a plain cell, the lazy device draws some layers' initial weights anew each time that it uses them.
    [
        pytest.param(name, "cuda", marks=marks_for("", case.get("tier_on_a_device", "ci")))
        for name, case in ON_A_DEVICE.items()
    ]
    + [pytest.param(name, "real", marks=pytest.mark.gpu) for name in ON_A_DEVICE]
    + [
        pytest.param(name, "lazy", marks=pytest.mark.thorough)
        for name in ON_A_DEVICE
        if not re.search("tied|hooks", name)
    ],
)
def test_case_with_its_tensors_on_a_device(name, device, compare):
    # A loader's workers cannot hand over a device's tensors.
    case = {key: re.sub(r"num_workers=\d[^)]*", "num_workers=0", text) for key, text in ON_A_DEVICE[name].items()}
    before = f"import torch; torch.set_default_device({devices.torch_name(device)!r})\n{case['before']}"
    compare(f"{name}-{device}", case | {"before": before}, alone=True, **devices.environment(device))


@pytest.mark.backends("docker")
@pytest.mark.usefixtures("libraries")
@pytest.mark.parametrize("name", [name for name, case in MORE.items() if not is_heavy(case)])
@pytest.mark.thorough
def test_harder_case_in_an_image(name, compare):
    """Values move alike on all remote backends, and the samples have those of the libraries that are slow to load."""
    compare(name, MORE[name], alone="alone" in MORE[name])
