"""Devices other than the CPU, for machines that have none. Each is a folder for a process's `PYTHONPATH`.

`lazy` is PyTorch's own. `simulated` gives it two `cuda` devices that have addresses, generators and limits.
"""

import hashlib
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from importlib import metadata
from pathlib import Path

import pytest
from filelock import FileLock

from tests.support.backends import IS_REQUIRED

HERE = Path(__file__).parent
LAZY = HERE / "lazy"
REAL = pytest.param("real", marks=pytest.mark.gpu)


@cache
def simulated():
    """Compiles it, once for each version of its source and of torch."""
    if sys.platform != "linux" or not shutil.which("g++") or not metadata.version("torch").endswith("+cpu"):
        (pytest.fail if IS_REQUIRED else pytest.skip)("the simulated GPUs need Linux, g++ and the CPU build of torch")
    torch, source = Path(metadata.distribution("torch").locate_file("torch")), HERE / "simulated"
    texts = b"".join(path.read_bytes() for path in sorted(source.glob("*.*")))
    key = hashlib.sha256(texts + metadata.version("torch").encode()).hexdigest()[:12]
    folder = HERE.parents[2] / ".pytest_cache" / f"simulated-{key}"
    folder.parent.mkdir(exist_ok=True)
    with FileLock(folder.parent / "simulated.lock"):
        if not folder.exists():
            partial = shutil.copytree(source, Path(tempfile.mkdtemp(dir=folder.parent), "simulated"))
            flags = ["-std=c++20", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{torch}/include"]
            libraries = [f"-L{torch}/lib", "-ltorch_cpu", "-lc10"]
            subprocess.run(["g++", *flags, "cuda.cpp", "-o", "cuda.so", *libraries], cwd=partial, check=True)
            partial.rename(folder)
            partial.parent.rmdir()
    return folder


_STUB = """
extern "C" {
int cuInit(unsigned) { return 0; }
int cuDriverGetVersion(int* version) { return *version = 12060, 0; }
int cuDeviceGetCount(int* count) { return *count = 1, 0; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, 0; }
int cuDevicePrimaryCtxGetState(int, unsigned*, int* is_active) { return *is_active = IS_ACTIVE, 0; }
int cuDeviceGetUuid(char* uuid, int) { return uuid[0] = 2, 0; }
}
"""


def stub_driver(folder, *, is_active=False):
    """Compiles a `libcuda.so.1` that only answers questions: CUDA 12.6, and one GPU whose UUID begins with 02."""
    if not shutil.which("g++"):
        (pytest.fail if IS_REQUIRED else pytest.skip)("the driver's stand-in needs g++")
    folder.mkdir(parents=True, exist_ok=True)
    flags = ["-shared", "-fPIC", "-nostdlib", "-Wl,-soname,libcuda.so.1", f"-DIS_ACTIVE={int(is_active)}"]
    subprocess.run(["g++", *flags, "-xc++", "-", "-o", folder / "libcuda.so.1"], input=_STUB.encode(), check=True)
    return folder / "libcuda.so.1"


def environment(device):
    """The variables of a kernel that has that device: "lazy", the simulated "cuda", or a "real" GPU."""
    if device != "real":
        return {"PYTHONPATH": str(LAZY if device == "lazy" else simulated())}
    if not has_real_gpu():
        pytest.skip("torch finds no NVIDIA GPU")
    return {"CUDA_VISIBLE_DEVICES": "0"}


def torch_name(device):
    return "cuda" if device == "real" else device


@cache
def has_real_gpu():
    code = "import torch, sys; sys.exit(not torch.cuda.is_available())"
    return subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def events(log, kind):
    """From a `SIMULATED_GPU_LOG`: who ("kernel", or a rank) has "opened" which GPU, or how many bytes have "left"."""
    lines = (line.split() for line in log.read_text().splitlines()) if log.exists() else ()
    return [(who, int(number)) for who, event, number in lines if event == kind]
