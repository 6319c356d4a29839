"""NVIDIA's driver, as a process finds it."""

import ctypes
import os
import subprocess
import sys
import uuid

_LIBRARY = "libcuda.so.1"
_MOUNTED = {"LD_LIBRARY_PATH": "/usr/local/nvidia/lib64", "PATH": "/usr/local/nvidia/bin"}


def put_on_paths() -> None:
    """GKE mounts the driver, and leaves it to the image to look there. This holds for processes started hereafter."""
    for variable, folder in _MOUNTED.items():
        entries = [entry for entry in os.environ.get(variable, "").split(os.pathsep) if entry]
        if os.path.isdir(folder) and folder not in entries:
            os.environ[variable] = os.pathsep.join([*entries, folder])


def why_unusable() -> str:
    """Say why a rank could not load the driver, if so. A child tries, as paths are read when a process starts."""
    code = f"import ctypes; ctypes.CDLL({_LIBRARY!r})"
    done = subprocess.run([sys.executable, "-I", "-S", "-c", code], capture_output=True, text=True)
    return done.stderr.strip().rpartition("OSError: ")[2] if done.returncode else ""


def count_gpus() -> int:
    """Start CUDA in this process, and count its GPUs. Raises `OSError` if that fails."""
    driver, count = ctypes.CDLL(_LIBRARY), ctypes.c_int()
    if code := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        raise OSError(f"CUDA does not start: its driver gives error {code}")
    return count.value


def _if_loaded() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(_LIBRARY, os.RTLD_NOLOAD)
    except OSError:
        return None


def devices_in_use() -> list[int]:
    """The GPUs on which any library in this process has started work. Asking starts none."""
    if not (driver := _if_loaded()):
        return []
    count, device, flags, is_active = (ctypes.c_int() for _ in range(4))
    driver.cuDeviceGetCount(ctypes.byref(count))  # It fails, and leaves 0, until CUDA is initialised.
    found = []
    for ordinal in range(count.value):
        driver.cuDeviceGet(ctypes.byref(device), ordinal)
        driver.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(is_active))
        if is_active.value:
            found.append(device.value)
    return found


def uuid_of(device: int) -> str:
    """Read a device's UUID, without the "GPU-" or "MIG-" that NVML puts before it."""
    driver, data = ctypes.CDLL(_LIBRARY), ctypes.create_string_buffer(16)
    ask = getattr(driver, "cuDeviceGetUuid_v2", None) or driver.cuDeviceGetUuid
    ask(data, device)
    return str(uuid.UUID(bytes=data.raw))


def mismatch_with_torch() -> str:
    """Say so if this process's torch is built for a later CUDA than the driver can run."""
    built_for, driver = getattr(sys.modules.get("torch.version"), "cuda", None), _if_loaded()
    if not built_for or not driver:
        return ""
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    major = version.value // 1000
    if not 0 < major < int(built_for.partition(".")[0]):
        return ""
    return (
        f"Its torch is built for CUDA {built_for}, and the driver there runs only CUDA {major}. "
        f"Give the job a torch that is built for CUDA {major}, as with a -r file."
    )
