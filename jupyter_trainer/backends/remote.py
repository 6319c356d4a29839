"""What backends with folders of their own have in common: the files that come with an instance, mounts, failures."""

import io
import json
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ..errors import OptionError, last_line
from ..jobs.folder import JobFolder
from ..options.spec import Group, JobSpec
from ..runtime.folder import disk
from ..runtime.folder.layout import Layout
from ..runtime.protocol import transfer
from ..runtime.status import EXIT_CODES, Status
from ..runtime.variables.bytecode import RELEASE
from ..runtime.worker.files.workdir import BOOT_ENV, BOOT_JOB, BOOT_SECRET
from . import bundle
from .instance_layout import InstanceLayout

IN_CONTAINER = InstanceLayout()
BOOT, SCRATCH, STORAGE, PORT = IN_CONTAINER.boot, IN_CONTAINER.run, IN_CONTAINER.storage, IN_CONTAINER.port
DEFAULT_IMAGE = f"python:{RELEASE}-slim"
ID_LABEL, HOME_LABEL = "jupyter-trainer/id", "jupyter-trainer/home"
HONOURS = frozenset(
    {"gpus", "no_gpu_check", "cpu", "memory", "shm", "image", "image_pull_policy", "keep_instances"}
    | {"data", "include", "exclude", "no_send", "working_dir", "label", "worker_image", "ps_image"}
    | {"sync_mode", "sync_source", "sync_ref", "retries", "keep_warm"}
)

SMALL_CORES, SMALL_BYTES = 0.25, 512 << 20
"""The most that an instance without ranks asks for, such as a sweep's dealer."""
NO_PYTHON = re.compile(r"python3.*(not found|no such file)", re.IGNORECASE)
"""How engines say that an image has no `python3`."""
CARRIED_BYTES = 400_000
"""With the runtime, a payload of this size fits the 1 MiB of a Secret."""
_SYSTEM = {"bin", "boot", "dev", "etc", "lib", "lib64", "opt", "proc", "run", "sbin", "sys", "usr", "jupyter-trainer"}
_SHARED = {"/tmp", "/var", "/var/tmp", "/home", "/root", "/mnt", "/media", "/srv", "/Users", "/Volumes"}
"""An image has these folders for its own use, so none can be a project's folder."""


@dataclass(frozen=True)
class Mount:
    source: str
    path: str
    read_only: bool


def mounts(spec: JobSpec) -> list[Mount]:
    found = []
    for text in spec.data:
        source, _, path = text.removesuffix(":ro").removesuffix(":rw").rpartition(":")
        found.append(Mount(source, str(PurePosixPath(path)), text.endswith(":ro")))
    return found


def working_dir(spec: JobSpec, notebook_folder: Path | None = None) -> str:
    """Choose a job's working folder: the notebook's own path if that hides nothing, so that absolute paths hold."""
    if spec.working_dir:
        return spec.working_dir
    here = PurePosixPath(str(notebook_folder or Path.cwd()))
    is_free = here.is_absolute() and len(here.parts) > 2 and here.parts[1] not in _SYSTEM and ":" not in str(here)
    if is_free and spec.root not in _SHARED and not any(here.is_relative_to(each.path) for each in mounts(spec)):
        return str(here)
    return f"{SCRATCH}/work"


def levels_for_project(folder: str) -> int:
    """Count the folders above a `--working-dir` that may stand for the project's."""
    above = [each for each in PurePosixPath(folder).parents[:-1] if str(each) not in _SHARED]
    return len([each for each in above if len(each.parts) > 2 or each.name not in _SYSTEM])


def is_systems(path: str) -> bool:
    """Tell whether an absolute path belongs to the operating system, so that an image has its own or needs none."""
    parts = PurePosixPath(path).parts
    return len(parts) < 2 or parts[1] in _SYSTEM - {"opt"} or path.rstrip("/") in _SHARED


def review_working_dir(spec: JobSpec) -> None:
    if spec.working_dir and not spec.working_dir.startswith("/"):
        raise OptionError(f"--working-dir {spec.working_dir} must be an absolute path in the image.")


def job_archive(folder: JobFolder, *, may_carry: bool = True) -> tuple[bytes, bool]:
    """Zip the plan, and tell whether the payload is in it. A small one is, so that the start needs no notebook."""
    may_carry = may_carry and not folder.storing.exists()
    sizes = transfer.listing(folder.path)
    # An instance in place of a lost one must wait to be given its checkpoints.
    is_carried = (
        may_carry and sum(sizes.values()) <= CARRIED_BYTES and bool(folder.spec.storage or not folder.spec.retries)
    )
    job = io.BytesIO()
    with zipfile.ZipFile(job, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in sizes if is_carried else [folder.plan.name]:
            archive.write(folder.path / name, name)
        if is_carried:
            archive.writestr(folder.delivered.name, "")
    return job.getvalue(), is_carried


def boot_files(folder: JobFolder, secrets: dict[str, str], *, may_carry: bool = True) -> dict[str, bytes]:
    """The files that a worker needs in its layout's `boot` folder, by name."""
    job, is_carried = job_archive(folder, may_carry=may_carry)
    if is_carried:
        folder.delivered.touch()
    return {
        "runtime.zip": bundle.zipped(),
        BOOT_JOB: job,
        BOOT_SECRET: folder.secret.read_bytes(),
        BOOT_ENV: json.dumps(secrets).encode(),
    }


def drop_handle(folder: JobFolder, handle: Path) -> None:
    """Forget where a job's instances were, unless a request that makes one may still be on its way."""
    if not (folder.launching.exists() or folder.restarting.exists()):
        disk.remove_file(handle)


def environment(spec: JobSpec, group: Group) -> dict[str, str]:
    # NVIDIA's runtime shows a container all of the node's GPUs unless it is told otherwise.
    return ({} if group.gpus else {"NVIDIA_VISIBLE_DEVICES": "void"}) | dict(spec.env)


def size_text(size: int | None) -> str:
    """Spell a size as options and Kubernetes do."""
    units = [("Gi", 1 << 30), ("G", 10**9), ("Mi", 1 << 20), ("M", 10**6), ("", 1)]
    return next(f"{size // scale}{unit}" for unit, scale in units if not size % scale) if size else ""


def no_python(image: str) -> str:
    return f"The image {image} has no python3 on its PATH. Choose an --image with Python 3.10 or later."


def outcome(exit_code: int | None) -> Status | None:
    return next((status for status, code in EXIT_CODES.items() if code == exit_code), None)


def outcome_in(workers_folder: Path) -> Status | None:
    """How the job has ended, if a lead that had this folder has left by itself."""
    note = Layout(workers_folder).exit_code
    return outcome(int(note.read_text())) if note.exists() else None


def ended_early(what: str, code: int, log: str) -> str:
    last_words = last_line(log)[-500:]
    if code == 137:
        return f"{what} was killed (SIGKILL), probably for want of memory. Raise --memory, or run the job again."
    return f"{what} ended with code {code} before the job did{f': {last_words}' if last_words else '.'}"


def last_words(log: str) -> str:
    """The end of what a worker that could not start has printed, on one line."""
    return "; ".join(line.strip().rstrip(".") for line in log.strip().splitlines()[-2:])[-500:] or "it said nothing"


def is_host_path(source: str) -> bool:
    return source.startswith((".", "~")) or Path(source).is_absolute() or "/" in source
