import argparse
import atexit
import base64
import io
import json
import os
import pickle
import signal
import stat
import subprocess
import sys
import time
import types
import zipfile
from pathlib import Path
from typing import Any


def read_flags(defaults: dict[str, Any], nproc: int) -> argparse.Namespace:
    """A flag for each parameter, of its default's type. Lists, dicts, true and false are given as JSON."""
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__, allow_abbrev=False)
    for name, default in defaults.items():
        read: Any = type(default) if type(default) in (int, float, str) else json.loads
        spellings = dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"])
        parser.add_argument(*spellings, dest=name, type=read, default=default, help="default: %(default)r")
    parser.add_argument("--nproc", type=int, default=nproc, help="processes on this machine")
    parser.add_argument("--outputs", type=Path, default="outputs", help="the folder for results and metrics")
    parser.add_argument("--install", action="store_true", help="first install the packages that it needs")
    flags = parser.parse_args()
    flags.words, sys.argv[1:] = sys.argv[1:], []  # The cell's own parser must not see them.
    return flags


def launch(
    flags: argparse.Namespace,
    requirements: str,
    files: str,
    folders: list[str],
    own_env: dict[str, str],
    timeout_s: float,
) -> None:
    """Returns in each process that is to run the job's code. Under torchrun, that is this one.

    `folders` are the notebook's within its project, and then those that its modules are imported from.
    """
    env = os.environ
    env.update(own_env | dict(env))
    if "TORCHELASTIC_RUN_ID" in env:
        flags.outputs = flags.outputs.absolute()
        return os.chdir(_unpack(files, *folders))
    if "JOB_SCRATCH" in env:
        _settle_in_pod(Path(env["JOB_SCRATCH"]), Path(env["JOB_FOLDER"]))
    _find_gpu_driver()
    _unpack(files, *folders)
    if flags.install and requirements:
        packages = Path(env.get("JOB_SCRATCH", "."), ".packages").absolute()
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--target", str(packages), "-r", "/dev/stdin"]
        subprocess.run(pip, input=requirements, text=True, check=True)
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(packages), env.get("PYTHONPATH")]))
    node = int(env.get("JOB_FIRST_NODE", 0)) + int(env.get("JOB_COMPLETION_INDEX", 0))
    size, began = int(env.get("JOB_NODES", 1)) * flags.nproc, time.time()
    shared = {
        "WORLD_SIZE": size,
        "LOCAL_WORLD_SIZE": flags.nproc,
        "TORCHELASTIC_RUN_ID": "export",
        "PYTHONUNBUFFERED": 1,
    }
    shared |= {"MASTER_ADDR": env.get("JOB_LEAD", "127.0.0.1"), "MASTER_PORT": env.get("MASTER_PORT", 29500)}
    ranks = []
    signal.signal(signal.SIGTERM, lambda *details: sys.exit(143))
    for local in range(flags.nproc):
        own = shared | {"RANK": node * flags.nproc + local} | ({"LOCAL_RANK": local} if size > 1 else {})
        ranks.append(
            subprocess.Popen([sys.executable, sys.argv[0], *flags.words], env=env | {k: str(v) for k, v in own.items()})
        )
        atexit.register(ranks[-1].kill)
    while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
        if timeout_s and time.time() - began > timeout_s:
            sys.exit(f"The job was stopped at its timeout of {timeout_s:g} s.")
        time.sleep(0.1)
    if "JOB_HANDS_OVER" in env and node == 0 and not any(codes):
        _hand_over(began)
    sys.exit(next(filter(None, codes), 0))


def _settle_in_pod(scratch: Path, folder: Path) -> None:
    if (scratch / "started").exists():  # A TrainJob starts a failed container again.
        sys.exit("The job has failed before, and is not run again.")
    (scratch / "started").touch()
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)


def _find_gpu_driver() -> None:
    """GKE mounts it, and leaves it to the image to look there."""
    for variable, folder in (("LD_LIBRARY_PATH", "/usr/local/nvidia/lib64"), ("PATH", "/usr/local/nvidia/bin")):
        if os.path.isdir(folder):
            os.environ[variable] = os.pathsep.join(filter(None, [os.environ.get(variable), folder]))


def _unpack(files: str, within: str, *import_folders: str) -> Path:
    """Unpack what the job took along, and return the folder for its code. Files that are here already stay.

    This folder stands for the project's, unless it is named as the notebook's was.
    """
    work = Path.cwd() if Path.cwd().as_posix().endswith(f"/{within}") else Path(within).absolute()
    work.mkdir(parents=True, exist_ok=True)
    sys.path += [os.path.normpath(work / folder) for folder in (".", *import_folders, ".modules")]
    if files:
        with zipfile.ZipFile(io.BytesIO(base64.b64decode(files))) as archive:
            for member in archive.infolist():
                if os.path.lexists(path := Path(os.path.normpath(work / member.filename))):
                    continue
                (path if member.is_dir() else path.parent).mkdir(parents=True, exist_ok=True)
                if stat.S_ISLNK(member.external_attr >> 16):
                    path.symlink_to(archive.read(member).decode())
                elif not member.is_dir():
                    path.write_bytes(archive.read(member))
    return work


def _hand_over(began: float) -> None:
    """Print the files that were written, for the pipeline step that reads this pod's log."""
    data, mounts = io.BytesIO(), [path for path in Path().rglob("*") if path.is_mount()]
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        for path in Path().rglob("*"):
            is_own = "__pycache__" not in path.parts and not any(map(path.is_relative_to, mounts))
            if is_own and path.is_file() and path.stat().st_mtime >= began:
                archive.write(path)
    if data.tell() > 5_000_000:
        sys.exit("The job's files are over 5 MB, which its log cannot carry. Write large ones to a --data volume.")
    text = base64.b64encode(data.getvalue()).decode()
    for start in range(0, len(text), 8000):
        print(f"\n#output {text[start : start + 8000]}", end="", flush=True)
    print()


def provide_this_job(outputs: Path) -> None:
    """Make `from jupyter_trainer import this_job` work."""
    rank, reports = int(os.environ.get("RANK", 0)), list[dict[str, Any]]()

    def report(step: Any = None, **metrics: Any) -> None:
        step = step if step is not None else reports[-1]["step"] + 1 if reports else 0
        reports.append({name: _plain(value, True) for name, value in {"step": step, **metrics}.items()})

    this_job = types.SimpleNamespace(
        rank=rank,
        world_size=int(os.environ.get("WORLD_SIZE", 1)),
        local_rank=int(os.environ.get("LOCAL_RANK", 0)),
        role=json.loads(os.environ.get("TF_CONFIG", "{}")).get("task", {}).get("type", "worker"),
        attempt=0,
        logdir=outputs / "logs",
        checkpoint_dir=outputs / "checkpoints",
        report=report,
    )
    for folder in (this_job.logdir, this_job.checkpoint_dir):
        folder.mkdir(parents=True, exist_ok=True)
    vars(sys.modules.setdefault("jupyter_trainer", types.ModuleType("jupyter_trainer")))["this_job"] = this_job
    if rank == 0 and __name__ == "__main__":
        atexit.register(lambda: (outputs / "metrics.json").write_text(json.dumps(reports, default=str)))


def load(text: str) -> Any:
    """Pickled values, which name the functions and classes of this file."""
    unpickler = type("Unpickler", (pickle.Unpickler,), {"persistent_load": lambda self, name: globals()[name]})
    return unpickler(io.BytesIO(base64.b64decode(text))).load()


def save_at_exit(outputs: Path, assigned: list[str], inputs: list[str]) -> None:
    """Rank 0's variables, with the inputs that change: small plain ones in results.json, the others as pickles."""
    before = {name: _pickled(name) for name in inputs}

    def save() -> None:
        results = {}
        for name in sorted({*assigned, *(name for name in inputs if _pickled(name) != before[name])}):
            value = _plain(globals().get(name, sys))
            if isinstance(value, (types.ModuleType, types.FunctionType, type, io.IOBase)):
                continue
            if 0 < len(_as_json(value)) < 1000:
                results[name] = value
            elif data := _pickled(name):
                (outputs / f"{name}.pkl").write_bytes(data)
            else:
                print(f"{name} is not saved, as it cannot be pickled.", file=sys.stderr)
        (outputs / "results.json").write_text(json.dumps(results))

    if os.environ.get("RANK", "0") == "0":
        atexit.register(save)


def _pickled(name: str) -> bytes:
    try:
        value = globals()[name]
        return pickle.dumps(value.module if type(value).__name__ == "DistributedDataParallel" else value)
    except Exception:
        return b""


def _as_json(value: Any) -> str:
    try:
        return json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        return ""


def _plain(value: Any, is_metric: bool = False) -> Any:
    is_single = hasattr(value, "item") and getattr(value, "shape", None) in ((), *[(1,)] * is_metric)
    return value.item() if is_single else value
