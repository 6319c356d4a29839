"""GPUs on the local backend. NVML and nvidia-smi are stand-ins here, as a GPU cannot be had."""

import os

import pytest

from tests.support import devices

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
def nvmlDeviceGetMemoryInfo(index): return types.SimpleNamespace(used=index << 30, total=16 << 30)
def nvmlDeviceGetUtilizationRates(index):
    if index == 3: raise NVMLError("Not Supported")
    return types.SimpleNamespace(gpu=10 * index)
def nvmlDeviceGetComputeRunningProcesses(index):
    return [types.SimpleNamespace(pid=pid) for pid in {0: [os.getpid()], 1: [1]}.get(index, [])]
"""
MIG = """
def nvmlDeviceGetCount(): return 2
def nvmlDeviceGetMigMode(index):
    if index == 0: raise NVMLError("Not Supported")
    return [1, 1]
def nvmlDeviceGetMaxMigDeviceCount(index): return 7
def nvmlDeviceGetMigDeviceHandleByIndex(index, place):
    if place not in (0, 2): raise NVMLError("Not Found")
    return 10 + place
def nvmlDeviceGetUUID(index): return f"{'MIG' if index > 9 else 'GPU'}-{index}abc"
"""
HOSTS_IDS = """
def nvmlDeviceGetCount(): return 2
def nvmlDeviceGetUUID(index): return f"GPU-0{index + 1}000000-0000-0000-0000-000000000000"
def nvmlDeviceGetComputeRunningProcesses(index): return [types.SimpleNamespace(pid=4_000_000 + index)]
"""
SHOW = "\nimport os, re; print(re.sub('GPU-(.)abc', r'\\1', str(os.environ.get('CUDA_VISIBLE_DEVICES'))))"


@pytest.fixture
def machine(new_kernel, folder):
    """Four GPUs: the kernel uses 0, and another process uses 1."""
    (folder / "pynvml.py").write_text(NVML)
    kernel = new_kernel()
    kernel.run("import os; os.environ.pop('CUDA_VISIBLE_DEVICES', None)")
    return kernel


def test_trials_take_turns_on_the_free_gpus_and_leave_them_free(machine):
    machine.run(
        "%%train --as sweep --sweep n=range(5) --gpus 1 --max-parallel 5" + SHOW + "; import time; time.sleep(0.3)"
    )
    assert set(machine.value("[job.logs()[0] for job in sweep.jobs]")) == {"0", "2", "3"}
    assert machine.run("%%train --gpus 3" + SHOW).stdout == "0,2,3\n"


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
    assert (facts := machine.command("top node"))["nodes"][0]["gpus_total"] == facts["gpus_total"] == 0
    assert "No GPU: no NVIDIA driver answers (Driver Not Loaded)." in machine.run("%train top").said()


def test_top_shows_each_gpu_with_its_memory_load_and_user(machine):
    machine.run("%%train --gpus 1 --background --name holder\nimport time; time.sleep(600)")
    (node,) = machine.command("top node")["nodes"]
    assert [node[f"gpus_{key}"] for key in ("total", "allocated", "free")] == [4, 3, 1]
    cell = machine.run("%train top node")
    rows = [" ".join(line.split()) for line in cell.said().splitlines()]
    assert "2 Stand-in 2.0 GiB of 16.0 GiB 20% job holder" in rows
    assert "3 Stand-in 3.0 GiB of 16.0 GiB unknown -" in rows
    assert "This machine: 3/4 GPUs allocated (75.0%), 1 free" in rows
    (job,) = machine.command("top job")["jobs"]
    assert (job["name"], job["gpus_requested"], job["gpus_allocated"]) == ("holder", 1, 1)
    machine.run("%train delete holder")
    assert (machine.facts(cell)["gpus_free"], machine.press(cell, "count")["value"]["gpus_free"]) == (1, 2)
    assert machine.run("%train top job").said().startswith("No job is running.")


@pytest.mark.slow
def test_card_has_the_use_of_the_jobs_own_gpus(machine, folder):
    rows = "0, GPU-0abc, 5, 10, 100\n2, GPU-2abc, 87, 2048, 16384\n3, GPU-3abc, [N/A], 1, 16384"
    (folder / "nvidia-smi").write_text(f"#!/bin/sh\necho '{rows}'")
    (folder / "nvidia-smi").chmod(0o755)
    path = f"PATH={folder}{os.pathsep}{os.environ['PATH']}"
    cell = machine.run(f"%%train --gpus 2 --background --env '{path}'\nimport time; time.sleep(600)")
    usage = machine.eventually(lambda: machine.facts(cell)["job"]["instances"][0]["usage"])
    assert [(gpu["load"], gpu["memory"]) for gpu in usage["gpus"]] == [(87, 2 << 30), (None, 1 << 20)]


@pytest.mark.slow
def test_session_holds_its_gpus_from_cell_to_cell(machine):
    assert machine.run("%%train --session s --gpus 2" + SHOW).stdout == "2,3\n"
    assert machine.run("%%train --session s" + SHOW).stdout == "2,3\n"
    assert "GPU 2 is used by session s" in machine.refusal("%%train --gpus 2" + SHOW)
    assert [(each["name"], each["gpus"]) for each in machine.command("top job")["sessions"]] == [("s", 2)]
    machine.run("%train end s")
    assert machine.run("%%train --gpus 1" + SHOW).stdout == "2\n"


@pytest.mark.slow
def test_gpus_and_mig_slices_are_handed_out_by_uuid(machine, folder):
    (folder / "pynvml.py").write_text(NVML + MIG)
    show = "\nimport os; print(os.environ['CUDA_VISIBLE_DEVICES'])"
    assert "only one MIG slice. Ask for --nodes 2 --gpus 1" in machine.refusal(f"%%train --gpus 2{show}")
    lines = machine.run(f"%%train --nodes 3 --gpus 1{show}").stdout.splitlines()
    assert sorted(lines) == ["[rank 0] GPU-0abc", "[rank 1] MIG-10abc", "[rank 2] MIG-12abc"]
    machine.run("os.environ['CUDA_VISIBLE_DEVICES'] = 'MIG-12abc'")
    assert machine.run(f"%%train --gpus 1{show}").stdout == "MIG-12abc\n"
    assert machine.command("top node")["gpus_total"] == 1


@pytest.mark.slow
def test_kernels_own_gpu_is_known_where_the_driver_gives_the_hosts_process_ids(machine, folder):
    (folder / "pynvml.py").write_text(NVML + HOSTS_IDS)
    assert "0 of 2 here are free" in machine.refusal("%%train --gpus 1" + SHOW)
    machine.run(f"import ctypes; ctypes.CDLL({str(devices.stub_driver(folder, is_active=True))!r})")
    assert machine.run("%%train --gpus 1" + SHOW).stdout.startswith("GPU-02")


@pytest.mark.slow
def test_torch_that_is_too_new_for_the_driver_is_named(machine, folder):
    cell = machine.run(
        f"%%train --gpus 1\nimport ctypes, sys, types; ctypes.CDLL({str(devices.stub_driver(folder))!r})\n"
        "sys.modules['torch.version'] = types.SimpleNamespace(cuda='13.0')"
    )
    assert "built for CUDA 13.0, and the driver there runs only CUDA 12" in cell.said()
