"""`--gpus` on the local backend. NVML is a stand-in here, as a GPU cannot be had."""

import pytest

NVML = """
import os, types
class NVMLError(Exception): pass
def nvmlInit():
    if os.path.exists("no-driver"): raise NVMLError("Driver Not Loaded")
def nvmlShutdown(): pass
def nvmlDeviceGetCount(): return 4
def nvmlDeviceGetHandleByIndex(index): return index
def nvmlDeviceGetUUID(index): return f"GPU-{index}abc"
def nvmlDeviceGetName(index): return "Stand-in"
def nvmlDeviceGetComputeRunningProcesses(index):
    return [types.SimpleNamespace(pid=pid) for pid in {0: [os.getpid()], 1: [1]}.get(index, [])]
"""
SHOW = "\nimport os; print(os.environ.get('CUDA_VISIBLE_DEVICES'))"


@pytest.fixture
def machine(new_kernel, folder):
    """Four GPUs: the kernel uses 0, and another process uses 1."""
    (folder / "pynvml.py").write_text(NVML)
    kernel = new_kernel()
    kernel.run("import os; os.environ.pop('CUDA_VISIBLE_DEVICES', None)")
    return kernel


def test_free_gpus_are_picked_and_held(machine):
    assert sorted(machine.run("%%train --nodes 2 --gpus 1" + SHOW).stdout.splitlines()) == ["[rank 0] 2", "[rank 1] 3"]
    assert machine.run("%%train --gpus 3 --nproc gpu" + SHOW).stdout.count("] 0,2,3\n") == 3
    assert machine.run("%%train --gpus 0" + SHOW).stdout == "\n"
    machine.run("%%train --gpus 2 --background --name holder\nimport time; time.sleep(600)")
    message = machine.refusal("%%train --gpus 2" + SHOW)
    assert "1 of 4 here are free; GPU 1 is used by process 1; GPU 2 is used by job holder" in message
    machine.run("%train delete holder\nos.environ['CUDA_VISIBLE_DEVICES'] = '1,GPU-3a'")
    assert machine.run("%%train --gpus 1" + SHOW).stdout == "3\n"


def test_without_a_driver_the_job_is_refused_unless_told_otherwise(machine, folder):
    (folder / "no-driver").touch()
    assert "no NVIDIA driver answers" in machine.refusal("%%train --gpus 1" + SHOW)
    assert machine.command("list") == []
    assert machine.run("%%train --gpus 1 --no-gpu-check" + SHOW).stdout == "None\n"
