"""The promise on devices other than the CPU: whole notebooks, with and without their `%%train` lines."""

import json
import re
from importlib.util import find_spec

import pytest

from tests.support import devices
from tests.support.tiers import marks_of, read_cases

SECOND, REAL = read_cases("second_device.toml"), read_cases("real_gpu.toml")
GPU = read_cases("gpu.toml", "more_gpu.toml")
REFUSED = {"timing_events_and_streams": 'Cannot send "start": start is a torch.cuda.streams.Event.'}


def play(kernel, case, *, is_plain):
    return [kernel.attempt(re.sub(r"\A%%train.*\n", "", code) if is_plain else code) for code in case["cells"]]


def shown(cells, case):
    """An error's message may have the GPU's free memory in it."""
    seen = [[cell.stdout, cell.displays, cell.error and cell.error[0]] for cell in cells]
    quiet = [case.get("quiet") and code.startswith("%%train") for code in case["cells"]]
    return json.dumps([each[2:] if is_quiet else each for each, is_quiet in zip(seen, quiet, strict=True)], indent=1)


@pytest.fixture
def compare(new_kernel, folder, tmp_path):
    def check(name, case, **env):
        for package in case.get("needs", "").split():
            if not find_spec(package):
                pytest.skip(f"{package} is not installed")
        (plain_folder := tmp_path / "plain").mkdir()
        for where in (plain_folder, folder):
            for path, text in case.get("files", {}).items():
                (where / path).parent.mkdir(exist_ok=True)
                (where / path).write_text(text)
        kernel = new_kernel(plain_folder, **env | case.get("plain_env", {}))
        plain = play(kernel, case, is_plain=True)
        kernel.close()
        errors = [cell.traceback for cell in plain if cell.error]
        assert len(errors) == name.endswith("_error"), errors
        cells = play(new_kernel(**env | case.get("kernel_env", {})), case, is_plain=False)
        if name in REFUSED:
            assert REFUSED[name] in cells[1].error[1]
            return
        assert shown(cells, case) == shown(plain, case), "".join(cell.traceback + cell.said() for cell in cells)
        assert not [cell.warnings for cell in cells if cell.warnings]
        assert [cell.stderr for cell in cells if "could not be carried" in cell.stderr] == []

    return check


@pytest.mark.parametrize("name", [pytest.param(name, marks=marks_of(case)) for name, case in SECOND.items()])
def test_case_on_a_second_device(name, compare):
    compare(name, SECOND[name])


@pytest.mark.gpu
@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", GPU | REAL)
def test_case_on_a_real_gpu(name, compare):
    compare(name, (GPU | REAL)[name], **devices.environment("real"))


SIMULATED = {name: case | {"needs": case.get("needs", "").replace("cupy", "")} for name, case in GPU.items()}


@pytest.mark.parametrize("name", [pytest.param(name, marks=marks_of(case)) for name, case in SIMULATED.items()])
def test_case_on_a_simulated_gpu(name, compare):
    """Triton interprets its kernels here, and CuPy is a stand-in."""
    compare(name, SIMULATED[name], PYTHONPATH=str(devices.simulated()), CUDA_VISIBLE_DEVICES="0", TRITON_INTERPRET="1")
